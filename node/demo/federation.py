"""Founds the demo's federation, runs its job, and reads the result back from the sites' stores."""

import asyncio
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from fedjury.node.admin.commands import MakeInvitation, SubmitJob
from fedjury.node.admin.control import command
from fedjury.node.admin.draft import Draft
from fedjury.node.admin.founding import found, join
from fedjury.node.admin.invitation import Invitation
from fedjury.node.config.home import Home
from fedjury.node.config.settings import Config, Consent
from fedjury.node.dashboard.report import write_report
from fedjury.node.demo.daemons import LOOK_SECONDS, Daemons, open_daemons
from fedjury.node.demo.digits import deal_digits
from fedjury.node.demo.plan import Plan
from fedjury.node.runtime.text import listed
from fedjury.node.store.history import JobHistory, job_history, open_records
from fedjury.node.transport.endpoints import free_loopback_endpoints
from fedjury.protocol.codec import digest
from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.job import Job
from fedjury.protocol.work import Assess
from fedjury.roles.workloads.classifier.demo_split import split_for_demo

Progress = Callable[[str], None]
"""Called often, with a line that says what is going on."""


@dataclass(frozen=True)
class Result:
    history: JobHistory
    holdout_accuracy: float
    holdout_examples: int


async def run_demo(plan: Plan, progress: Progress) -> Result:
    """Raises FedjuryError."""
    progress("partitioning the data")
    folder = plan.out / "data"
    if plan.data:
        deal = split_for_demo(plan.data, plan.label, plan.nodes, plan.seed, folder, plan.patient)
    else:
        deal = deal_digits(folder, plan.nodes, plan.seed)
    homes = [Home(plan.out / name) for name in plan.names]
    async with open_daemons() as daemons:
        await _start_sites(plan, homes, deal.sites, daemons, progress)
        progress("submitting the job")
        draft = Draft(name="demo", rounds=plan.rounds, settings=deal.settings, seed=plan.seed)
        job = await command(homes[0], SubmitJob(draft, digest("demo", plan.seed)), Job)
        for home in homes:
            await _watch(daemons, home, job, progress)
    progress("testing on examples that no site held")
    histories = [_read_back(home, job) for home in homes]
    if len({tuple(r.record.verdict + r.record.model for r in h.rounds) for h in histories}) != 1:
        raise FedjuryError(f"the sites disagree; their homes are in {plan.out}")
    write_report(homes[0], plan.report)
    return Result(histories[0], *_test(homes[0], histories[0], deal.holdout))


async def _start_sites(
    plan: Plan, homes: list[Home], data: Sequence[Path], daemons: Daemons, progress: Progress
) -> None:
    founder, endpoints = homes[0], free_loopback_endpoints(plan.nodes)
    for name, home, path, endpoint in zip(plan.names, homes, data, endpoints, strict=True):
        progress(f"starting {name}")
        config = Config(
            format=1,
            listen=endpoint,
            advertise=(endpoint,),
            threads=max(1, (os.cpu_count() or 1) // plan.nodes),
            data={"main": os.path.relpath(path, home.folder)},
            consent=Consent(submitters=(plan.names[0],)),
        )
        if home is founder:
            await found(home, name, config)
        else:
            await daemons.status(founder)
            token = await command(founder, MakeInvitation(name), str)
            await join(home, Invitation.from_token(token), name, config)
        await daemons.start(home, plan.adversary(name))


async def _watch(daemons: Daemons, home: Home, job: Job, progress: Progress) -> None:
    """Return when this site has the whole job."""
    while True:
        status = await daemons.status(home)
        for state in status.jobs:
            if halted := status.halted or state.halted:
                raise FedjuryError(f"{status.member} has halted: {halted}")
            if state.state == "finished" and not state.phase:
                return
            round = state.rounds_done + 1
            stage = f"round {round} of {job.rounds}" if round <= job.rounds else "final test"
            stage = "deploying" if state.state == "finished" else stage
            waiting = f", waiting for {listed(state.waiting_for)}" if state.waiting_for else ""
            progress(f"{stage}: {state.phase or 'starting'}{waiting}")
        await asyncio.sleep(LOOK_SECONDS)


def _read_back(home: Home, job: Job) -> JobHistory:
    with open_records(home) as (store, registry):
        return job_history(store, registry.jobs[job.id])


def _test(home: Home, history: JobHistory, holdout: Path) -> tuple[float, int]:
    from fedjury.roles.worker import Worker

    request = Assess(history.job.id, history.job.workload, (history.model,), str(holdout))
    [measured] = Worker(home.worker_setup()).handle(request).measurements
    return measured.sums[0] / measured.examples, measured.examples
