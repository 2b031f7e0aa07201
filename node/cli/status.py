"""`fedjury status`."""

import asyncio
from collections.abc import Iterator

from fedjury.node.admin.commands import JobStatus, Status
from fedjury.node.admin.status import read_status
from fedjury.node.cli.options import Folder
from fedjury.node.cli.output import AsJson, answer
from fedjury.node.config.home import Home
from fedjury.node.driver.departure import WITHDRAWN
from fedjury.node.runtime.text import listed
from fedjury.protocol.submission import mode_of

MOST_LINES = 8
"""Of one kind; --json has them all."""


def status(folder: Folder, as_json: AsJson = False) -> None:
    state = asyncio.run(read_status(Home(folder)))
    answer(as_json, state, *describe(state, str(folder)))


def describe(state: Status, folder: str) -> Iterator[str]:
    if state.running:
        yield f"{state.member} is running, linked to {listed(state.linked) or 'nobody'}."
    else:
        yield f"{state.member} is stopped; start it with: fedjury run {folder}"
    if state.left:
        yield "This site has left the federation. It keeps what it has, and works on no job."
    elif state.removed:
        yield "The members have removed this site. It keeps what it has, and gets nothing new."
    if state.halted:
        yield f"Halted: {state.halted}"
    if state.moving:
        yield f"Moving: {state.moving}"
    if not state.removed:
        yield from _some(
            [f"{name} has joined, with the fingerprint {f}" for name, f in state.newcomers.items()]
        )
        yield from _some([f"No link to {name}: {why}" for name, why in state.offline.items()])
        yield from _some([f"Trouble: {trouble}" for trouble in state.troubles])
        yield from _some([ballot.outcome() for ballot in state.motions])
    if state.deployed:
        yield f"Deployed: {state.deployed}"
    if state.dashboard:
        yield f"Dashboard: {state.dashboard}"
    ended = [job.id for job in state.jobs if job.state in ("finished", "cancelled")]
    if earlier := ended[:-MOST_LINES]:
        yield f"{len(earlier)} earlier jobs are listed by --json."
    for job in state.jobs:
        if job.id not in earlier:
            yield ""
            yield from _describe_job(job)
    if not state.jobs:
        yield "There is no job yet."


def _describe_job(job: JobStatus) -> Iterator[str]:
    name = job.job.name if job.job else "not yet read"
    yield f"Job {job.id.hex()[:12]} ({name}), from {job.submitter}: {_stage(job)}"
    if job.halted:
        yield f"  Halted: {job.halted}"
    if job.failed:
        yield f"  Cause: {job.failed}"
    elif job.declined:
        yield f"  Not put to use: {job.declined}"
    if job.aggregator:
        yield f"  Aggregator: {job.aggregator}"
    yield from _some([f"  Waiting for {member}: {why}" for member, why in job.reasons.items()])
    if job.job:
        yield f"  Privacy: {mode_of(job.job)}"
    if job.model:
        yield f"  Model: {job.model.hex()}"
    yield from (f"  Note: {notice}" for notice in job.notices)
    yield from _some([f"  Proof of a fault in {fault}" for fault in reversed(job.faults)])


def _stage(job: JobStatus) -> str:
    if job.state == "proposed":
        return "proposed"
    if job.job and job.job.workload.statistics:
        waits = job.state == "running" and not job.phase
        return job.phase or ("pooling statistics" if waits else job.state)
    if job.halted == WITHDRAWN:
        return job.state  # This site knows only the rounds up to its withdrawal.
    if job.job and not job.job.rounds:
        stage = "validating" if job.state == "running" else job.state
    elif job.state == "running":
        round, last = job.rounds_done + 1, job.job.rounds if job.job else 0
        stage = "the final test" if 0 < last < round else f"round {round} of {last or '?'}"
    else:
        trained = job.rounds_done - (job.state == "finished")
        stage = (
            f"{'failed' if job.failed else job.state} after {trained} round{'s' * (trained != 1)}"
        )
    return f"{stage}, {job.phase}" if job.phase else stage


def _some(lines: list[str]) -> Iterator[str]:
    yield from lines[:MOST_LINES]
    if len(lines) > MOST_LINES:
        yield f"  and {len(lines) - MOST_LINES} more"
