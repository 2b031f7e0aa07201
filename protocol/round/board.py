"""All that one node knows of one round."""

from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from fedjury.protocol.errors import InvalidError
from fedjury.protocol.keys import Signer
from fedjury.protocol.ledger import Stage, settlement_digest
from fedjury.protocol.messages import (
    Close,
    Commitment,
    Letter,
    M,
    Message,
    Proposal,
    Record,
    Report,
    commitment_to,
    slot,
)
from fedjury.protocol.registry import Settlement
from fedjury.protocol.round.actions import (
    Accuse,
    Action,
    FetchKey,
    FetchLetters,
    Reports,
    Say,
    Send,
)
from fedjury.protocol.round.patience import Wait
from fedjury.protocol.round.terms import Judgement, Terms
from fedjury.protocol.sealing import Place, key_needed, seal, unseal
from fedjury.protocol.work import Inspection

T = TypeVar("T")
Step = Generator[Action, None, T]
"""Yields what must be done, and returns what is known by now."""

SHARE_BYTES = 4 * 2**20
SHARE_BYTES_PER_SEAT = 32 * 2**10
"""How much of one author's letters a node keeps in a round."""
LEAST_BYTES = 1024
VOUCHED_LETTERS = 4
"""Of one author and kind, an honest member passes on a proof's two and its own choice of them."""


@dataclass(frozen=True)
class Bearer:
    """Who sent a letter, or named it so that this node asked for it."""

    name: str
    asked: bool = False
    settled: bool = False
    """Whether the ledger names it."""


@dataclass
class Site:
    """The member that this node acts for. Keys may be replaced during a round."""

    name: str
    signer: Signer
    key: bytes
    """Its own key for the job."""
    keys: Mapping[bytes, bytes]
    """The job's keys that it holds, by fingerprint."""


@dataclass
class Progress:
    """For people: where the round stands."""

    phase: str = "training"
    aggregator: str = ""
    waiting_for: tuple[str, ...] = ()


