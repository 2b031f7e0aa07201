"""`fedjury cancel`."""

from typing import Annotated

import typer

from fedjury.node.admin.commands import CancelJob
from fedjury.node.admin.motions import Ballot
from fedjury.node.cli.options import Folder
from fedjury.node.cli.output import AsJson, say, show_json
from fedjury.node.dispatch import ask


def cancel(
    folder: Folder,
    job: Annotated[
        str,
        typer.Option("--job", metavar="JOB", help="Its name or id. [default: the unfinished one]"),
    ] = "",
    as_json: AsJson = False,
) -> None:
    ballot = ask(folder, CancelJob(job), Ballot)
    if as_json:
        show_json(ballot)
    else:
        say(ballot.outcome() + " The rounds that were committed are kept." * ballot.carried)
