"""fedjury's side: a job on daemon processes, each with its own home and worker."""

import json
import subprocess
from collections.abc import Sequence
from contextlib import ExitStack, closing
from datetime import datetime
from pathlib import Path

import tomli_w

from fedjury.node.config.endpoints import free_loopback_endpoints, parse_endpoint
from fedjury.node.config.home import Home
from fedjury.node.launcher.homes import make_homes
from fedjury.node.launcher.processes import FEDJURY, daemon_command, read_history
from fedjury.node.store.history import JobHistory
from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.panels import panel_count
from fedjury.scripts.benchmarks.fashion import LENET, PRIVATE_LENET
from fedjury.scripts.benchmarks.links import host, network
from fedjury.scripts.benchmarks.meter import Meter, environment
from fedjury.scripts.benchmarks.runs import Case, Run
from fedjury.scripts.benchmarks.workload import WORKLOADS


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


def job_file(case: Case) -> dict[str, object]:
    job: dict[str, object] = {"rounds": case.rounds, "privacy": case.privacy}
    if case.dummy_bytes:
        settings = {"size": case.dummy_bytes, "epochs": 0}
        return job | {"workload": "idle", "settings": settings, "testing": case.jury}
    rules = {} if case.jury else {"plan": "committed-only", "judge": "none"}
    return job | {"settings": PRIVATE_LENET if case.privacy == "private" else LENET, "rules": rules}


async def run_fedjury(case: Case, folder: Path, data: Sequence[Path]) -> Run:
    """Raises FedjuryError."""
    homes = [Home(folder / name) for name in case.names]
    settings = {
        "threads": case.threads,
        "device": "cpu",
        "rules": ("fedjury.scripts.benchmarks.plan",),
        "workloads": WORKLOADS,
    }
    # The idle workload reads nothing, but a path that changed would be loaded anew each round.
    paths = data or [Path(__file__)] * case.sites
    ports = [parse_endpoint(free)[1] for free in free_loopback_endpoints(case.sites)]
    sites = {}
    for number, (home, path) in enumerate(zip(homes, paths, strict=True)):
        at = f"{host(number)}:{ports[number]}"
        own = {"data": {"main": str(path)}, "listen": at, "advertise": (at,)}
        sites[home.folder.name] = home, settings | own
    await make_homes(sites)
    (folder / "job.toml").write_text(tomli_w.dumps(job_file(case)))
    with ExitStack() as stack:
        prefixes = stack.enter_context(network(case.names, case.line)) if case.line else {}
        meter = stack.enter_context(closing(Meter(folder, environment(case.threads), prefixes)))
        for home in homes:
            meter.start(home.folder.name, *daemon_command(home, "--json"))
        await meter.until(lambda: all(home.control_file.exists() for home in homes))
        idle = await meter.until_idle()
        before = None if case.line else meter.traffic(ports)
        logs = [Log(meter.log(name)) for name in case.names]
        submit = [*prefixes.get("site-0", ()), *FEDJURY, "submit", "site-0", "job.toml", "--json"]
        submitted = subprocess.run(submit, cwd=folder, capture_output=True, text=True)
        if submitted.returncode:
            raise FedjuryError(submitted.stderr[-600:])
        await meter.until(lambda: all(len(log.ends()) > case.rounds for log in logs))
        after = meter.traffic(ports)
    history = read_history(homes[0], bytes.fromhex(json.loads(submitted.stdout)["id"]))
    check_work(history, case)
    traffic = None
    if before and after:
        traffic = {n: (after[n][0] - before[n][0], after[n][1] - before[n][1]) for n in after}
    return Run(
        ends=[max(log.ends()[round] for log in logs) for round in range(case.rounds)],
        samples=meter.samples,
        idle=idle.resident,
        accuracy=history.rounds[-1].accuracy,
        model_bytes=history.job.model_bytes,
        panels=panel_count(history.job, case.sites),
        traffic=traffic,
    )


def check_work(history: JobHistory, case: Case) -> None:
    """Raises FedjuryError if a round could skip any of the work that is being timed."""
    models = [history.job.model]
    for round in history.rounds:
        sources = round.record.sources.values()
        averaged = (any if case.jury else all)(source.weight for source in sources)
        if len(sources) != case.sites or (case.dummy_bytes and not averaged):
            raise FedjuryError(f"round {round.round} did not take every site's update")
        if case.privacy != "summed":  # There a source is its group's sum.
            models += [source.model for source in sources]
        models += [round.record.model] if case.dummy_bytes else []
    if len(set(models)) != len(models):
        raise FedjuryError("two of the job's models are the same file, which spares a transfer")
    if not case.dummy_bytes and not all(
        len(r.verdict.site_quality) == case.sites for r in history.rounds
    ):
        raise FedjuryError("a site did not test in every round")
    # Panels probe the committed model, which in the first round is untrained.
    counts = [len(r.verdict.agreement) for r in history.rounds[history.job.panels :]]
    if case.privacy == "open":  # A private job releases none.
        counts += [len(r.verdict.contributions) for r in history.rounds]
    if case.jury and set(counts) != {case.sites}:
        raise FedjuryError("a round did not test every update and score every tester")
