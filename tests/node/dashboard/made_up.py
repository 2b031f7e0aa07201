"""Records written straight into a home, for sizes and figures that no quick run can give."""

from fedjury.contracts.database import Database
from fedjury.contracts.mirror import SCHEMA
from fedjury.node.config.home import Home
from fedjury.node.dashboard.pages import Pages
from fedjury.node.dashboard.snapshot import JobSnapshot, Snapshot
from fedjury.node.store.database import Outcome, Store
from fedjury.protocol.codec import digest, encode
from fedjury.protocol.evidence import Estimate, Standing, Verdict
from fedjury.protocol.job import Job, Metric, Participant, Rule, Rules, WorkloadSpec
from fedjury.protocol.ledger import Entry, Provenance, Settle, Submit
from fedjury.protocol.messages import Record, Source
from fedjury.protocol.registry import JobEntry, QuorumCertificate
from fedjury.protocol.round.context import RoundStart
from fedjury.protocol.work import DataVersion

ACCURACY = Metric("accuracy", 1, 1, True)
ROLES = ("trainer", "tester", "aggregator", "witness")
TIME = 1_800_000_000


def around(value, margin=0.01):
    return Estimate(value, value - margin, value + margin)


class MadeUp:
    def __init__(self, folder, sites, metrics=(ACCURACY,), classes=(), **job):
        folder.mkdir(exist_ok=True)
        home = Home(folder)
        self.sites = tuple(sites)
        self.store, self._mirror = Store(home.store), Database(home.mirror, SCHEMA)
        self.pages = Pages(home, self.store)
        self.job = Job(
            format=1,
            nonce=b"",
            roster=tuple(Participant(site, ROLES) for site in sites),
            workload=WorkloadSpec("made-up", "main", {}, metrics, classes=classes),
            rules=Rules(*[Rule("jury", 1)] * 4),
            model=digest("start"),
            model_bytes=1,
            seed=0,
            **{"name": "trial", "rounds": 200} | job,
        )
        self.entries = 0
        submit = Submit(self.job.id, tuple((site, ROLES) for site in sites), b"")
        self.job_entry = JobEntry(self._enter(sites[0], submit), submit, set(sites), "running")

    def close(self):
        self.store.close()
        self._mirror.close()

    def commit(self, silent=(), last=False, **verdict):
        """Add a round in which every site trains and reports, but for the silent."""
        number, job = self.job_entry.committed_rounds + 1, self.job_entry.id
        present = [site for site in self.sites if site not in silent]
        trainers = [] if last else present
        held = verdict.get("held_out_trainers", {})
        verdict.setdefault("weights", {site: 100 for site in trainers if site not in held})
        sources = {}
        with self._mirror.writing():
            for site in trainers:
                entry = self._enter(site, Provenance(job, number, bytes(304), bytes(304)))
                self.job_entry.provenance[site, number] = entry
                data = DataVersion(digest("data", site), 1250, TIME)
                weight = verdict["weights"].get(site, 0)
                sources[site] = Source(digest("update", site, number), data, weight)
            for stage in ("close", "record"):
                settle = Settle(job, number, stage, last, b"", (bytes(65),) * len(present))
                entry = self._enter(present[number % len(present)], settle)
                certificate = QuorumCertificate(entry, settle, tuple(present), self.entries)
                self.job_entry.quorum_certificates[number, stage] = certificate
        model = digest("model", number - last)
        reports = dict.fromkeys(present if self.job.testing else (), bytes(32))
        standing = Standing(verdict.pop("standing", verdict.get("excluded_testers", {})))
        outcome = Outcome(
            Record(model, 1, sources, reports, bytes(32)),
            Verdict(round=number, **verdict),
            RoundStart(number + 1, model, 1, standing),
        )
        self.store.save_outcome(job, outcome, ())

    def snapshot(self, site=None, **job):
        job = {"job": self.job, "state": "running"} | job
        seen = JobSnapshot(self.job_entry, rounds_done=self.job_entry.committed_rounds, **job)
        return Snapshot(self.sites[0], self.sites, (seen,), self.entries, **site or {})

    def page(self, view="overview", at=0, **state):
        snapshot = self.snapshot(**state)
        return self.pages.page(snapshot, snapshot.jobs[0], view, at)

    def report(self, **state):
        snapshot = self.snapshot(**state)
        return self.pages.report(snapshot, snapshot.jobs[0])

    def _enter(self, author, event):
        self.entries += 1
        number = self.entries
        entry = Entry(author, event, bytes(20), number, TIME + number, digest("entry", number))
        row = (number, author, digest("event", event), entry.transaction, encode(entry))
        self._mirror.sql.execute("INSERT INTO entries VALUES (?, ?, ?, ?, ?)", row)
        return entry
