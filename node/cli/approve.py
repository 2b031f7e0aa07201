"""`fedjury approve`."""

import sys
from typing import Annotated

import typer

from fedjury.node.admin.commands import ApproveJob, Review, ReviewJob
from fedjury.node.cli.job_summary import show_job
from fedjury.node.cli.options import Folder, job_option
from fedjury.node.cli.output import AsJson, say, show_json
from fedjury.node.config.home import Home
from fedjury.node.dispatch import ask
from fedjury.node.runtime.text import listed
from fedjury.protocol.errors import FedjuryError


def approve(
    folder: Folder,
    job: Annotated[str, job_option("Its name or id. [default: the one that awaits consent]")] = "",
    show: Annotated[bool, typer.Option("--show", help="Only show the job.")] = False,
    yes: Annotated[bool, typer.Option("--yes", help="On a terminal, do not ask.")] = False,
    as_json: AsJson = False,
) -> None:
    review = ask(folder, ReviewJob(job), Review)
    if not as_json:
        show_job(review.job, review.submitter, Home(folder))
    if not (show or review.consented):
        if sys.stdin.isatty() and not yes:
            if as_json:
                raise FedjuryError(
                    "with --json, add --show to only read the job, or --yes to consent"
                )
            typer.confirm("Let this job use this site's data?", abort=True, err=True)
        review = ask(folder, ApproveJob(review.id), Review)
    if as_json:
        show_json(review)
    elif review.consented and review.waiting_for:
        say(f"Approved. The job still awaits approval by {listed(review.waiting_for)}.")
    elif review.consented:
        say(f"Approved. The job is under way; follow it with: fedjury status {folder}")
