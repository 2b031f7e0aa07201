"""Health and Prometheus metrics, for programs that watch a daemon."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from prometheus_client import generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from fedjury.node.dashboard.snapshot import JobSnapshot, Snapshot
from fedjury.protocol.evidence import Verdict

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
JOB_STATES = ("proposed", "running", "finished", "cancelled")


def health(snapshot: Snapshot) -> tuple[str, list[str]]:
    """Ok, degraded (it keeps trying) or halted (it needs its operator), with the reasons."""
    halts = [snapshot.halted, *(job.halted for job in snapshot.jobs if not job.is_over)]
    if snapshot.removed:
        halts.append("the members have removed this site")
    if any(halts):
        return "halted", [halt for halt in halts if halt]
    return "degraded" if snapshot.troubles else "ok", list(snapshot.troubles)


def metrics(snapshot: Snapshot, verdicts: Mapping[str, Verdict]) -> bytes:
    """`verdicts` has each job's latest, by id, for a caller who may see what the ledger seals."""
    return generate_latest(_Gauges(snapshot, verdicts))


@dataclass(eq=False)
class _Gauges(Collector):
    snapshot: Snapshot
    verdicts: Mapping[str, Verdict]

    def collect(self) -> Iterator[GaugeMetricFamily]:
        yield from _of_site(self.snapshot)
        yield from _of_jobs({job.id[:12]: job for job in self.snapshot.jobs})
        if self.verdicts:
            yield from _of_verdicts({id[:12]: verdict for id, verdict in self.verdicts.items()})


def _of_site(site: Snapshot) -> Iterator[GaugeMetricFamily]:
    for name, meaning, value in (
        ("halted", "1 if this site cannot use its ledger.", bool(site.halted)),
        ("troubles", "Things that the daemon keeps trying and failing.", len(site.troubles)),
        ("members", "Members of the federation.", len(site.members)),
        ("peers_offline", "Peers that this site needs and has no link to.", len(site.offline)),
        ("ledger_entries", "Entries in this site's copy of the ledger.", site.entries),
    ):
        yield GaugeMetricFamily(f"fedjury_{name}", meaning, value)


def _of_jobs(jobs: Mapping[str, JobSnapshot]) -> Iterator[GaugeMetricFamily]:
    states = _by_job("job_state", "1 for the state that a job is in.", "state")
    halted = _by_job("job_halted", "1 if this site has stopped working on a job.")
    rounds = _by_job(
        "job_rounds_committed",
        "Rounds that this site has checked and saved, the final test included.",
    )
    waiting = _by_job("job_waiting_for_sites", "Sites that a job is waiting for.")
    times = _by_job(
        "job_last_commit_timestamp_seconds", "When the ledger took a job's latest round."
    )
    for id, job in jobs.items():
        for state in JOB_STATES:
            states.add_metric([id, state], job.state == state)
        halted.add_metric([id], bool(job.halted))
        rounds.add_metric([id], job.rounds_done)
        waiting.add_metric([id], len(job.waiting_for))
        if job.rounds_done:
            last = job.job_entry.quorum_certificates[job.rounds_done, "record"]
            times.add_metric([id], last.entry.time)
    yield from (states, halted, rounds, waiting, times)


def _of_verdicts(verdicts: Mapping[str, Verdict]) -> Iterator[GaugeMetricFamily]:
    meaning = "The latest tested model's pooled figure, and the ends of its 95% interval."
    quality = _by_job("model_quality", meaning, "metric", "estimate")
    meaning = "1 for each site whose report the latest round excluded."
    excluded = _by_job("tester_excluded", meaning, "site")
    meaning = "1 for each site whose update the latest round held out."
    held_out = _by_job("trainer_held_out", meaning, "site")
    for id, verdict in verdicts.items():
        for metric, estimate in verdict.quality.items():
            for part in ("value", "low", "high"):
                quality.add_metric([id, metric, part], getattr(estimate, part))
        for site in verdict.excluded_testers:
            excluded.add_metric([id, site], 1)
        for site in verdict.held_out_trainers:
            held_out.add_metric([id, site], 1)
    yield from (quality, excluded, held_out)


def _by_job(name: str, meaning: str, *labels: str) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"fedjury_{name}", meaning, labels=("job_id", *labels))
