"""`fedjury submit`."""

import asyncio
from pathlib import Path
from typing import Annotated

import typer

from fedjury.node.admin.commands import SubmitJob
from fedjury.node.admin.draft import read_draft
from fedjury.node.admin.status import read_status
from fedjury.node.cli.job_summary import show_job
from fedjury.node.cli.options import BeyondPolicy, Folder
from fedjury.node.cli.output import AsJson, say, show_json
from fedjury.node.config.home import Home
from fedjury.node.deployment.unmeasured import unmeasured
from fedjury.node.dispatch import ask
from fedjury.node.runtime.text import listed
from fedjury.node.store.history import open_account
from fedjury.protocol.job import Job
from fedjury.protocol.submission import tolerance


def submit(
    folder: Folder,
    file: Annotated[Path, typer.Argument(metavar="JOB.toml", help="The job's file.")],
    beyond_policy: BeyondPolicy = False,
    as_json: AsJson = False,
) -> None:
    home = Home(folder)
    job = ask(folder, SubmitJob(read_draft(file), beyond_policy=beyond_policy), Job)
    with open_account(home) as account:
        terms = account.terms(job)
    status = asyncio.run(read_status(home))
    others = [site.member for site in job.roster if site.member != status.member]
    if as_json:
        tolerates = tolerance(job, home.membership().host_name)
        document = {"id": job.id, "job": job, "tolerates": tolerates, "to_approve": others}
        show_json(document | {"terms": terms, "unmeasured": list(unmeasured(job))})
    else:
        show_job(job, status.member, home, terms)
        say("Submitted.")
        if others:
            say(f"At {listed(others)}, run: fedjury approve DIR --job {job.id.hex()[:16]}")
    if not status.running:
        say(f"No site can read or run the job until you start `fedjury run {folder}`.", stderr=True)
