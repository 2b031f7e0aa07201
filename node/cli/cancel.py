"""`fedjury cancel`."""

from typing import Annotated

from fedjury.node.admin.commands import CancelJob
from fedjury.node.admin.motions import Ballot
from fedjury.node.cli.options import Folder, job_option
from fedjury.node.cli.output import AsJson, answer
from fedjury.node.dispatch import ask


def cancel(
    folder: Folder,
    job: Annotated[str, job_option("Its name or id. [default: the unfinished one]")] = "",
    as_json: AsJson = False,
) -> None:
    ballot = ask(folder, CancelJob(job), Ballot)
    kept = " The rounds that were committed are kept." * ballot.carried
    answer(as_json, ballot, ballot.outcome() + kept)
