"""All that one node knows of one round."""

from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from fedjury.protocol.crypto.keys import Signer
from fedjury.protocol.crypto.sealing import AssociatedData, key_needed, seal, unseal
from fedjury.protocol.errors import InvalidError
from fedjury.protocol.evidence import Task
from fedjury.protocol.ledger import Stage, endorsement_digest
from fedjury.protocol.messages import (
    Absence,
    Close,
    Commitment,
    Duty,
    GroupSum,
    M,
    Message,
    Proposal,
    Record,
    Report,
    SignedMessage,
    Slice,
    Update,
    commitment_to,
    slot,
)
from fedjury.protocol.registry import QuorumCertificate
from fedjury.protocol.round import actions, validate
from fedjury.protocol.round.actions import Action, ReportIds
from fedjury.protocol.round.context import RoundContext
from fedjury.protocol.round.progress import Progress
from fedjury.protocol.round.results import Judgement
from fedjury.protocol.round.timeouts import QuorumWait
from fedjury.protocol.work import Inspection

T = TypeVar("T")
Pending = Generator[Action, None, T]
"""Yields what must be done, and returns what is known by now."""

SHARE_BYTES = 4 * 2**20
SHARE_BYTES_PER_PARTICIPANT = 32 * 2**10
"""How much of one author's messages a node keeps in a round."""
LEAST_BYTES = 1024
"""What a message counts for at least, so that the share bounds their number too."""
FORWARDED_MESSAGES = 4
"""Of one author and kind, an honest member passes on a proof's two and its own choice of them."""


@dataclass(frozen=True)
class Sender:
    """Who sent a message, or named it so that this node asked for it."""

    name: str
    asked: bool = False
    settled: bool = False
    """Whether the ledger names it."""


@dataclass
class LocalMember:
    """The member that this node acts for. Keys may be replaced during a round."""

    name: str
    signer: Signer
    key: bytes
    """Its own key for the job."""
    keys: Mapping[bytes, bytes]
    """The job's keys that it holds, by fingerprint."""


