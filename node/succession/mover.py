"""Takes one site through a move.

1. Operators name the same leader. Once enough have, it pauses its jobs, and so do they.
2. The leader takes the best of their histories, sets the successor up, and drafts the statement.
3. Each checks the history and the successor for itself, and agrees to the draft.
4. Once enough agree, the leader signs, and then the others. Only this cannot be taken back.
5. Whoever sees enough signatures moves, whether or not it had agreed, and tells its peers.

Until it signs, the leader may draft again. That is why it signs first. From then on the draft
stands without the leader, since those who have signed it can sign no other.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import NoReturn, cast

from msgspec.structs import replace

from fedjury.contracts.blocks import is_embedded
from fedjury.contracts.wire import PAGE_BYTES
from fedjury.node.driver.departure import has_left
from fedjury.node.driver.node import Node
from fedjury.node.runtime.clock import Notifier
from fedjury.node.runtime.diagnostics import PeerError, explain
from fedjury.node.runtime.tasks import task_group
from fedjury.node.runtime.text import listed
from fedjury.node.succession.ledgers import Ledgers
from fedjury.node.succession.messages import GetBlocks, GetEntries, Question, Stance, Wish
from fedjury.node.succession.stances import (
    HOW_TO_MOVE,
    Signed,
    described,
    rivalry,
    signed_statements,
    split,
)
from fedjury.node.transport.peers import Caller
from fedjury.node.transport.wire import AskMove
from fedjury.protocol import succession
from fedjury.protocol.codec import decode, digest, encode
from fedjury.protocol.errors import FedjuryError, InvalidError
from fedjury.protocol.ledger import Entry
from fedjury.protocol.registry import Registry
from fedjury.protocol.succession import Move, Statement, is_enough, needed, registry_of, signers

POLL_SECONDS = 1.0
RETRY_SECONDS = 5.0
ANSWER_SECONDS = 30.0
LAST_LOOK_SECONDS = 5.0
PAUSED = "this site's jobs are paused while the federation moves to another ledger"


class MovedError(FedjuryError):
    """Ends a node, which must be started again on its new ledger."""


async def across_moves(live: Callable[[], Awaitable[None]]) -> None:
    """Run a node, and again each time that it has moved."""
    while True:
        with suppress(MovedError):
            return await live()


class Mover:
    def __init__(self, node: Node, ledgers: Ledgers) -> None:
        """Make it before the node runs."""
        self.ledgers = ledgers
        self._node = node
        self._changed = Notifier()
        self._heard: dict[Caller, Stance] = {}
        self._draft = ledgers.pledge.signed
        self._inherited: list[Entry] = []
        self._electorates: list[Registry] = []
        """Enough must sign by the count of each: the draft's, and this site's if that differs."""
        self._agreements: dict[str, bytes] = {}
        self._signatures: dict[str, bytes] = {}
        self._objection = ""
        self._branches: dict[Caller, tuple[bytes, list[Entry]]] = {}
        self._deciding = asyncio.Lock()
        node.answer_move = self._answer
        node.links_to_all = ledgers.pledge.wish is not None
        node.paused = PAUSED if self._draft else ""

    async def wish(self, wish: Wish | None) -> None:
        """Agree to a move, or take that back. Raises FedjuryError."""
        node = self._node
        async with self._deciding:
            pledge = self.ledgers.pledge
            if pledge.signed and not (wish and wish.matches(pledge.wish)):
                raise FedjuryError(
                    f"this site has signed the move to {pledge.signed.leader}, and signs no other"
                )
            await node.clock.offload(self.ledgers.save, replace(pledge, wish=wish))
            if not (wish and wish.matches(pledge.wish)):
                self._take(None, [])
                node.pause("")
            self._objection = ""
        node.link_to_all(wish is not None)
        self._changed.notify()

    def progress(self) -> str:
        """For the status; empty if nobody wants or needs to move."""
        wish, registry = self.ledgers.pledge.wish, self._node.registry
        stances = self._stances()
        bound = {name for names in self._signed().values() for name in names}
        asking = [
            f"{name} has signed to {described(s.wish)}, and is paused until that or another move"
            if name in bound
            else f"{name} asks to {described(s.wish)}"
            for name, s in stances.items()
            if s.wish and not s.wish.matches(wish)
        ]
        if wish is None:
            return "; ".join(asking) or self._why_to_move()
        agreed = {self._node.name} | {name for name, s in stances.items() if wish.matches(s.wish)}
        line = f"this site has agreed to {described(wish)}"
        if (lack := needed(len(registry.accounts)) - len(agreed)) > 0 and not self._node.paused:
            others = listed(name for name in registry.profiles() if name not in agreed)
            return "; ".join([f"{line}; that needs {lack} more, from among {others}", *asking[:3]])
        objections = [
            f"{name} objects: {s.objection}" for name, s in stances.items() if s.objection
        ]
        stage = "checked" if self._draft else "awaited"
        if self.ledgers.pledge.signed:
            stage = "signed, so this site is paused until the members make that move or another"
        return "; ".join([line, f"the statement is {stage}", *objections[:3]])

    def _why_to_move(self) -> str:
        host = self._node.host.name if self._node.host else ""
        if self._hosts_after_leaving or self._stances().get(host, Stance()).host_has_left:
            return f"{host} has left the federation, but still hosts the ledger; {HOW_TO_MOVE}"
        return ""

    @property
    def _hosts_after_leaving(self) -> bool:
        return self._node.hosts and has_left(self._node.store)

    async def run(self) -> None:
        """Raises MovedError."""
        peers = self._node.peers
        await self._node.following.wait()
        conferring: dict[Caller, asyncio.Task[None]] = {}
        async with task_group() as owner:
            owner.create_task(self._decide())
            owner.create_task(self._watch_links())
            owner.create_task(self._watch_leaving())
            while True:
                active = self.ledgers.pledge.wish or self.ledgers.moves or self._hosts_after_leaving
                linked = [c for c in peers.links() if c.kind in ("member", "contact")]
                for gone in conferring.keys() - set(linked):
                    conferring.pop(gone).cancel()
                    for known in (self._heard, self._branches, self._node.diagnostics.troubles):
                        known.pop(gone, None)
                for peer in linked:
                    has_news = active or peer in self._heard or peer.kind == "contact"
                    if has_news and peer not in conferring:
                        conferring[peer] = owner.create_task(self._confer(peer))
                await self._changed.next.wait()

    async def _watch_links(self) -> None:
        while True:
            await self._node.peers.changed.next.wait()
            self._changed.notify()

    async def _watch_leaving(self) -> None:
        await self._node.changed.until(lambda: self._hosts_after_leaving)
        self._changed.notify()

    # Telling and hearing.

    def _stance(self) -> Stance:
        node, position = self._node, self._node.registry.position
        return Stance(
            self.ledgers.moves,
            self.ledgers.pledge.wish,
            bool(node.paused),
            position,
            digest("entry", node.ledger.entries(position - 1, 0)[:1]) if position else b"",
            self._draft,
            self._objection[:1000],
            tuple(self._agreements.values()),
            tuple(self._signatures.values()),
            self._hosts_after_leaving,
        )

    def _stances(self) -> dict[str, Stance]:
        """Of the members who are on this site's ledger."""
        own = [move.statement for move in self.ledgers.moves]
        return {
            peer.name: stance
            for peer, stance in self._heard.items()
            if peer.kind == "member" and [move.statement for move in stance.moves] == own
        }

    def _signed(self) -> Signed:
        node, ledger = self._node, self.ledgers.pledge.ledger
        return signed_statements(node.registry, ledger, self._heard.values())

    def _hear(self, peer: Caller, stance: Stance) -> None:
        most = 2 * len(self._node.registry.members) + 100
        lists = (stance.agreements, stance.signatures, *(m.signatures for m in stance.moves))
        if max(map(len, lists)) > most:
            raise InvalidError("it sends more signatures than there are members")
        if self._heard.get(peer) != stance:
            self._heard[peer] = stance
            self._changed.notify()

    async def _answer(self, caller: Caller, body: bytes) -> bytes:
        if caller.kind != "member":
            raise PeerError("only members may ask that")
        question: Question = decode(cast(type[Question], Question), body)
        match question:
            case Stance():
                self._hear(caller, question)
                return encode(self._stance())
            case GetBlocks():
                return await self._node.clock.offload(self.ledgers.blocks, question)
            case GetEntries(after):
                return encode(self._node.ledger.entries(after, PAGE_BYTES))

    async def _ask(self, peer: Caller, question: Question) -> bytes:
        return await self._node.peers.ask_caller(peer, AskMove(encode(question)), ANSWER_SECONDS)

    async def _confer(self, peer: Caller) -> None:
        """Each peer has a task of its own, so that none can hold up the news from another."""
        node, told = self._node, None
        while True:
            news, pause = self._changed.next, POLL_SECONDS
            link = node.peers.links_made[peer.name]
            telling = (link, self.ledgers.pledge.wish, self._hosts_after_leaving)
            try:
                if telling != told or self.ledgers.pledge.wish:
                    self._hear(peer, decode(Stance, await self._ask(peer, self._stance())))
                    told = telling
                await self._compare_moves(peer)
                node.diagnostics.troubles.pop(peer, None)
                pause = POLL_SECONDS if self.ledgers.pledge.wish else float("inf")
            except MovedError:
                raise
            except PeerError as error:
                node.diagnostics.log.debug("cannot confer with %s: %s", peer.name, error)
            except (FedjuryError, OSError) as error:
                node.diagnostics.trouble(peer, f"cannot follow {peer.name}: {explain(error)}")
                await node.clock.sleep(RETRY_SECONDS)
            await node.clock.sleep(POLL_SECONDS / 20)
            await node.clock.wait(news, pause)

    # Following a move that is complete.

    async def _compare_moves(self, peer: Caller) -> None:
        own, theirs = self.ledgers.moves, self._heard.get(peer, Stance()).moves
        for ours, other in zip(own, theirs, strict=False):
            if ours.statement != other.statement:
                raise FedjuryError(split(self._node.registry, ours, other))
        if len(theirs) > len(own):
            await self._follow(peer, theirs[len(own)])

    async def _follow(self, peer: Caller, move: Move) -> None:
        """Signers are counted by a history that this site has checked, never by the statement's.

        Else the old host, which can seal any past, could name one with itself as the only member.
        """
        node, registry, statement = self._node, self._node.registry, move.statement
        if statement.ledger != self.ledgers.pledge.ledger:
            raise InvalidError("its statement is about another ledger")
        if is_enough(registry, statement.to_sign, move.signatures):
            node.pause(PAUSED)
            inherited = statement.inherits(self._own()) or await self._download(peer, statement)
            await self._catch_up(peer, move, inherited)
        # A site that is cut off from its ledger may not know who has come and gone since.
        if node.ledger.trouble or node.halted or self.ledgers.pledge.wish:
            own, later = self._own(), statement.inherits(await self._branch(peer)) or []
            goes_on = later and succession.shared(own, later) == len(own)
            if goes_on and is_enough(self._registry(later), statement.to_sign, move.signatures):
                await self._catch_up(peer, move, later)
        raise InvalidError("too few members have signed its move")

    async def _catch_up(self, peer: Caller, move: Move, inherited: Sequence[Entry]) -> NoReturn:
        """A successor that the members have left again need not be there any more."""
        is_last = len(self._heard.get(peer, Stance()).moves) <= len(self.ledgers.moves) + 1
        if is_last and move.statement != self.ledgers.pledge.signed:
            await self.ledgers.check(move.statement, inherited)
        await self._move(move, inherited)

    async def _download(self, peer: Caller, statement: Statement) -> list[Entry]:
        entries: list[Entry] = []
        size = 0
        while len(entries) < statement.entries and size <= 2 * statement.size:
            page = await self._ask(peer, GetEntries(len(entries)))
            if not (news := decode(list[Entry], page)):
                break
            entries, size = entries + news, size + len(page)
        if inherited := statement.inherits(entries):
            return inherited
        raise InvalidError("its history is not the one that the members signed")

    async def _move(self, move: Move, inherited: Sequence[Entry]) -> NoReturn:
        async with self._deciding:
            await self.ledgers.adopt(move, inherited)
            news = f"the federation has moved to {move.statement.leader}'s new ledger"
            self._node.diagnostics.log.info("%s", news)
            raise MovedError(news)

    # Making one.

    def _own(self) -> list[Entry]:
        return self._node.ledger.entries()

    def _registry(self, entries: Sequence[Entry]) -> Registry:
        return registry_of(self._node.registry.domain, entries)

    async def _branch(self, peer: Caller) -> list[Entry]:
        """Nothing for an external ledger, whose entries no peer can prove."""
        if not is_embedded(self.ledgers.pledge.ledger):
            return []
        last_entry = self._heard.get(peer, Stance()).last_entry
        if self._branches.get(peer, (None,))[0] != last_entry:
            self._branches[peer] = last_entry, await self.ledgers.branch(partial(self._ask, peer))
        return self._branches[peer][1]

    async def _decide(self) -> None:
        node = self._node
        while True:
            news = self._changed.next
            try:
                await self._step()
                node.diagnostics.troubles.pop(self, None)
            except MovedError:
                raise
            except (FedjuryError, OSError) as error:
                self._objection = "it has trouble of its own" * (not self._draft)
                if isinstance(error, _ObjectionError):
                    self._objection = str(error)
                node.diagnostics.trouble(self, f"cannot move: {explain(error)}")
                await node.clock.sleep(RETRY_SECONDS)
                continue
            await node.clock.wait(news, POLL_SECONDS if self.ledgers.pledge.wish else float("inf"))

    async def _step(self) -> None:
        pledge = self.ledgers.pledge
        if pledge.wish is None:
            return
        if pledge.signed:
            if not self._inherited:
                self._take(pledge.signed, await self._history(pledge.signed))
        elif standing := self._standing(pledge.wish):
            await self._review(pledge.wish, standing)
        elif pledge.wish.leader == self._node.name:
            await self._lead(pledge.wish)
        else:
            leader = self._stances().get(pledge.wish.leader, Stance())
            if leader.paused and pledge.wish.matches(leader.wish):
                await self._review(pledge.wish, leader.draft)
        if move := await self._vote():
            await self._move(move, self._inherited)

    def _standing(self, wish: Wish) -> Statement | None:
        """A draft that its leader has signed, and has perhaps since lost with its machine."""
        signed = self._signed().items()
        drafts = [s for s, names in signed if s.leader == wish.leader and s.leader in names]
        return self._draft if self._draft in drafts else next(iter(drafts), None)

    async def _lead(self, wish: Wish) -> None:
        node = self._node
        agreed = {name: s for name, s in self._stances().items() if wish.matches(s.wish)}
        others = needed(len(node.registry.accounts)) - 1
        if len(agreed) >= others and wish == self.ledgers.pledge.wish:
            node.pause(PAUSED)
        paused = {name: stance for name, stance in agreed.items() if stance.paused}
        if len(paused) < others or (self._draft and not any(s.objection for s in paused.values())):
            return
        entries = await self._best_history(paused, others, wish)
        if entries != self._inherited[:-1]:
            self._take(None, [])
            inherited = await self.ledgers.set_up(entries, wish.external)
            if wish == self.ledgers.pledge.wish:
                self._take(Statement.of(self.ledgers.pledge.ledger, inherited), inherited)

    async def _best_history(
        self, paused: dict[str, Stance], others: int, wish: Wish
    ) -> list[Entry]:
        best, own = self._own(), self._stance().last_entry
        if not is_embedded(self.ledgers.pledge.ledger):
            # Each can vouch only for what it has read, so this is the most that enough have.
            lengths = sorted((stance.entries for stance in paused.values()), reverse=True)
            best = best[: min([len(best), *lengths[:others]])]
            self._check_loss(best, wish)
            return best
        for peer in [p for p in self._heard if p.name in paused]:
            if paused[peer.name].last_entry != own:
                with suppress(FedjuryError):  # That member's loss; it will object.
                    branch = await self._branch(peer)
                    best = branch if self._is_better(branch, best) else best
        return best

    def _is_better(self, branch: list[Entry], best: list[Entry]) -> bool:
        if (common := succession.shared(branch, best)) in (len(branch), len(best)):
            return common < len(branch)
        one, other = self._registry(branch), self._registry(best)
        return not succession.loss(other, one) and bool(succession.loss(one, other))

    async def _review(self, wish: Wish, draft: Statement | None) -> None:
        self._node.pause(PAUSED)
        if draft is None or draft == self._draft:
            return
        self._take(None, [])
        expected = (self.ledgers.pledge.ledger, wish.leader, not wish.external)
        if (draft.ledger, draft.leader, is_embedded(draft.successor)) != expected:
            raise _ObjectionError("the draft is not for the move that was agreed")
        inherited = await self._history(draft)
        self._check_loss(inherited[:-1], wish)
        await self.ledgers.check(draft, inherited)
        if wish == self.ledgers.pledge.wish:
            self._take(draft, inherited)

    async def _history(self, draft: Statement) -> list[Entry]:
        """The one that a draft names, from this site's own copy or from signed blocks."""
        if inherited := draft.inherits(self._own()):
            return inherited
        for peer in sorted(self._heard, key=lambda peer: peer.name != draft.leader):
            with suppress(FedjuryError):
                if inherited := draft.inherits(await self._branch(peer)):
                    return inherited
        raise _ObjectionError("no member can prove the history that the draft names")

    def _check_loss(self, entries: Sequence[Entry], wish: Wish) -> None:
        own, other = self._own(), self._registry(entries)
        if other.ledger != self.ledgers.pledge.ledger:
            raise _ObjectionError("the draft's history ends before this ledger begins")
        lost = succession.shared(own, entries) < len(own) and not wish.abandon
        if lost and (what := succession.loss(self._registry(own), other)):
            raise _ObjectionError(f"the draft would drop history: {what}; `--abandon` accepts that")

    def _take(self, draft: Statement | None, inherited: list[Entry]) -> None:
        self._draft, self._inherited, self._objection = draft, inherited, ""
        self._agreements, self._signatures, self._electorates = {}, {}, []
        if draft:
            own = self._own()
            self._electorates = [self._registry(inherited)]
            if succession.shared(own, inherited) < len(own):
                self._electorates.append(self._registry(own))
        self._changed.notify()

    async def _vote(self) -> Move | None:
        async with self._deciding:
            draft, node, pledge = self._draft, self._node, self.ledgers.pledge
            if not (draft and self._electorates):
                return None
            before = len(self._agreements), len(self._signatures)
            sign, stances = node.keyring.identity.signer.sign, self._stances().values()
            self._agreements[node.name] = sign(draft.to_agree)
            saved = Stance(draft=pledge.signed, signatures=pledge.signatures)
            for stance in (stance for stance in (*stances, saved) if stance.draft == draft):
                for members in self._electorates:
                    self._agreements |= signers(members, draft.to_agree, stance.agreements)
                    self._signatures |= signers(members, draft.to_sign, stance.signatures)
            is_due = draft.leader == node.name or draft.leader in self._signatures
            if not pledge.signed and is_due and self._is_enough(draft.to_agree, self._agreements):
                await self._look_for_rivals(draft)
                pledge = replace(pledge, signed=draft, signatures=(*self._signatures.values(),))
                await node.clock.offload(self.ledgers.save, pledge)
            if self.ledgers.pledge.signed == draft:
                self._signatures[node.name] = sign(draft.to_sign)
            if before != (len(self._agreements), len(self._signatures)):
                self._changed.notify()
            complete = self._is_enough(draft.to_sign, self._signatures)
            return Move(draft, tuple(self._signatures.values())) if complete else None

    async def _look_for_rivals(self, draft: Statement) -> None:
        """Each shows what it is about to sign as it asks, so of two, one sees the other's."""

        async def compare(peer: Caller) -> None:
            with suppress(FedjuryError, TimeoutError):
                async with self._node.clock.timeout(LAST_LOOK_SECONDS):
                    self._hear(peer, decode(Stance, await self._ask(peer, self._stance())))

        await asyncio.gather(*(compare(p) for p in self._node.peers.links() if p.kind == "member"))
        if rival := rivalry(self._signed(), draft, self._node.name):
            raise _ObjectionError(rival)

    def _is_enough(self, signed: bytes, signatures: dict[str, bytes]) -> bool:
        return all(is_enough(members, signed, signatures.values()) for members in self._electorates)


class _ObjectionError(FedjuryError):
    """What is wrong with a draft. The other members are told."""
