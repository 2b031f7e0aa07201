"""A job's history, read back from a node's store and its mirror of the ledger."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass

from fedjury.contracts.mirror import read_entries
from fedjury.node.config.home import Home
from fedjury.node.store.account import Account
from fedjury.node.store.database import Fault, Store
from fedjury.protocol.errors import FedjuryError, InvalidError
from fedjury.protocol.evidence import Estimate, Verdict
from fedjury.protocol.job import Job
from fedjury.protocol.messages import Record
from fedjury.protocol.privacy.figures import Figures
from fedjury.protocol.registry import JobEntry, QuorumCertificate, Registry


@dataclass(frozen=True)
class RoundHistory:
    record: Record
    verdict: Verdict
    close: QuorumCertificate
    commit: QuorumCertificate
    quality: dict[str, Estimate]
    """Of the model that this round committed, which the next round measures."""

    @property
    def round(self) -> int:
        return self.verdict.round

    @property
    def aggregator(self) -> str:
        return self.commit.entry.author

    @property
    def accuracy(self) -> float | None:
        return self.quality["accuracy"].value if "accuracy" in self.quality else None


@dataclass(frozen=True)
class JobHistory:
    job: Job
    job_entry: JobEntry
    rounds: tuple[RoundHistory, ...]
    """Those that trained."""
    final_test: RoundHistory | None
    faults: tuple[Fault, ...]
    final_figures: Figures | None

    @property
    def model(self) -> bytes:
        """The last committed one."""
        return self.rounds[-1].record.model if self.rounds else self.job.model


def job_history(store: Store, job_entry: JobEntry) -> JobHistory:
    """Raises FedjuryError."""
    job = store.job(job_entry.id)
    if job is None:
        raise FedjuryError(f"this site has not read job {job_entry.id.hex()[:12]}; run its daemon")
    outcomes = store.outcomes(job_entry.id)[: job_entry.committed_rounds]
    rounds = []
    for number, outcome in enumerate(outcomes, start=1):
        close, commit = (
            job_entry.quorum_certificates[number, stage] for stage in ("close", "record")
        )
        measured = outcomes[number - 1 if commit.settle.last else number :][:1]
        quality = measured[0].verdict.quality if measured else {}
        rounds.append(RoundHistory(outcome.record, outcome.verdict, close, commit, quality))
    final_test = rounds.pop() if rounds and rounds[-1].commit.settle.last else None
    faults, figures = tuple(store.faults(job_entry.id)), final_figures(store, job_entry.id)
    return JobHistory(job, job_entry, tuple(rounds), final_test, faults, figures)


def final_figures(store: Store, job: bytes) -> Figures | None:
    return store.item(job, "figures", Figures)


def read_registry(home: Home) -> Registry:
    registry = Registry(home.membership().domain)
    try:
        for entry in read_entries(home.mirror):
            registry.apply(entry)
    except InvalidError as error:
        raise FedjuryError(
            f"{home.mirror} is damaged ({error}); run `fedjury doctor --repair` to have it "
            "fetched again"
        ) from None
    return registry


@contextmanager
def open_records(home: Home) -> Iterator[tuple[Store, Registry]]:
    """A home's store and registry, whether or not its daemon runs. Raises FedjuryError."""
    registry = read_registry(home)
    with closing(Store(home.store)) as store:
        yield store, registry


@contextmanager
def open_account(home: Home) -> Iterator[Account]:
    """Likewise. Raises FedjuryError."""
    with open_records(home) as (store, registry):
        yield Account(home.membership().name, home.config().policy, registry, store)


def notices(member: str, verdict: Verdict) -> tuple[str, ...]:
    """What a verdict says of a member, for its own operator."""
    findings = {
        "report is excluded": verdict.excluded_testers,
        "update is held out": verdict.held_out_trainers,
        "report is capped": verdict.capped_testers,
        "update is unused": verdict.unused_updates,
    }
    return tuple(
        f"round {verdict.round}: this site's {what}: {reasons[member]}"
        for what, reasons in findings.items()
        if member in reasons
    )
