"""`fedjury purge`."""

import shutil
from typing import Annotated

import typer

from fedjury.node.admin.commands import Purge, PurgeJob
from fedjury.node.cli.options import Folder, job_option
from fedjury.node.cli.output import AsJson, answer
from fedjury.node.config.home import Home
from fedjury.node.dispatch import ask


def purge(
    folder: Folder,
    job: Annotated[str, job_option("Its name or id.")],
    deployed: Annotated[
        bool, typer.Option("--deployed", help="Remove its model even if that is in use.")
    ] = False,
    force: Annotated[
        bool, typer.Option("--force", help="Remove even the updates that nobody takes over.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    done = ask(folder, PurgeJob(job, deployed, force), Purge)
    if not done.in_use and (local := Home(folder).local_tensors(done.job)).exists():
        shutil.rmtree(local)
    lines = [
        f"Removed {done.files} files of job {done.job.hex()[:12]}: {done.size / 2**20:.1f} MiB."
    ]
    if done.handed_on:
        lines.append(f"Other witnesses have taken over {done.handed_on} updates.")
    if done.abandoned:
        lines.append(f"{done.abandoned} updates were not handed on, and may be lost to audits.")
    lines += (f"Model {model[:12]} stays: {why}." for model, why in done.kept.items())
    if done.in_use:
        lines.append("To take the job's model out of use and remove it too, add --deployed.")
    answer(as_json, done, *lines)
