"""Getting a job's keys, messages and models from the members that hold them."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from weakref import WeakValueDictionary

from fedjury.node.driver.context import Context
from fedjury.node.driver.download import Download
from fedjury.node.runtime.diagnostics import PeerError
from fedjury.node.store.database import ModelKind
from fedjury.node.transport.wire import GetKey, GetMessages
from fedjury.protocol.codec import decode
from fedjury.protocol.crypto.sealing import fingerprint, job_key, unwrap
from fedjury.protocol.errors import InvalidError
from fedjury.protocol.messages import Envelope, Message, SignedMessage, read
from fedjury.protocol.registry import JobEntry

MAX_DOWNLOADS = 8


class Fetcher:
    def __init__(self, context: Context, job_entry: JobEntry) -> None:
        self.keys = context.store.keys(job_entry.id)
        self._context = context
        self._job_entry = job_entry
        self._downloading = asyncio.Semaphore(MAX_DOWNLOADS)
        self._locks: WeakValueDictionary[tuple[bytes, int], asyncio.Lock] = WeakValueDictionary()

    def own_key(self) -> bytes:
        context = self._context
        registry = context.registry
        key = job_key(
            context.identity.sealing, registry.domain, self._job_entry.id, registry.removals
        )
        self._keep(key)
        return key

    def _keep(self, key: bytes) -> None:
        if fingerprint(key) not in self.keys:
            self._context.store.save_key(self._job_entry.id, key)
            self.keys[fingerprint(key)] = key

    def _holders(self, source: str) -> list[str]:
        likely = dict.fromkeys((source, *self._job_entry.witnesses))
        return [name for name in likely if self._context.peers.is_linked(name)]

    async def key(self, wanted: bytes, source: str) -> bytes:
        """Raises PeerError."""
        reason = f"neither {source} nor any witness is online"
        for holder in self._holders(source):
            if wanted in self.keys:
                break
            try:
                wrapped = await self._context.peers.ask(holder, GetKey(self._job_entry.id, wanted))
                self._keep(unwrap(wrapped, self._context.identity.exchange, wanted))
            except (PeerError, InvalidError) as error:
                reason = str(error)
        if wanted not in self.keys:
            raise PeerError(reason)
        return self.keys[wanted]

    async def messages(
        self, names: Sequence[bytes], source: str, check: Callable[[SignedMessage[Message]], None]
    ) -> AsyncIterator[SignedMessage[Message]]:
        """Yield what can be had of these.

        A message's id leaves out its signature, so a copy that fails `check` is passed over.
        """
        context, missing = self._context, dict.fromkeys(names)
        for holder in self._holders(source):
            while missing:
                try:
                    reply = await context.peers.ask(
                        holder, GetMessages(self._job_entry.id, tuple(missing)), 30
                    )
                    envelopes = decode(list[Envelope], reply)[: len(missing)]
                    messages = [read(context.registry.domain, e) for e in envelopes]
                    for signed in messages:
                        check(signed)
                except (PeerError, InvalidError) as error:
                    context.diagnostics.log.debug("no letters from %s: %s", holder, error)
                    break
                found = {x.id: x for x in messages if x.id in missing}
                for name, signed in found.items():
                    del missing[name]
                    yield signed
                if not found:
                    break

    async def model(
        self, model: bytes, size: int, kind: ModelKind, round: int, source: str
    ) -> None:
        """Return once the model is here, however long that takes.

        A file that another job brought is fetched again. Else a member could name a hash that it
        had seen there, and have the file handed to it here.
        """
        context, job = self._context, self._job_entry.id
        download = Download(context, job, model, size)

        async def attempt() -> None:
            compute = context.compute
            known = compute.shares_models or context.store.knows(job, model)
            here = known and compute.models.has(model)
            while not here:
                async with self._downloading:
                    here = await download.pull(self._holders(source))
            if not compute.models.has(model):
                raise PeerError("another job pruned the file just as it arrived")
            context.store.hold(job, model, kind, round)

        async with self._locks.setdefault((model, size), asyncio.Lock()):
            what = "the global model" if kind == "global" else f"{source}'s update"
            await context.diagnostics.retry(f"fetch {what} of round {round}", attempt)
