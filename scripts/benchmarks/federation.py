"""fedjury's side: a job on daemon processes, each with its own home and worker."""

import asyncio
import json
import sys
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

from fedjury.node.admin.commands import MakeInvitation, SubmitJob
from fedjury.node.admin.control import command
from fedjury.node.admin.draft import Draft
from fedjury.node.admin.founding import found, join
from fedjury.node.admin.invitation import Invitation
from fedjury.node.config.home import Home
from fedjury.node.config.settings import Config, Consent
from fedjury.node.store.history import JobHistory, job_history, open_records
from fedjury.node.transport.endpoints import free_loopback_endpoints, parse_endpoint
from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.job import Job
from fedjury.scripts.benchmarks.fashion import LENET
from fedjury.scripts.benchmarks.processes import Nodes, environment, open_nodes
from fedjury.scripts.benchmarks.runs import Case, Run


class Log:
    """Follows a daemon's log. Unlike asking for its status, that costs the daemon nothing."""

    def __init__(self, path: Path) -> None:
        self._path, self._offset = path, 0
        self._ends: list[float] = []

    def ends(self) -> list[float]:
        with self._path.open("rb") as file:
            file.seek(self._offset)
            for line in file:
                if line.endswith(b"\n"):
                    self._offset += len(line)
                    if b" is committed" in line:
                        self._ends.append(
                            datetime.fromisoformat(json.loads(line)["time"]).timestamp()
                        )
        return self._ends


def draft(case: Case) -> Draft:
    if case.ballast:
        settings = {"size": case.ballast, "epochs": 0}
        return Draft(rounds=case.rounds, workload="idle", settings=settings, testing=False)
    if case.jury:
        return Draft(rounds=case.rounds, settings=LENET)
    return Draft(
        rounds=case.rounds, settings=LENET, rules={"plan": "committed-only", "judge": "none"}
    )


async def run_fedjury(case: Case, folder: Path, data: Sequence[Path]) -> Run:
    """Raises FedjuryError."""
    homes = [Home(folder / f"site-{number}") for number in range(case.sites)]
    endpoints = free_loopback_endpoints(case.sites)
    ports = [parse_endpoint(endpoint)[1] for endpoint in endpoints]
    with open_nodes(folder, environment(case.threads)) as nodes:
        # The idle workload reads nothing, but a path that changed would be loaded anew each round.
        await _start(nodes, case, homes, endpoints, data or [Path(__file__)] * case.sites)
        idle = await nodes.settle()
        before = nodes.traffic(ports)
        logs = [Log(nodes.log(home.folder.name)) for home in homes]
        try:
            async with asyncio.TaskGroup() as owner:
                submitting = owner.create_task(command(homes[0], SubmitJob(draft(case)), Job))
                await nodes.until(lambda: all(len(log.ends()) > case.rounds for log in logs))
        except* FedjuryError as errors:
            raise errors.exceptions[0] from None
        after = nodes.traffic(ports)
    job = submitting.result()
    with open_records(homes[0]) as (store, registry):
        history = job_history(store, registry.jobs[job.id])
    check_work(history, case)
    traffic = None
    if before and after:
        traffic = {n: (after[n][0] - before[n][0], after[n][1] - before[n][1]) for n in after}
    return Run(
        ends=[max(log.ends()[round] for log in logs) for round in range(case.rounds)],
        samples=nodes.samples,
        idle=idle.resident,
        accuracy=history.rounds[-1].accuracy,
        model_bytes=job.model_bytes,
        traffic=traffic,
    )


async def _start(
    nodes: Nodes, case: Case, homes: list[Home], endpoints: list[str], data: Sequence[Path]
) -> None:
    founder = homes[0]
    for home, endpoint, path in zip(homes, endpoints, data, strict=True):
        name = home.folder.name
        config = Config(
            format=1,
            listen=endpoint,
            advertise=(endpoint,),
            threads=case.threads,
            device="cpu",
            rules=("fedjury.scripts.benchmarks.plan",),
            data={"main": str(path)},
            workloads={"idle": "fedjury.scripts.benchmarks.workload:Idle"},
            consent=Consent(submitters=(founder.folder.name,)),
        )
        if home is founder:
            await found(home, name, config)
        else:
            await nodes.until(founder.control_file.exists)
            token = await command(founder, MakeInvitation(name), str)
            await join(home, Invitation.from_token(token), name, config)
        daemon = (sys.executable, "-P", "-m", "fedjury.node", "run", home.folder)
        nodes.start(name, *daemon, "--tied", "--json")
    await nodes.until(lambda: all(home.control_file.exists() for home in homes))


def check_work(history: JobHistory, case: Case) -> None:
    """Raises FedjuryError if a round could skip any of the work that is being timed."""
    models = [history.job.model]
    for round in history.rounds:
        sources = round.record.sources.values()
        if len(sources) != case.sites or (case.ballast and not all(s.weight for s in sources)):
            raise FedjuryError(f"round {round.round} did not take every site's update")
        models += [source.model for source in sources]
        models += [round.record.model] if case.ballast else []
    if len(set(models)) != len(models):
        raise FedjuryError("two of the job's models are the same file, which spares a transfer")
    if not case.ballast and not all(
        len(r.verdict.site_quality) == case.sites for r in history.rounds
    ):
        raise FedjuryError("a site did not test in every round")
    if case.jury and not all(
        len(r.verdict.contributions) == len(r.verdict.agreement) == case.sites
        for r in history.rounds
    ):
        raise FedjuryError("a round did not test every update and score every tester")