class RoundState:
    def __init__(self, context: RoundContext, site: LocalMember, now: float) -> None:
        self.context = context
        self.site = site
        self.roles = context.job_entry.roles[site.name]
        self.began = now
        self.messages: dict[bytes, SignedMessage[Message]] = {}
        self.inspections: dict[bytes, Inspection] = {}
        self.sums: dict[str, GroupSum] = {}
        """By group, as this node has added them up."""
        self.judgements: dict[ReportIds, Judgement] = {}
        self.slices: dict[bytes, tuple[Slice, ...]] = {}
        """Those that this node has made, by the digest of the work."""
        self.joining: dict[ReportIds, actions.BuildModel] = {}
        self.records: dict[ReportIds, Record] = {}
        self.faults: dict[str, actions.Accuse] = {}
        """By member: the first proof that it broke the protocol."""
        self.rechecked: set[str] = set()
        """Members whose claims this node has disputed, and has then done its own work again."""
        self.waits: dict[object, QuorumWait] = {}
        self.close: Close | None = None
        """The one on the ledger, once its messages are here and valid."""
        self.committed: dict[str, bytes] = {}
        """What each tester named in the close has committed to."""
        self.tasks: tuple[Task, ...] = ()
        self.hashes: dict[bytes, bytes] = {}
        """By an update's or a report's id, the commitment that it would open."""
        self.valid_reports: dict[bytes, bool] = {}
        self.progress = Progress(aggregator=context.aggregators[0])
        self.unattested: set[str] = set()
        """The members of other panels whose attestations the present step waits for."""
        self._by_author: dict[type, dict[str, list[SignedMessage[Any]]]] = {}
        self._slots: dict[tuple[object, ...], list[SignedMessage[Message]]] = {}
        self._bytes: Counter[str] = Counter()
        self._forwarded: dict[tuple[str, str, type], set[bytes]] = {}
        self._opened: dict[tuple[str, Stage, bytes], Any] = {}

    def admits(self, signed: SignedMessage[Message], sender: Sender) -> bool:
        """Whether a peer's message should be saved and added. Raises InvalidError.

        Each author has a bounded share. What goes beyond it is charged to the member who forwarded
        or named it, so that a cheat cannot use up its share to make itself impossible to include.
        """
        if signed.id in self.messages:
            return False
        validate.check_message(self.context, signed)
        limit = SHARE_BYTES + SHARE_BYTES_PER_PARTICIPANT * len(self.context.job.roster)
        in_slot = self._slots.get((signed.author, *slot(signed.message)), ())
        if sender.settled or (len(in_slot) < 2 and self._bytes[signed.author] < limit):
            return True
        if sender.name == signed.author and not sender.asked:
            return False
        account: tuple[str, str, type]
        if isinstance(signed.message, Commitment):
            account, most = (sender.name, "", Commitment), limit // LEAST_BYTES
        else:
            account, most = (sender.name, signed.author, type(signed.message)), FORWARDED_MESSAGES
        forwarded = self._forwarded.setdefault(account, set())
        if len(forwarded) < most:
            forwarded.add(signed.id)
        return signed.id in forwarded

    def add(self, signed: SignedMessage[Message]) -> None:
        if signed.id in self.messages:
            return
        self.messages[signed.id] = signed
        of_kind = self._by_author.setdefault(type(signed.message), {})
        of_kind.setdefault(signed.author, []).append(signed)
        if isinstance(signed.message, Update | Report):
            self.hashes[signed.id] = commitment_to(signed)
        self._bytes[signed.author] += LEAST_BYTES + len(signed.envelope.body)
        place = slot(signed.message)
        in_slot = self._slots.setdefault((signed.author, *place), [])
        in_slot.append(signed)
        # A restored home can meet its earlier self. Its proof would show a second private release.
        if len(in_slot) == 2 and signed.author != self.site.name:
            self.accuse(f"it signed two conflicting {place[0]} messages", *in_slot)

    def accuse(self, reason: str, *proof: SignedMessage[Message]) -> None:
        # In a round that a move interrupted, a message may be true of a history that was dropped.
        if self.context.opened_at >= self.context.registry.moved_at:
            self.faults.setdefault(proof[0].author, actions.Accuse(proof[0].author, reason, proof))

    def dispute(self, reason: str, proof: SignedMessage[Message]) -> Iterator[Action]:
        """Accuse where the proof rests on this node's own work, which may be what is wrong."""
        if proof.author in self.rechecked:
            self.accuse(reason, proof)
        else:
            yield actions.Recheck(proof.author)

    def notices(self, member: str, duty: Duty) -> int:
        """The number of its latest Absence. If that is odd, it cannot take its turn."""
        said = (signed.message for signed in self.all(Absence).get(member, ()))
        return max((notice.number for notice in said if notice.duty == duty), default=0)

    def all(self, kind: type[M]) -> Mapping[str, list[SignedMessage[M]]]:
        """By author, each in the order of arrival."""
        return self._by_author.get(kind, {})

    def own(self, kind: type[M]) -> list[SignedMessage[M]]:
        return self.all(kind).get(self.site.name, [])

    def counted(self, trainer: str) -> SignedMessage[Update] | None:
        """The trainer's update that the cut-off names, if it is here."""
        cutoff = self.context.cutoff
        named = cutoff.commitments.get(trainer) if cutoff else None
        updates = self.all(Update).get(trainer, ())
        return next((signed for signed in updates if self.hashes[signed.id] == named), None)

    def own_update(self) -> SignedMessage[Update] | None:
        """After the cut-off, only the one that counts: no other ever leaves this site."""
        if self.context.cutoff:
            return self.counted(self.site.name)
        return next(iter(self.own(Update)), None)

    def inspected_models(self) -> set[bytes]:
        inspected = (self.messages[name].message for name in self.inspections)
        return {update.model for update in inspected if isinstance(update, Update)}

    def in_slot(self, author: str, *place: object) -> SignedMessage[Message] | None:
        in_slot = self._slots.get((author, *place))
        return in_slot[0] if in_slot else None

    def proposals(self, author: str, stage: Stage) -> list[SignedMessage[Proposal]]:
        """Oldest revision first."""
        messages = (p for p in self.all(Proposal).get(author, ()) if p.message.stage == stage)
        return sorted(messages, key=lambda signed: signed.message.revision)

    def wait(self, purpose: object, now: float) -> QuorumWait:
        return self.waits.setdefault(purpose, QuorumWait(now))

    def present(self, members: Iterable[str]) -> list[str]:
        """Those who have not withdrawn or been removed."""
        return list(filter(self.context.job_entry.takes_part, members))

    def quorum_certificate(self, stage: Stage) -> QuorumCertificate | None:
        return self.context.job_entry.quorum_certificates.get((self.context.round, stage))

    def is_last(self, stage: Stage) -> bool:
        return self.context.last and stage == "record"

    def digest_to_sign(self, proposal: SignedMessage[Proposal]) -> bytes:
        context, stage = self.context, proposal.message.stage
        return endorsement_digest(
            context.registry.domain,
            context.job_entry.id,
            context.round,
            stage,
            self.is_last(stage),
            proposal.author,
            proposal.message.sealed,
        )

    def seal(self, stage: Stage, value: Close | Record) -> bytes:
        return seal(self.site.key, self._associated_data(self.site.name, stage), value)

    def unseal(self, author: str, stage: Stage, kind: type[T], sealed: bytes) -> Pending[T | None]:
        """Raises InvalidError."""
        if (author, stage, sealed) not in self._opened:
            key = self.site.keys.get(key_needed(sealed))
            if key is None:
                yield actions.FetchKey(key_needed(sealed), author)
                return None
            self._opened[author, stage, sealed] = unseal(
                key, self._associated_data(author, stage), kind, sealed
            )
        opened: T = self._opened[author, stage, sealed]
        return opened

    def fetch_messages(
        self, names: Iterable[bytes], source: str, settled: bool = False
    ) -> Pending[bool]:
        """Whether all these messages are here."""
        wanted = tuple(names)
        if len(wanted) > 2 * len(self.context.job.roster):
            raise InvalidError("it names more messages than the job has members")
        if all(name in self.messages for name in wanted):
            return True
        yield actions.FetchMessages(wanted, source, settled)
        return False

    def publish(self, message: Message, peers: Iterable[str]) -> Iterator[Action]:
        """Sign a message, unless its slot is taken, and send what is in the slot."""
        earlier = self.in_slot(self.site.name, *slot(message))
        if earlier is None:
            yield actions.Sign(message)
        else:
            yield from self.send(earlier, peers)

    def send(self, signed: SignedMessage[Message], peers: Iterable[str]) -> Iterator[Action]:
        return (
            actions.Send(peer, signed) for peer in self.present(peers) if peer != self.site.name
        )

    def _associated_data(self, author: str, stage: Stage) -> AssociatedData:
        context = self.context
        return AssociatedData(
            context.registry.domain, context.job_entry.id, context.round, author, stage
        )
