"""Trainers' entries in the registry, opened and held against the updates that they signed."""

from dataclasses import dataclass
from typing import Literal, TypeVar

from fedjury.node.audit.rounds import Round
from fedjury.node.audit.session import AuditSession
from fedjury.node.audit.verified_store import Reference, VerifiedStore
from fedjury.protocol.crypto.sealing import AssociatedData, unseal
from fedjury.protocol.errors import InvalidError
from fedjury.protocol.ledger import Entry, Provenance
from fedjury.protocol.messages import EpochLog, Update
from fedjury.protocol.registry import JobEntry
from fedjury.protocol.work import DataVersion

T = TypeVar("T")


@dataclass(frozen=True)
class UnsealedProvenance:
    data: DataVersion
    epoch_log: EpochLog


class ProvenanceCheck:
    def __init__(
        self,
        session: AuditSession,
        job_entry: JobEntry,
        verified: VerifiedStore,
        needed: bool = True,
    ) -> None:
        """Without `needed`, an entry whose key this store never had just stays sealed."""
        self.opened: dict[tuple[str, int], UnsealedProvenance] = {}
        """By trainer and round."""
        self._session = session
        self._job_entry = job_entry
        self._verified = verified
        self._needed = needed

    async def open_all(self) -> None:
        for (trainer, round), entry in self._job_entry.provenance.items():
            assert isinstance(entry.event, Provenance)
            if entry.block in self._session.chain.damaged:
                continue
            try:
                data = await self._open(entry, round, "data", DataVersion, entry.event.data)
                epoch_log = await self._open(entry, round, "model", EpochLog, entry.event.model)
            except InvalidError as error:
                self._accuse(trainer, round, str(error))
                continue
            if data and epoch_log:
                self.opened[trainer, round] = UnsealedProvenance(data, epoch_log)
            elif self._needed:
                self._session.findings.skip(self._job_entry.id, round, f"{trainer}'s provenance")

    async def _open(
        self,
        entry: Entry,
        round: int,
        field: Literal["data", "model"],
        kind: type[T],
        sealed: bytes,
    ) -> T | None:
        key = await self._verified.key(sealed, round, entry.author, self._needed)
        associated = AssociatedData(
            self._session.registry.domain, self._job_entry.id, round, entry.author, field
        )
        return unseal(key, associated, kind, sealed) if key else None

    def check(self, round: Round) -> None:
        for trainer, update in round.updates.items():
            if (trainer, round.number) not in self._job_entry.provenance:
                self._report_missing(trainer, round.number)
            elif opened := self.opened.get((trainer, round.number)):
                self._compare(trainer, round.number, opened, update)
            if update.examples > update.data.examples:
                assert round.close
                name = next(
                    o.message_id for o in round.close.assignment.updates if o.trainer == trainer
                )
                self._verified.flag(
                    "false",
                    Reference("update letter", name, round.number, trainer),
                    (trainer,),
                    f"it claims {update.examples} training examples "
                    f"from a data version of {update.data.examples}",
                )

    def _compare(
        self, trainer: str, round: int, opened: UnsealedProvenance, update: Update
    ) -> None:
        pairs = {
            "model": (opened.epoch_log.model, update.model),
            "data version": (opened.data, update.data),
            "epochs": (opened.epoch_log.epochs, update.epochs),
        }
        if differing := [what for what, (entered, signed) in pairs.items() if entered != signed]:
            detail = f"it differs from the update that {trainer} signed in: {', '.join(differing)}"
            self._accuse(trainer, round, detail)

    def _report_missing(self, trainer: str, round: int) -> None:
        job_entry = self._job_entry
        # Entries are written off the round's path, so the newest may be on their way.
        awaited = self._session.running or job_entry.state == "running"
        if self._session.chain.whole and not (awaited and round == job_entry.committed_rounds):
            detail = f"{trainer}'s update was assigned, but it has entered none in the registry"
            self._verified.flag(
                "missing", Reference("provenance", b"", round, trainer), (trainer,), detail
            )

    def _accuse(self, trainer: str, round: int, detail: str) -> None:
        transaction = self._job_entry.provenance[trainer, round].transaction
        self._verified.flag(
            "false", Reference("provenance", transaction, round, trainer), (trainer,), detail
        )
