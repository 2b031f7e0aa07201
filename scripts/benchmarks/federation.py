"""fedjury's side: a job on daemon processes, each with its own home and worker."""

import asyncio
import json
from collections.abc import Sequence
from contextlib import closing
from datetime import datetime
from pathlib import Path

from fedjury.node.admin.commands import SubmitJob
from fedjury.node.admin.control import command
from fedjury.node.admin.draft import Draft
from fedjury.node.config.endpoints import parse_endpoint
from fedjury.node.config.home import Home
from fedjury.node.launcher.homes import make_homes
from fedjury.node.launcher.processes import daemon_command, read_history
from fedjury.node.store.history import JobHistory
from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.job import Job
from fedjury.scripts.benchmarks.fashion import LENET
from fedjury.scripts.benchmarks.meter import Meter, environment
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
    if case.dummy_bytes:
        settings = {"size": case.dummy_bytes, "epochs": 0}
        return Draft(
            rounds=case.rounds, privacy="open", workload="idle", settings=settings, testing=False
        )
    if case.jury:
        return Draft(rounds=case.rounds, privacy="open", settings=LENET)
    return Draft(
        rounds=case.rounds,
        privacy="open",
        settings=LENET,
        rules={"plan": "committed-only", "judge": "none"},
    )


async def run_fedjury(case: Case, folder: Path, data: Sequence[Path]) -> Run:
    """Raises FedjuryError."""
    homes = [Home(folder / f"site-{number}") for number in range(case.sites)]
    settings = {
        "threads": case.threads,
        "device": "cpu",
        "rules": ("fedjury.scripts.benchmarks.plan",),
        "workloads": {"idle": "fedjury.scripts.benchmarks.workload:Idle"},
    }
    # The idle workload reads nothing, but a path that changed would be loaded anew each round.
    paths = data or [Path(__file__)] * case.sites
    own = [settings | {"data": {"main": str(path)}} for path in paths]
    await make_homes({h.folder.name: (h, s) for h, s in zip(homes, own, strict=True)})
    ports = [parse_endpoint(home.config().listen)[1] for home in homes]
    with closing(Meter(folder, environment(case.threads))) as meter:
        for home in homes:
            meter.start(home.folder.name, *daemon_command(home, "--json"))
        await meter.until(lambda: all(home.control_file.exists() for home in homes))
        idle = await meter.until_idle()
        before = meter.traffic(ports)
        logs = [Log(meter.log(home.folder.name)) for home in homes]
        try:
            async with asyncio.TaskGroup() as owner:
                submitting = owner.create_task(command(homes[0], SubmitJob(draft(case)), Job))
                await meter.until(lambda: all(len(log.ends()) > case.rounds for log in logs))
        except* FedjuryError as errors:
            raise errors.exceptions[0] from None
        after = meter.traffic(ports)
    job = submitting.result()
    history = read_history(homes[0], job.id)
    check_work(history, case)
    traffic = None
    if before and after:
        traffic = {n: (after[n][0] - before[n][0], after[n][1] - before[n][1]) for n in after}
    return Run(
        ends=[max(log.ends()[round] for log in logs) for round in range(case.rounds)],
        samples=meter.samples,
        idle=idle.resident,
        accuracy=history.rounds[-1].accuracy,
        model_bytes=job.model_bytes,
        traffic=traffic,
    )


def check_work(history: JobHistory, case: Case) -> None:
    """Raises FedjuryError if a round could skip any of the work that is being timed."""
    models = [history.job.model]
    for round in history.rounds:
        sources = round.record.sources.values()
        if len(sources) != case.sites or (case.dummy_bytes and not all(s.weight for s in sources)):
            raise FedjuryError(f"round {round.round} did not take every site's update")
        models += [source.model for source in sources]
        models += [round.record.model] if case.dummy_bytes else []
    if len(set(models)) != len(models):
        raise FedjuryError("two of the job's models are the same file, which spares a transfer")
    if not case.dummy_bytes and not all(
        len(r.verdict.site_quality) == case.sites for r in history.rounds
    ):
        raise FedjuryError("a site did not test in every round")
    if case.jury and not all(
        len(r.verdict.contributions) == len(r.verdict.agreement) == case.sites
        for r in history.rounds
    ):
        raise FedjuryError("a round did not test every update and score every tester")
