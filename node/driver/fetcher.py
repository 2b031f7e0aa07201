"""Getting a job's keys, signed messages and models from the members that hold them."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass
from weakref import WeakValueDictionary

from fedjury.node.config.identity import Keyring
from fedjury.node.driver.download import Download
from fedjury.node.runtime.clock import Clock
from fedjury.node.runtime.diagnostics import Diagnostics, PeerError
from fedjury.node.store.database import ModelKind, Store
from fedjury.node.transport.peers import Peers
from fedjury.node.transport.wire import GetKey, GetMessages
from fedjury.protocol.codec import decode
from fedjury.protocol.crypto.sealing import fingerprint, job_key, unwrap
from fedjury.protocol.errors import InvalidError
from fedjury.protocol.messages import Envelope, Message, SignedMessage, read
from fedjury.protocol.registry import JobEntry, Registry
from fedjury.roles.storage.models import ModelStore

MAX_DOWNLOADS = 8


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
        return list(filter(self.peers.is_linked, holders))

    async def key(self, wanted: bytes, source: str) -> bytes:
        """Raises PeerError."""
        reason = f"neither {source} nor any witness is online"
        for holder in self._holders(source):
            if wanted in self.keys:
                break
            try:
                wrapped = await self.peers.ask(holder, GetKey(self.job_entry.id, wanted))
                await self._keep(unwrap(wrapped, self.keyring.identity.exchange, wanted))
            except (PeerError, InvalidError) as error:
                reason = str(error)
        if wanted not in self.keys:
            raise PeerError(reason)
        return self.keys[wanted]

    async def messages(
        self, ids: Sequence[bytes], source: str, check: Callable[[SignedMessage[Message]], None]
    ) -> AsyncIterator[SignedMessage[Message]]:
        """Yield what can be had of these.

        A message's id leaves out its signature, so a copy that fails `check` is passed over.
        """
        missing = dict.fromkeys(ids)
        for holder in self._holders(source):
            while missing:
                try:
                    request = GetMessages(self.job_entry.id, tuple(missing))
                    envelopes = decode(list[Envelope], await self.peers.ask(holder, request, 30))
                    messages = [read(self.registry.domain, e) for e in envelopes[: len(missing)]]
                    for signed in messages:
                        check(signed)
                except (PeerError, InvalidError) as error:
                    self.diagnostics.log.debug("no messages from %s: %s", holder, error)
                    break
                found = {signed.id: signed for signed in messages if signed.id in missing}
                for signed in found.values():
                    del missing[signed.id]
                    yield signed
                if not found:
                    break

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
        download = Download(job, model, size, self.models, self.peers, self.clock)

        async def attempt() -> bool:
            here = self.store.knows(job, model) and self.models.has(model)
            while not here:
                async with self._downloading:
                    holders = self._holders(source)
                    try:
                        here = await download.pull(holders)
                    except PeerError:
                        asked = {self.keyring.name, *filter(self.peers.is_linked, holders)}
                        asked &= set(self.job_entry.witnesses)
                        if may_be_gone() and len(asked) >= self.registry.quorum(self.job_entry):
                            return False
                        raise
            await self.clock.offload(self.store.hold, job, model, kind, round)
            if not self.models.has(model):
                raise PeerError("another job pruned the file just as it arrived")
            return True

        async with self._locks.setdefault((model, size), asyncio.Lock()):
            what = "the global model" if kind == "global" else f"{source}'s update"
            return await self.diagnostics.retry(f"fetch {what} of round {round}", attempt)
