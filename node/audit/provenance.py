"""Trainers' entries in the registry, opened and held against the updates that they signed."""

from dataclasses import dataclass

from fedjury.node.audit.rounds import Round
from fedjury.node.audit.verified_store import Reference, VerifiedStore
from fedjury.protocol.errors import InvalidError
from fedjury.protocol.ledger import Provenance
from fedjury.protocol.messages import EpochLog, Update
from fedjury.protocol.round.cutoff import entry_body
from fedjury.protocol.work import DataVersion


@dataclass(frozen=True)
class UnsealedProvenance:
    data: DataVersion
    epoch_log: EpochLog


class ProvenanceCheck:
    def __init__(self, verified: VerifiedStore) -> None:
        self.opened: dict[tuple[str, int], UnsealedProvenance] = {}
        """By trainer and round."""
        self.models: dict[tuple[str, int], bytes] = {}
        """Likewise, the update that an entry stands for, as far as its signed message is here."""
        self._verified = verified
        self._session = verified.session
        self._job_entry = verified.job_entry

    async def open_all(self, needed: bool = True) -> None:
        """Without `needed`, an entry whose key this store never had just stays sealed."""
        unseal = self._verified.unseal
        for (trainer, round), entry in self._job_entry.provenance.items():
            call = entry.event
            assert isinstance(call, Provenance)
            if entry.block in self._session.chain.damaged:
                continue
            try:
                data = await unseal(DataVersion, call.data, round, trainer, "data", needed)
                epoch_log = await unseal(
                    EpochLog, entry_body(call).epoch_log, round, trainer, "model", needed
                )
            except InvalidError as error:
                self._accuse(trainer, round, str(error))
                continue
            if data and epoch_log:
                self.opened[trainer, round] = UnsealedProvenance(data, epoch_log)
            elif needed:
                self._verified.skip(round, f"{trainer}'s provenance")

    def check(self, round: Round) -> None:
        for signed in round.messages.values():
            update, place = signed.message, (signed.author, round.number)
            log = self.opened[place].epoch_log if place in self.opened else None
            if log and isinstance(update, Update) and log.model == EpochLog.of(update).model:
                self.models[place] = update.model
        self._check_assigned(round)

    def _check_assigned(self, round: Round) -> None:
        for trainer, update in round.updates.items():
            if (trainer, round.number) not in self._job_entry.provenance:
                self._report_missing(trainer, round.number)
            elif opened := self.opened.get((trainer, round.number)):
                self._compare(trainer, round.number, opened, update)
            if update.examples > update.data.examples:
                name = round.assigned[trainer].message_id
                reference = Reference("update letter", name, round.number, trainer)
                detail = f"it claims {update.examples} training examples "
                detail += f"from a data version of {update.data.examples}"
                self._verified.flag("false", reference, detail, [trainer])

    def _compare(
        self, trainer: str, round: int, opened: UnsealedProvenance, update: Update
    ) -> None:
        signed_log = EpochLog.of(update)
        pairs = {
            "model": (opened.epoch_log.model, signed_log.model),
            "data version": (opened.data, update.data),
            "epochs": (opened.epoch_log.epochs, signed_log.epochs),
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
            reference = Reference("provenance", b"", round, trainer)
            self._verified.flag("missing", reference, detail, [trainer])

    def _accuse(self, trainer: str, round: int, detail: str) -> None:
        transaction = self._job_entry.provenance[trainer, round].transaction
        reference = Reference("provenance", transaction, round, trainer)
        self._verified.flag("false", reference, detail, [trainer])
