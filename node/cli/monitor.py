"""`fedjury monitor`."""

import asyncio
from pathlib import Path
from typing import Annotated

import typer

from fedjury.node.admin.model_selection import choose
from fedjury.node.cli.options import Folder, ModelSelector
from fedjury.node.cli.output import AsJson, say, show_json
from fedjury.node.config.home import Home
from fedjury.node.daemon import open_worker
from fedjury.node.monitor import MonitorResult, check_model
from fedjury.node.runtime.tasks import run_until_stopped
from fedjury.protocol.errors import FedjuryError


def monitor(
    folder: Folder,
    data: Annotated[
        Path | None, typer.Argument(help="Newly labelled examples, in the job's format.")
    ] = None,
    threshold: Annotated[
        float, typer.Option(min=0, help="The least drop that matters; 0.05 is five points.")
    ] = 0.05,
    every: Annotated[
        float, typer.Option(min=0, metavar="SECONDS", help="Keep looking, at this interval.")
    ] = 0,
    retrain: Annotated[
        bool, typer.Option("--retrain", help="Ask for retraining whatever the figures say.")
    ] = False,
    job: ModelSelector = "",
    as_json: AsJson = False,
) -> None:
    home = Home(folder)
    choose(home, job)
    if data and not data.exists():
        raise FedjuryError(f"there is nothing at {data}; check the path")
    if data is None and not retrain:
        raise FedjuryError("give the newly labelled data to test on, or --retrain")
    if retrain and every:
        raise FedjuryError("--retrain asks once; leave out --every")

    async def watch() -> None:
        async with open_worker(home) as worker:
            while True:
                try:
                    choice = choose(home, job)
                    found = await check_model(home, choice, worker.ask, data, threshold, retrain)
                    show_json(found) if as_json else _show(found)
                except FedjuryError as error:
                    if not every:
                        raise
                    say(f"fedjury: {error}", stderr=True)  # A file may be half written just now.
                if not every:
                    return
                await asyncio.sleep(every)

    return run_until_stopped(watch())


def _show(found: MonitorResult) -> None:
    if comparison := found.comparison:
        say(
            f"On {found.examples} new examples the {found.metric} is {comparison.now:.3f}; when "
            f"the model was deployed it was {comparison.before:.3f}. Chance explains a change of "
            f"up to {comparison.noise:.3f}."
        )
    if found.retraining:
        job = found.retraining.hex()[:12]
        say(f"Job {job} retrains the model once all its sites have approved it.")
        for path in found.added:
            say(f"Here it also learns from {path}, as long as that stays there.")
    elif comparison:
        say("There is no call for retraining.")
    else:
        say(f"{found.examples} examples are new to the model, too few to judge it by.")
