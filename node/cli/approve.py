"""`fedjury approve`."""

import sys
from typing import Annotated

import typer

from fedjury.node.admin.commands import ApproveJob, Review, ReviewJob
from fedjury.node.cli.job_summary import show_job
from fedjury.node.cli.options import BeyondPolicy, Folder, job_option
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
    beyond_policy: BeyondPolicy = False,
    as_json: AsJson = False,
) -> None:
    review = ask(folder, ReviewJob(job, show), Review)
    # A submitter chooses a job's name, and can try until its id starts like another's.
    if beyond_policy and job.strip().lower() != review.id.hex():
        raise FedjuryError("--beyond-policy needs --job with the job's whole id; --show prints it")
    if not as_json:
        show_job(review.job, review.submitter, Home(folder), review.terms, review.size)
        for name, fingerprint in review.newcomers.items():
            say(
                f"{name} is new to this site. Ask its operator if {fingerprint} is its fingerprint."
            )
    ended = review.state in ("finished", "cancelled")
    allowed = ended or review.terms.allowed
    if not (show or (allowed and review.consented)):
        if not (allowed or beyond_policy):
            review.terms.check(review.id)
        if review.problem:
            raise FedjuryError(review.problem)
        if sys.stdin.isatty() and not yes:
            if as_json:
                raise FedjuryError(
                    "with --json, add --show to only read the job, or --yes to consent"
                )
            typer.confirm("Let this job use this site's data?", abort=True, err=True)
        review = ask(folder, ApproveJob(review.id, beyond_policy), Review)
    if as_json:
        show_json(review)
    elif ended:
        say(f"The job is {'over' if review.job.workload.statistics else review.state}.")
    elif review.problem:
        say(f"This site cannot run it yet: {review.problem}")
    elif review.consented and review.terms.allowed:
        say(
            f"Approved. The job still awaits approval by {listed(review.waiting_for)}."
            if review.waiting_for
            else f"Approved. The job is under way; follow it with: fedjury status {folder}"
        )