class Board:
    def __init__(self, terms: Terms, site: Site, now: float) -> None:
        self.terms = terms
        self.site = site
        self.roles = terms.listing.roles[site.name]
        self.began = now
        self.letters: dict[bytes, Letter[Message]] = {}
        self.inspections: dict[bytes, Inspection] = {}
        self.judgements: dict[Reports, Judgement] = {}
        self.records: dict[Reports, Record] = {}
        self.faults: dict[str, Accuse] = {}
        self.waits: dict[object, Wait] = {}
        self.close: Close | None = None
        self.promises: dict[str, bytes] = {}
        """What each tester named in the close has committed to."""
        self.task_count = 0
        self.commitments: dict[bytes, bytes] = {}
        """For each report's letter, the commitment that it would open."""
        self.soundness: dict[bytes, bool] = {}
        self.progress = Progress(aggregator=terms.leaders[0])
        self._by_author: dict[type, dict[str, list[Letter[Any]]]] = {}
        self._slots: dict[tuple[object, ...], list[Letter[Message]]] = {}
        self._bytes: Counter[str] = Counter()
        self._vouched: dict[tuple[str, str, type], set[bytes]] = {}
        self._opened: dict[tuple[str, Stage, bytes], Any] = {}

    def is_news(self, letter: Letter[Message], bearer: Bearer) -> bool:
        """Whether a peer's letter should be saved and added. Raises InvalidError.

        Each author has a bounded share. What goes beyond it is charged to the member who forwarded
        or named it, so that a cheat cannot use up its share to make itself impossible to include.
        """
        if letter.id in self.letters:
            return False
        self.terms.check(letter)
        limit = SHARE_BYTES + SHARE_BYTES_PER_SEAT * len(self.terms.job.roster)
        rivals = self._slots.get((letter.author, *slot(letter.message)), ())
        if bearer.settled or (len(rivals) < 2 and self._bytes[letter.author] < limit):
            return True
        if bearer.name == letter.author and not bearer.asked:
            return False
        account: tuple[str, str, type]
        if isinstance(letter.message, Commitment):
            account, most = (bearer.name, "", Commitment), limit // LEAST_BYTES
        else:
            account, most = (bearer.name, letter.author, type(letter.message)), VOUCHED_LETTERS
        vouched = self._vouched.setdefault(account, set())
        if len(vouched) < most:
            vouched.add(letter.id)
        return letter.id in vouched

    def add(self, letter: Letter[Message]) -> None:
        if letter.id in self.letters:
            return
        self.letters[letter.id] = letter
        self._by_author.setdefault(type(letter.message), {}).setdefault(letter.author, []).append(
            letter
        )
        if isinstance(letter.message, Report):
            self.commitments[letter.id] = commitment_to(letter)
        self._bytes[letter.author] += LEAST_BYTES + len(letter.envelope.body)
        place = slot(letter.message)
        rivals = self._slots.setdefault((letter.author, *place), [])
        rivals.append(letter)
        if len(rivals) == 2:
            self.accuse(f"it signed two conflicting {place[0]} messages", *rivals)

    def accuse(self, reason: str, *proof: Letter[Message]) -> None:
        self.faults.setdefault(proof[0].author, Accuse(proof[0].author, reason, proof))

    def all(self, kind: type[M]) -> Mapping[str, list[Letter[M]]]:
        """By author, each in the order of arrival."""
        return self._by_author.get(kind, {})

    def mine(self, kind: type[M]) -> list[Letter[M]]:
        return self.all(kind).get(self.site.name, [])

    def in_slot(self, author: str, *place: object) -> Letter[Message] | None:
        rivals = self._slots.get((author, *place))
        return rivals[0] if rivals else None

    def proposals(self, author: str, stage: Stage) -> list[Letter[Proposal]]:
        """Oldest revision first."""
        letters = (p for p in self.all(Proposal).get(author, ()) if p.message.stage == stage)
        return sorted(letters, key=lambda letter: letter.message.revision)

    def wait(self, purpose: object, now: float) -> Wait:
        return self.waits.setdefault(purpose, Wait(now))

    def present(self, members: Iterable[str]) -> list[str]:
        return [member for member in members if self.terms.registry.is_member(member)]

    def settlement(self, stage: Stage) -> Settlement | None:
        return self.terms.listing.settlements.get((self.terms.round, stage))

    def is_last(self, stage: Stage) -> bool:
        return self.terms.last and stage == "record"

    def to_sign(self, proposal: Letter[Proposal]) -> bytes:
        terms, stage = self.terms, proposal.message.stage
        return settlement_digest(
            terms.registry.domain,
            terms.listing.id,
            terms.round,
            stage,
            self.is_last(stage),
            proposal.author,
            proposal.message.sealed,
        )

    def seal(self, stage: Stage, value: Close | Record) -> bytes:
        return seal(self.site.key, self._place(self.site.name, stage), value)

    def open(self, author: str, stage: Stage, kind: type[T], sealed: bytes) -> Step[T | None]:
        """Raises InvalidError."""
        if (author, stage, sealed) not in self._opened:
            key = self.site.keys.get(key_needed(sealed))
            if key is None:
                yield FetchKey(key_needed(sealed), author)
                return None
            self._opened[author, stage, sealed] = unseal(
                key, self._place(author, stage), kind, sealed
            )
        opened: T = self._opened[author, stage, sealed]
        return opened

    def gather(self, names: Iterable[bytes], source: str, settled: bool = False) -> Step[bool]:
        """Whether all these letters are here."""
        wanted = tuple(names)
        if len(wanted) > 2 * len(self.terms.job.roster):
            raise InvalidError("it names more letters than the job has members")
        if all(name in self.letters for name in wanted):
            return True
        yield FetchLetters(wanted, source, settled)
        return False

    def publish(self, message: Message, peers: Iterable[str]) -> Iterator[Action]:
        """Say a message, unless its slot is taken, and send what is in the slot."""
        said = self.in_slot(self.site.name, *slot(message))
        if said is None:
            yield Say(message)
        else:
            yield from self.send(said, peers)

    def send(self, letter: Letter[Message], peers: Iterable[str]) -> Iterator[Action]:
        return (Send(peer, letter) for peer in self.present(peers) if peer != self.site.name)

    def _place(self, author: str, stage: Stage) -> Place:
        terms = self.terms
        return Place(terms.registry.domain, terms.listing.id, terms.round, author, stage)
