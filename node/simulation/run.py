"""Running a scenario."""

import gc
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec
from msgspec.structs import replace

from fedjury.node.harness import Federation, Site, in_memory
from fedjury.node.runtime.tasks import running
from fedjury.node.runtime.text import listed
from fedjury.node.simulation.attackers import Attackers, choose_attackers
from fedjury.node.simulation.holdout import Holdout, Scores
from fedjury.node.simulation.partition import partition_data
from fedjury.node.simulation.replay import judge_named
from fedjury.node.simulation.scenario import Scenario
from fedjury.node.simulation.shared_rounds import Committed, SharedRounds
from fedjury.node.simulation.summary import progress_line
from fedjury.node.simulation.trace import Header, Trace, TracedRound, writing
from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.evidence import Tally, Task
from fedjury.protocol.job import Job
from fedjury.protocol.judging.panel_tasks import widened
from fedjury.protocol.rules import resolve
from fedjury.roles.adversary import Adversary
from fedjury.roles.data.partition import Partition
from fedjury.roles.plugins import load_rules

POLL_SECONDS = 5.0
STALL_GRACES = 20
"""A round that takes so many times the job's `grace`, by the virtual clock, will never end."""


async def simulate(
    scenario: Scenario,
    trace: Path | None = None,
    progress: Callable[[str], object] = lambda line: None,
    scores: Scores | None = None,
) -> Trace:
    """Run it, and write its trace to that file as it goes. Raises FedjuryError.

    `progress` gets a line for each stage before the rounds, and for each round.
    """
    attackers = check(scenario)
    with tempfile.TemporaryDirectory(prefix="fedjury-") as temporary, _seldom_collecting():
        folder = Path(temporary)
        progress("partitioning the data")
        partition = partition_data(scenario, folder)
        progress(f"starting {scenario.sites.count} nodes")
        sites = _sites(scenario, partition, attackers)
        async with in_memory(sites, seed=scenario.seed, share=True, folder=folder) as federation:
            shared_rounds = SharedRounds(federation.names[0])
            for node in federation.nodes.values():
                node.round_driver = shared_rounds.driver
            draft = replace(scenario.draft(), settings=partition.settings)
            job = await federation.submit(**msgspec.to_builtins(draft))
            holdout, known = None, {} if scores is None else scores
            if partition.holdout:
                holdout = Holdout(job, partition.holdout, folder, scenario.workloads, known)
            header, rounds = Header(job, attackers.planted), list[TracedRound]()
            job_entry = federation.nodes[federation.names[0]].registry.jobs[job.id]
            with writing(trace or folder / "trace", header) as write:
                while job_entry.state != "finished" or len(rounds) < job_entry.committed_rounds:
                    async with running(_guard(federation, job, attackers, shared_rounds)):
                        committed = await shared_rounds.committed.get()
                    if not committed:
                        progress("the job is given up, since it takes no update")
                        break
                    rounds.append(_traced(committed, attackers, holdout, scenario.correlate))
                    write(rounds[-1])
                    progress(progress_line(header, rounds[-1]))
    return Trace(header, tuple(rounds))


def check(scenario: Scenario) -> Attackers:
    """Find what mistakes can be found without reading the data. Raises FedjuryError."""
    scenario.check()
    load_rules(scenario.plugins)
    for kind in ("recruit", "plan", "judge", "average"):
        resolve(kind, scenario.job.rule(kind))
    for choice in scenario.compare:
        judge_named(choice)
    return choose_attackers(scenario)


def _sites(scenario: Scenario, partition: Partition, attackers: Attackers) -> list[Site]:
    witnesses = scenario.sites.having("witness")
    return [
        Site(
            path,
            attackers.adversaries.get(name) or Adversary(),
            listens=name in witnesses,
            workloads=scenario.workloads,
        )
        for name, path in zip(scenario.sites.names, partition.sites, strict=True)
    ]


async def _guard(
    federation: Federation, job: Job, attackers: Attackers, shared_rounds: SharedRounds
) -> None:
    """Real nodes wait for an operator to mend things. Here nobody will, so raise FedjuryError."""
    end = federation.clock.now() + STALL_GRACES * job.grace
    # An attack on the round's messages gives honest nodes trouble that they are meant to outlast.
    strict = all(injected.sides for injected in attackers.planted)
    while federation.clock.now() < end:
        await federation.clock.sleep(POLL_SECONDS)
        if federation.nodes[federation.names[0]].registry.jobs[job.id].state == "cancelled":
            shared_rounds.committed.put_nowait(None)
        for name, node in federation.nodes.items():
            if node.diagnostics.bugs:
                raise node.diagnostics.bugs.popleft()
            status = federation.status(name)
            troubles = [status.halted, *(own.halted for own in status.jobs)]
            troubles += status.troubles if strict else ()
            if trouble := next(filter(None, troubles), ""):
                raise FedjuryError(f"{name} has stopped the run: {trouble}")
    stuck = federation.status(federation.names[0]).jobs[0]
    raise FedjuryError(
        f"round {stuck.rounds_done + 1} is stuck at {stuck.phase}, waiting for "
        f"{listed(stuck.waiting_for)}; make fewer sites of each role go silent"
    )


def _traced(
    committed: Committed, attackers: Attackers, holdout: Holdout | None, correlate: bool
) -> TracedRound:
    evidence, model = committed.evidence, committed.outcome.record.model
    measured: dict[str, tuple[Tally, ...]] = {}
    for name, adversary in attackers.adversaries.items():
        tallies = adversary.measured.pop(evidence.round, ())
        if tallies and name in evidence.reports:
            tallies = widened(name, evidence.tasks, tallies)
            measured |= {name: tallies} if tallies != evidence.reports[name] else {}
    results, final = {}, None
    if holdout:
        kinds = ("global", "loo") if correlate else ()
        # The first task is the one whose quality a verdict gives.
        places = [
            place
            for place, task in enumerate(evidence.tasks)
            if (place == 0 or task.kind in kinds) and not task.noise
        ]
        tasks = [evidence.tasks[place] for place in places]
        tested = holdout.test(committed.base, committed.updates, tasks)
        results = dict(zip(places, tested, strict=True))
        [final] = holdout.test(model, {}, [Task("base")])
    by_task = tuple(map(results.get, range(len(evidence.tasks))))
    return TracedRound(evidence, committed.outcome.verdict, model, measured, by_task, final)


@contextmanager
def _seldom_collecting() -> Iterator[None]:
    """Hundreds of nodes hold millions of objects, which each full collection walks."""
    usual = gc.get_threshold()
    gc.set_threshold(50_000, *usual[1:])
    try:
        yield
    finally:
        gc.set_threshold(*usual)
