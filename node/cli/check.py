"""`fedjury check`."""

from pathlib import Path
from typing import Annotated

import typer

from fedjury.node.cli.options import Folder
from fedjury.node.cli.output import AsJson, say, show_json, show_table
from fedjury.protocol.errors import FedjuryError


def check(
    folder: Folder,
    job_file: Annotated[Path, typer.Argument(metavar="JOB.toml", help="The job to try.")],
    as_json: AsJson = False,
) -> None:
    """Read this site's data for a job and train one step, with nobody else involved."""
    from fedjury.node import plugins
    from fedjury.node.home import Home
    from fedjury.node.operator.draft import DEFAULT_RULES, read_draft
    from fedjury.protocol.rules import resolve

    home = Home(folder)
    home.membership()
    draft, setup = read_draft(job_file), home.worker_setup()
    plugins.load_rules(map(home.locate_code, home.config().rules))
    for kind in DEFAULT_RULES:
        resolve(kind, draft.rule(kind))
    from fedjury.roles import check as checking

    found = checking.check(setup, draft.spec, Path(draft.weights) if draft.weights else None)
    if as_json:
        show_json(found)
    for line in (*found.notes, *found.problems):
        say(line, stderr=as_json or line in found.problems)
    if found.problems:
        raise FedjuryError("this site cannot run the job yet; mend the problems listed")
    if as_json:
        return
    if found.class_counts:
        show_table("Classes at this site", ("class", "examples"), found.class_counts.items())
    final = f", {found.final_examples} for the final figure" if found.final_examples else ""
    say(f"{found.train_examples} examples to train on, {found.test_examples} to test on{final}.")
    say(
        f"The model has {found.parameters:,} parameters, and an update takes "
        f"{found.update_bytes / 1e6:.2f} MB. One step took {found.step_seconds:.2f} s on "
        f"{found.device}. This site can run the job."
    )
