"""Trainers' entries in the registry, opened and held against the updates that they signed."""

from dataclasses import dataclass
from typing import Literal, TypeVar

from fedjury.node.audit.case import Case
from fedjury.node.audit.exhibits import Exhibits, Want
from fedjury.node.audit.rounds import Round
from fedjury.protocol.errors import InvalidError
from fedjury.protocol.ledger import Entry, Provenance
from fedjury.protocol.messages import Trail, Update
from fedjury.protocol.registry import Listing
from fedjury.protocol.sealing import Place, unseal
from fedjury.protocol.work import DataVersion

T = TypeVar("T")


@dataclass(frozen=True)
class Opened:
    data: DataVersion
    trail: Trail


class Provenances:
    def __init__(
        self, case: Case, listing: Listing, exhibits: Exhibits, needed: bool = True
    ) -> None:
        """Without `needed`, an entry whose key this store never had just stays sealed."""
        self.opened: dict[tuple[str, int], Opened] = {}
        """By trainer and round."""
        self._case = case
        self._listing = listing
        self._exhibits = exhibits
        self._needed = needed

    async def open_all(self) -> None:
        for (trainer, round), entry in self._listing.provenance.items():
            assert isinstance(entry.event, Provenance)
            if entry.block in self._case.chain.unsealed:
                continue
            try:
                data = await self._open(entry, round, "data", DataVersion, entry.event.data)
                trail = await self._open(entry, round, "model", Trail, entry.event.model)
            except InvalidError as error:
                self._accuse(trainer, round, str(error))
                continue
            if data and trail:
                self.opened[trainer, round] = Opened(data, trail)
            elif self._needed:
                self._case.findings.skip(self._listing.id, round, f"{trainer}'s provenance")

    async def _open(
        self,
        entry: Entry,
        round: int,
        field: Literal["data", "model"],
        kind: type[T],
        sealed: bytes,
    ) -> T | None:
        key = await self._exhibits.key(sealed, round, entry.author, self._needed)
        place = Place(self._case.registry.domain, self._listing.id, round, entry.author, field)
        return unseal(key, place, kind, sealed) if key else None

    def check(self, round: Round) -> None:
        for trainer, update in round.updates.items():
            if (trainer, round.number) not in self._listing.provenance:
                self._miss(trainer, round.number)
            elif opened := self.opened.get((trainer, round.number)):
                self._compare(trainer, round.number, opened, update)
            if update.examples > update.data.examples:
                assert round.close
                name = next(o.letter for o in round.close.assignment.offers if o.trainer == trainer)
                self._exhibits.find(
                    "false",
                    Want("update letter", name, round.number, trainer),
                    (trainer,),
                    f"it claims {update.examples} training examples "
                    f"from a data version of {update.data.examples}",
                )

    def _compare(self, trainer: str, round: int, opened: Opened, update: Update) -> None:
        pairs = {
            "model": (opened.trail.model, update.model),
            "data version": (opened.data, update.data),
            "epochs": (opened.trail.epochs, update.epochs),
        }
        if differing := [what for what, (entered, signed) in pairs.items() if entered != signed]:
            detail = f"it differs from the update that {trainer} signed in: {', '.join(differing)}"
            self._accuse(trainer, round, detail)

    def _miss(self, trainer: str, round: int) -> None:
        listing = self._listing
        # Entries are written off the round's path, so the newest may be on their way.
        awaited = self._case.running or listing.state == "running"
        if self._case.chain.whole and not (awaited and round == listing.committed_rounds):
            detail = f"{trainer}'s update was assigned, but it has entered none in the registry"
            self._exhibits.find(
                "missing", Want("provenance", b"", round, trainer), (trainer,), detail
            )

    def _accuse(self, trainer: str, round: int, detail: str) -> None:
        transaction = self._listing.provenance[trainer, round].transaction
        self._exhibits.find(
            "false", Want("provenance", transaction, round, trainer), (trainer,), detail
        )
