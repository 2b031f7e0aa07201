"""Answers peers' requests, and decides who may have what."""

import os
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from fedjury.contracts.wire import Transport
from fedjury.node.driver.job import JobDriver
from fedjury.node.runtime.clock import Clock
from fedjury.node.runtime.diagnostics import PeerError
from fedjury.node.store.database import ModelKind, Store
from fedjury.node.transport import wire
from fedjury.node.transport.peers import Caller
from fedjury.protocol.codec import encode
from fedjury.protocol.crypto.sealing import wrap
from fedjury.protocol.errors import InvalidError
from fedjury.protocol.ledger import Grant
from fedjury.protocol.messages import Envelope, read
from fedjury.protocol.registry import Registry
from fedjury.roles.storage.models import ModelStore


@dataclass
class RequestHandler:
    jobs: Mapping[bytes, JobDriver]
    registry: Registry
    store: Store
    models: ModelStore
    clock: Clock
    chain: Transport | None
    answer_move: Callable[[Caller, bytes], Awaitable[bytes]] | None = None

    async def answer(self, caller: Caller, request: wire.Request) -> bytes:
        """Raises PeerError or InvalidError, whose text goes to the caller."""
        match request:
            case wire.AskLedger(body):
                if self.chain is None:
                    raise PeerError("it does not host the ledger")
                return await self.chain(body)
            case wire.AskMove(body):
                if self.answer_move is None:
                    raise PeerError("it takes no part in moves")
                return await self.answer_move(caller, body)
            case wire.Deliver(envelope):
                if self._authorise(caller, envelope.job):
                    raise InvalidError("an auditor may only read")
                await self.jobs[envelope.job].deliver(
                    read(self.registry.domain, envelope), caller.name
                )
                return b""
            case wire.GetMessages(job, names):
                self._authorise(caller, job)
                return self._messages(job, names)
            case wire.GetOwnMessages(job, round):
                if job in self.jobs and (driver := self.jobs[job].round):
                    await driver.save()  # The link that brought one may have ended before that.
                return encode(self._own_messages(caller, job, round))
            case wire.GetKey(job, fingerprint):
                return self._key(caller, job, fingerprint)
            case wire.GetChunk():
                return await self._chunk(caller, request)
            case wire.Keep(job):
                if self._authorise(caller, job):
                    raise InvalidError("an auditor may only read")
                return encode(await self.jobs[job].keeper.inherit(request, caller.name))

    def _authorise(self, caller: Caller, job: bytes) -> Grant | None:
        """Let in the job's sites and its auditors. Return the grant if the caller is an auditor."""
        if job not in self.jobs:
            raise PeerError("it does not know that job")
        job_entry = self.jobs[job].job_entry
        if caller.kind == "member" and self.registry.is_member(caller.name):
            if caller.name in job_entry.roles:
                return None
        elif caller.kind == "auditor":
            for grant in job_entry.grants:
                if grant.certificate == caller.certificate:
                    return grant
        raise PeerError("only the job's sites and auditors may ask that")

    def _messages(self, job: bytes, names: tuple[bytes, ...]) -> bytes:
        found: list[Envelope] = []
        size = 0
        for name in names:
            if envelope := self.store.message(job, name):
                found.append(envelope)
                size += len(envelope.body) + 512
                if size > wire.CHUNK_BYTES:
                    break
        return encode(found)

    def _own_messages(self, caller: Caller, job: bytes, round: int) -> wire.OwnMessages:
        if job not in self.jobs:
            return wire.OwnMessages(0, ())
        if self._authorise(caller, job):
            raise InvalidError("an auditor has signed nothing")
        found: list[Envelope] = []
        size = 0
        for envelope in self.store.messages(job, round):
            if envelope.author == caller.name and size <= wire.CHUNK_BYTES:
                found.append(envelope)
                size += len(envelope.body) + 512
        return wire.OwnMessages(self.jobs[job].rounds_done + 1, tuple(found))

    def _key(self, caller: Caller, job: bytes, fingerprint: bytes) -> bytes:
        recipient = self._authorise(caller, job) or self.registry.members[caller.name].profile
        if key := self.jobs[job].fetcher.keys.get(fingerprint):
            return wrap(key, recipient.exchange, os.urandom(32))
        raise PeerError("it does not hold that key")

    async def _chunk(self, caller: Caller, request: wire.GetChunk) -> bytes:
        job, model = request.job, request.model
        audits = self._authorise(caller, job)
        roles = () if audits else self.jobs[job].job_entry.roles[caller.name]
        sees_updates = audits or "tester" in roles or "witness" in roles
        kinds: tuple[ModelKind, ...] = (
            ("global", "update", "slice") if sees_updates else ("global",)
        )
        allowed = any(self.store.holds(job, model, kind) for kind in kinds)
        if not (allowed and self.models.has(model)):
            raise PeerError("it holds no such model for this caller")
        fetcher = self.jobs[job].fetcher
        # An auditor is to see what is stored.
        if not audits and (model in fetcher.damaged or not await fetcher.is_sound(model)):
            raise PeerError("its copy is damaged")
        path = self.models.path(model)
        chunk = await self.clock.offload(_read, path, request.offset, request.length)
        if not audits and len(chunk) > 1:  # One byte only asks whether the model is here.
            fetcher.note_transfer(caller.name, len(chunk))
        return chunk


def _read(path: Path, offset: int, length: int) -> bytes:
    with path.open("rb", buffering=0) as file:
        file.seek(offset)
        return file.read(length)
