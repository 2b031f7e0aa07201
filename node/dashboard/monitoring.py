"""Health and Prometheus metrics, for programs that watch a daemon."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from prometheus_client import generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from fedjury.node.dashboard.snapshot import Snapshot
from fedjury.protocol.evidence import Verdict

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
JOB_STATES = ("proposed", "running", "finished", "cancelled")

Sample = tuple[tuple[str, ...], float]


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
        yield from self._of_site()
        yield from self._of_jobs()
        if self.verdicts:
            yield from self._of_verdicts()

    def _of_site(self) -> Iterator[GaugeMetricFamily]:
        site = self.snapshot
        for name, meaning, value in (
            ("halted", "1 if the ledger can no longer be trusted.", bool(site.halted)),
            ("troubles", "Things that the daemon keeps trying and failing.", len(site.troubles)),
            ("members", "Members of the federation.", len(site.members)),
            ("peers_offline", "Peers that this site needs and has no link to.", len(site.offline)),
            ("ledger_entries", "Entries in this site's copy of the ledger.", site.entries),
        ):
            yield _gauge(name, meaning, (), [((), value)])

    def _of_jobs(self) -> Iterator[GaugeMetricFamily]:
        jobs = [(job.id[:12], job) for job in self.snapshot.jobs]
        yield _gauge(
            "job_state",
            "1 for the state that a job is in.",
            ("job_id", "state"),
            [((id, state), job.state == state) for id, job in jobs for state in JOB_STATES],
        )
        yield _gauge(
            "job_halted",
            "1 if this site has stopped working on a job.",
            ("job_id",),
            [((id,), bool(job.halted)) for id, job in jobs],
        )
        yield _gauge(
            "job_rounds_committed",
            "Rounds that this site has checked and saved, the final test included.",
            ("job_id",),
            [((id,), job.rounds_done) for id, job in jobs],
        )
        yield _gauge(
            "job_waiting_for_sites",
            "Sites that a job is waiting for.",
            ("job_id",),
            [((id,), len(job.waiting_for)) for id, job in jobs],
        )
        yield _gauge(
            "job_last_commit_timestamp_seconds",
            "When the ledger took a job's latest round.",
            ("job_id",),
            [
                ((id,), job.job_entry.quorum_certificates[job.rounds_done, "record"].entry.time)
                for id, job in jobs
                if job.rounds_done
            ],
        )

    def _of_verdicts(self) -> Iterator[GaugeMetricFamily]:
        verdicts = [(id[:12], verdict) for id, verdict in self.verdicts.items()]
        yield _gauge(
            "model_quality",
            "The latest tested model's pooled figure, and the ends of its 95% interval.",
            ("job_id", "metric", "estimate"),
            [
                ((id, metric, part), getattr(estimate, part))
                for id, verdict in verdicts
                for metric, estimate in verdict.quality.items()
                for part in ("value", "low", "high")
            ],
        )
        yield _gauge(
            "tester_excluded",
            "1 for each site whose report the latest round excluded.",
            ("job_id", "site"),
            [((id, site), 1) for id, verdict in verdicts for site in verdict.excluded_testers],
        )
        yield _gauge(
            "trainer_held_out",
            "1 for each site whose update the latest round held out.",
            ("job_id", "site"),
            [((id, site), 1) for id, verdict in verdicts for site in verdict.held_out_trainers],
        )


def _gauge(
    name: str, meaning: str, labels: tuple[str, ...], samples: list[Sample]
) -> GaugeMetricFamily:
    gauge = GaugeMetricFamily(f"fedjury_{name}", meaning, labels=labels)
    for values, value in samples:
        gauge.add_metric(values, value)
    return gauge
