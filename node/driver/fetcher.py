"""Getting a job's keys, signed messages and models from the members that hold them."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import TypeVar
from weakref import WeakValueDictionary

from fedjury.node.config.identity import Keyring
from fedjury.node.driver.download import Download, Pace
from fedjury.node.runtime.clock import Clock
from fedjury.node.runtime.diagnostics import Diagnostics, PeerError
from fedjury.node.store.database import ModelKind, Store
from fedjury.node.transport.hedging import first_answer
from fedjury.node.transport.peers import Peers
from fedjury.node.transport.wire import GetKey, GetMessages
from fedjury.protocol.codec import decode
from fedjury.protocol.crypto.sealing import fingerprint, job_key, unwrap
from fedjury.protocol.errors import InvalidError
from fedjury.protocol.messages import Envelope, Message, SignedMessage, read
from fedjury.protocol.registry import JobEntry, Registry
from fedjury.protocol.round.timeouts import Transfer
from fedjury.roles.storage.models import ModelStore

K = TypeVar("K")

MAX_DOWNLOADS = 8
PLACE_SECONDS = 1.0
"""So many start at a time. One that takes longer gives up its place, and goes on.

Every site would keep the same update waiting, and then all would share its author's one line.
"""
HEDGE_SECONDS = 3.0
"""How long one holder has for a key or messages before the next is asked too."""
_FETCHING: dict[ModelKind, str] = {"global": "the global model", "slice": "a slice of the average"}


@dataclass(eq=False)
class Fetcher:
    job_entry: JobEntry
    registry: Registry
    keyring: Keyring
    store: Store
    models: ModelStore
    peers: Peers
    clock: Clock
    diagnostics: Diagnostics

    def __post_init__(self) -> None:
        self.keys = self.store.keys(self.job_entry.id)
        """The job's keys that this node holds, by fingerprint."""
        self.transfers: dict[str, Transfer] = {}
        self.downloads: dict[bytes, Transfer] = {}
        """As a `Tick` has them."""
        self.damaged: set[bytes] = set()
        """Files that were found to be, and have not been replaced."""
        self.found_damage = asyncio.Event()
        self._paces: defaultdict[str, Pace] = defaultdict(Pace)
        self._pulling: set[Download] = set()
        self._downloading = asyncio.Semaphore(MAX_DOWNLOADS)
        self._locks: WeakValueDictionary[tuple[bytes, int], asyncio.Lock] = WeakValueDictionary()

    async def own_key(self) -> bytes:
        """What this site seals with. Each removal of a member brings a new one."""
        secret, registry = self.keyring.identity.sealing, self.registry
        key = job_key(secret, registry.domain, self.job_entry.id, registry.removals)
        await self._keep(key)
        return key

    async def _keep(self, key: bytes) -> None:
        if fingerprint(key) not in self.keys:
            await self.clock.offload(self.store.save_key, self.job_entry.id, key)
            self.keys[fingerprint(key)] = key

    def _holders(self, source: str) -> list[str]:
        holders = dict.fromkeys((source, *self.job_entry.witnesses))
        return [holder for holder in holders if holder != self.keyring.name]

    def note_transfer(self, member: str, size: int) -> None:
        self._note(self.transfers, member, size)

    def _note(self, transfers: dict[K, Transfer], key: K, size: int) -> None:
        earlier = transfers[key].size if key in transfers else 0
        transfers[key] = Transfer(earlier + size, self.clock.now())

    async def key(self, wanted: bytes, source: str) -> bytes:
        """Raises PeerError."""

        async def ask(holder: str) -> bytes:
            wrapped = await self.peers.ask(holder, GetKey(self.job_entry.id, wanted))
            try:
                return unwrap(wrapped, self.keyring.identity.exchange, wanted)
            except InvalidError as error:
                raise PeerError(f"{holder}: {error}") from None

        if wanted not in self.keys:
            asks = [partial(ask, holder) for holder in self._holders(source)]
            await self._keep(await first_answer(self.clock, asks, HEDGE_SECONDS))
        return self.keys[wanted]

    async def messages(
        self, ids: Sequence[bytes], source: str, check: Callable[[SignedMessage[Message]], None]
    ) -> AsyncIterator[SignedMessage[Message]]:
        """Yield what can be had of these.

        A message's id leaves out its signature, so a copy that fails `check` is passed over.
        """
        missing, holders = dict.fromkeys(ids), self._holders(source)

        async def ask(holder: str) -> dict[bytes, SignedMessage[Message]]:
            answer = await self.peers.ask(
                holder, GetMessages(self.job_entry.id, tuple(missing)), 30
            )
            try:
                envelopes = decode(list[Envelope], answer)[: len(missing)]
                messages = [read(self.registry.domain, envelope) for envelope in envelopes]
                for signed in messages:
                    check(signed)
            except InvalidError as error:
                raise PeerError(f"{holder}: {error}") from None
            if found := {signed.id: signed for signed in messages if signed.id in missing}:
                return found
            raise PeerError(f"{holder} has none of them")

        while missing:
            try:
                asks = [partial(ask, holder) for holder in holders]
                found = await first_answer(self.clock, asks, HEDGE_SECONDS)
            except PeerError as error:
                self.diagnostics.log.debug("no messages: %s", error)
                return
            for signed in found.values():
                del missing[signed.id]
                yield signed
            holders = holders[1:] + holders[:1]  # Or one could hand them out one by one.

    async def hold(self, model: bytes, kind: ModelKind, round: int) -> None:
        if (self.job_entry.id, kind, round) not in self.store.uses(model):
            await self.clock.offload(self.store.hold, self.job_entry.id, model, kind, round)

    async def is_sound(self, model: bytes) -> bool:
        models = self.models
        if is_trusted := models.is_trusted(model):
            await asyncio.sleep(0)  # As the virtual clock's offload does, so that runs repeat.
        if is_trusted or await self.clock.offload(models.is_sound, model):
            self.damaged.discard(model)
            return True
        if models.has(model) and model not in self.damaged:
            hint = "%s is damaged, and will be fetched again; check the disk"
            self.diagnostics.log.warning(hint, models.path(model))
            self.damaged.add(model)
            self.found_damage.set()
        return False

    async def model(
        self,
        model: bytes,
        size: int,
        kind: ModelKind,
        round: int,
        source: str,
        may_be_gone: Callable[[], bool] = bool,
    ) -> bool:
        """Return True once the model is here, however long that takes.

        If it `may_be_gone`, return False once a quorum of the witnesses has been asked in vain.

        A file that another job brought is fetched again. Else a member could name a hash that it
        had seen there, and have the file handed to it here.
        """
        job = self.job_entry.id

        def advanced(count: int) -> None:
            self.note_transfer(source, count)
            self._note(self.downloads, model, count)

        parts = self.models, self.peers, self.clock, self._paces
        download = Download(job, model, size, *parts, advanced, self._pulling.__len__)

        async def attempt() -> bool:
            if not (self.store.knows(job, model) and await self.is_sound(model)):
                linked = list(filter(self.peers.is_linked, self._holders(source)))
                try:
                    await self._pull(download, source)
                except PeerError:
                    asked = {self.keyring.name, *filter(self.peers.is_linked, linked)}
                    asked &= set(self.job_entry.witnesses)
                    if may_be_gone() and len(asked) >= self.registry.quorum(self.job_entry):
                        return False
                    raise
            await self.hold(model, kind, round)
            if not self.models.has(model):
                raise PeerError("another job pruned the file just as it arrived")
            return True

        async with self._locks.setdefault((model, size), asyncio.Lock()):
            what = _FETCHING.get(kind, f"{source}'s update")
            return await self.diagnostics.retry(f"fetch {what} of round {round}", attempt)

    async def _pull(self, download: Download, source: str) -> None:
        await self._downloading.acquire()
        with ExitStack() as stack:
            self._pulling.add(download)
            stack.callback(self._pulling.remove, download)
            place = stack.enter_context(ExitStack())
            place.callback(self._downloading.release)
            place.callback(self.clock.call_later(PLACE_SECONDS, place.close).cancel)
            await download.pull(self._holders(source))
        self.damaged.discard(download.model)
