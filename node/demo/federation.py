"""Founds the demo's federation, runs its job, and reads the result back from the sites' stores."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from fedjury.node.admin.commands import JobStatus, SubmitJob
from fedjury.node.admin.draft import Draft
from fedjury.node.config.home import Home
from fedjury.node.dashboard.report import write_report
from fedjury.node.demo.digits import partition_digits
from fedjury.node.demo.plan import Plan
from fedjury.node.launcher.homes import make_homes
from fedjury.node.launcher.processes import Daemon, await_job, read_history, running
from fedjury.node.runtime.text import listed
from fedjury.node.store.history import JobHistory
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
        partition = split_for_demo(
            plan.data, plan.label, plan.nodes, plan.seed, folder, plan.patient
        )
    else:
        partition = partition_digits(folder, plan.nodes, plan.seed, images=True)
    homes = [Home(plan.out / name) for name in plan.names]
    progress("making the sites' homes")
    usual = {"threads": max(1, (os.cpu_count() or 1) // plan.nodes), "policy": plan.policy}
    await make_homes(
        {
            name: (home, usual | {"data": {"main": os.path.relpath(path, home.folder)}})
            for name, home, path in zip(plan.names, homes, partition.sites, strict=True)
        }
    )
    daemons = [Daemon(home, "--adversary", plan.adversary(home.folder.name)) for home in homes]
    progress("starting the daemons")
    with running(daemons):
        draft = Draft(
            name="demo",
            rounds=plan.rounds,
            settings=partition.settings,
            seed=plan.seed,
            privacy=plan.privacy,
            epsilon=plan.epsilon,
        )
        job = await daemons[0].request(SubmitJob(draft, digest("demo", plan.seed)), Job)
        await await_job(daemons, job.id, lambda status: progress(_describe(status, job)))
    progress("testing on examples that no site held")
    histories = [read_history(home, job.id) for home in homes]
    if len({tuple(r.record.verdict + r.record.model for r in h.rounds) for h in histories}) != 1:
        raise FedjuryError(f"the sites disagree; their homes are in {plan.out}")
    assert partition.holdout
    accuracy, examples = _test(homes[0], histories[0], partition.holdout)
    note = f"Accuracy on {examples} examples that no site held: {accuracy:.1%}."
    write_report(homes[0], plan.report, note=note)
    return Result(histories[0], accuracy, examples)


def _describe(status: JobStatus, job: Job) -> str:
    round = status.rounds_done + 1
    stage = f"round {round} of {job.rounds}" if round <= job.rounds else "final test"
    stage = "deploying" if status.state == "finished" else stage
    waiting = f", waiting for {listed(status.waiting_for)}" if status.waiting_for else ""
    return f"{stage}: {status.phase or 'starting'}{waiting}"


def _test(home: Home, history: JobHistory, holdout: Path) -> tuple[float, int]:
    from fedjury.roles.worker import Worker  # torch would delay the daemons' start.

    request = Assess(history.job.id, history.job.workload, (history.model,), str(holdout))
    [measured] = Worker(home.worker_setup()).tester.assess(request).measurements
    return measured.sums[0] / measured.examples, measured.examples
