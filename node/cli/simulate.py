"""`fedjury simulate` and `fedjury replay`."""

import logging
import tempfile
import tomllib
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer
from msgspec.structs import replace

from fedjury.node.cli import simulation_output
from fedjury.node.cli.options import check_unused
from fedjury.node.cli.output import AsJson, say, show_json
from fedjury.node.cli.progress import run_to_end
from fedjury.node.simulation.replay import judge_named
from fedjury.node.simulation.results import Results
from fedjury.node.simulation.scenario import read_scenario
from fedjury.node.simulation.trace import read_trace
from fedjury.protocol.errors import FedjuryError
from fedjury.roles.plugins import load_rules


def simulate(
    file: Annotated[Path, typer.Argument(metavar="SCENARIO.toml", help="What to simulate.")],
    seed: Annotated[
        int | None, typer.Option(min=0, max=2**32, help="In place of the scenario's.")
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(help="A new folder for the trace, the JSON and plots. [default: temporary]"),
    ] = None,
    as_json: AsJson = False,
) -> None:
    scenario = read_scenario(file)
    scenario = scenario if seed is None else replace(scenario, seed=seed)
    scenario.check()
    check_unused(out)
    from fedjury.node.simulation import run  # Imports torch: slow.

    run.check(scenario)
    folder = (out or Path(tempfile.mkdtemp(prefix="fedjury-simulation-"))).absolute()
    folder.mkdir(parents=True, exist_ok=True)
    # Hundreds of nodes would each log their own verdict, which the result tells anyway.
    logging.getLogger("fedjury").setLevel(logging.ERROR)
    work = run.simulate(scenario, folder / "trace", partial(say, stderr=True))
    trace = run_to_end(work, f"Interrupted; any finished rounds are in {folder / 'trace'}")
    results = Results.of(trace, [judge_named(choice) for choice in scenario.compare])
    results.save(folder)
    if as_json:
        show_json(results.document() | {"out": str(folder)})
    else:
        simulation_output.show(results)
        say(f"The trace, the JSON and the plots are in {folder}")


def replay(
    file: Annotated[
        Path, typer.Argument(metavar="TRACE", help="A simulation's trace, or its folder.")
    ],
    judges: Annotated[
        list[str] | None,
        typer.Option(
            "--judge",
            metavar="RULE",
            help="A name, or a table such as '{name = \"published\", threshold = 0}'. "
            "May be repeated. [default: the trace's own]",
        ),
    ] = None,
    plugins: Annotated[
        list[str] | None,
        typer.Option("--plugin", metavar="FILE.py", help="Registers rules. May be repeated."),
    ] = None,
    out: Annotated[Path | None, typer.Option(help="A new folder for the JSON and plots.")] = None,
    as_json: AsJson = False,
) -> None:
    check_unused(out)
    load_rules(plugins or ())
    rules = [judge_named(_choice(text)) for text in judges or ()]
    trace = read_trace(file / "trace" if file.is_dir() else file)
    job = trace.header.job
    recorded = job.is_retired and not rules  # Its own judge is gone.
    results = Results.of(trace, rules or [job.rules.judge] * (not recorded), with_recorded=recorded)
    if out:
        out.mkdir(parents=True, exist_ok=True)
        results.save(out)
    if as_json:
        show_json(results.document())
    else:
        simulation_output.show(results)


def _choice(text: str) -> str | dict[str, Any]:
    if not text.lstrip().startswith("{"):
        return text
    try:
        table: dict[str, Any] = tomllib.loads(f"judge = {text}")["judge"]
    except tomllib.TOMLDecodeError as error:
        raise FedjuryError(f"--judge is not a TOML table; mend it: {error}") from None
    return table
