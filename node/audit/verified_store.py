"""A job's keys, messages and models, each handed out only if it is what the ledger names.

Each is looked for in the store and then asked of the members. A damaged or lost copy is a finding
even when a true one turns up, but the audit can then go on.
"""

import asyncio
import errno
import os
import shutil
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple, TypeVar

from fedjury.node.audit.findings import Artifact, Kind
from fedjury.node.audit.peer_client import PeerClient
from fedjury.node.audit.session import AuditSession
from fedjury.node.runtime.diagnostics import PeerError
from fedjury.node.runtime.text import listed
from fedjury.node.transport.wire import CHUNK_BYTES, GetChunk, GetKey, GetMessages
from fedjury.protocol.codec import decode
from fedjury.protocol.crypto import sealing
from fedjury.protocol.crypto.sealing import fingerprint, key_needed, unwrap
from fedjury.protocol.errors import InvalidError
from fedjury.protocol.messages import Envelope, Message, SignedMessage, read
from fedjury.protocol.registry import JobEntry
from fedjury.roles.storage.models import Hasher

T = TypeVar("T")
State = Literal["sound", "missing", "altered"]


class Reference(NamedTuple):
    artifact: Artifact
    name: bytes
    round: int
    member: str
    """Who made it."""
    keepers: tuple[str, ...] | None = None
    """Who must keep it, if not every site of the job. Its maker must, too."""


class VerifiedStore:
    def __init__(self, session: AuditSession, job_entry: JobEntry) -> None:
        self.requested: set[bytes] = set()
        """The models that have been looked for."""
        self.session = session
        self.job_entry = job_entry
        self._job = job_entry.id
        self._keys: dict[bytes, bytes | None] = {}
        certificates = reversed([*job_entry.quorum_certificates.values()])
        uses = [(key_needed(x.settle.sealed), x.settle.round, x.entry.author) for x in certificates]
        uses.append((key_needed(job_entry.submit.sealed), 0, job_entry.submitter))
        self._shared_keys = {use[0]: Reference("key", *use) for use in uses}
        """Those that every site needs, each with its first use."""

    async def key(
        self, sealed: bytes, round: int, author: str, needed: bool = True
    ) -> bytes | None:
        """Without `needed`, one that this store never had to keep is not missed."""
        # Witnesses collect the other keys when they can, so only their makers must keep them.
        reference = self._shared_keys.get(key_needed(sealed)) or Reference(
            "key", key_needed(sealed), round, author, ()
        )
        if reference.name not in self._keys:
            stored = self.session.untrusted.keys(self._job)
            key = next((k for k in stored.values() if fingerprint(k) == reference.name), None)
            state: State = "sound" if key else "altered" if reference.name in stored else "missing"
            reasons: dict[str, str] = {}
            if key is None and state == "missing" and not (needed or self._must_have(reference)):
                return None
            self._keys[reference.name] = key = key or await self._fetch_key(reference, reasons)
            self._report_copy(reference, state, key is not None, reasons)
            if key and self.session.bundle:
                self.session.bundle.store.save_key(self._job, key)
        return self._keys[reference.name]

    async def unseal(
        self,
        kind: type[T],
        sealed: bytes,
        round: int,
        author: str,
        field: sealing.Field,
        needed: bool = True,
    ) -> T | None:
        """None if its key cannot be had. Raises InvalidError."""
        key = await self.key(sealed, round, author, needed)
        place = sealing.AssociatedData(
            self.session.registry.domain, self._job, round, author, field
        )
        return sealing.unseal(key, place, kind, sealed) if key else None

    async def _fetch_key(self, reference: Reference, reasons: dict[str, str]) -> bytes | None:
        for holder in self._holders(reference):
            try:
                wrapped = await self._peers.ask(holder, GetKey(self._job, reference.name))
                return unwrap(wrapped, self._peers.exchange, reference.name)
            except (PeerError, InvalidError) as error:
                reasons[holder] = str(error)
        return None

    async def messages(
        self, round: int, references: Mapping[bytes, Reference]
    ) -> dict[bytes, SignedMessage[Message]]:
        """Those of the wanted messages that can be had, and the round's others that are stored."""
        messages: dict[bytes, SignedMessage[Message]] = {}
        altered = set()
        for name, stored in self.session.untrusted.messages(self._job, round).items():
            with suppress(InvalidError):
                signed = self.signed(decode(Envelope, stored))
                messages[signed.id] = signed
            if name not in messages:
                altered.add(name)
        reasons: dict[str, str] = {}
        lacking = {name: references[name] for name in references if name not in messages}
        messages |= await self._fetch_messages(lacking, reasons)
        for name, reference in lacking.items():
            state: State = "altered" if name in altered else "missing"
            self._report_copy(reference, state, name in messages, reasons)
        for name in altered - references.keys():
            detail = "the stored copy is not what its author signed"
            self.flag("altered", Reference("letter", name, round, ""), detail)
        if self.session.bundle:
            for name in references.keys() & messages.keys():
                self.session.bundle.store.save_messages([messages[name]])
        return messages

    def signed(self, envelope: Envelope) -> SignedMessage[Message]:
        """Raises InvalidError.

        A message's id leaves out its signature. So a copy that its author has signed again, with a
        key that was retired by then, is an altered copy and no fault of those who named it.
        """
        signed = read(self.session.registry.domain, envelope)
        author = self.session.registry.members.get(signed.author)
        begun = 0 < envelope.round <= self.job_entry.committed_rounds + 1
        since = self.job_entry.opened_at(envelope.round) if begun else 0
        if not (author and author.signs_with(signed.signer, since)):
            raise InvalidError("its author did not sign it")
        return signed

    async def _fetch_messages(
        self, references: Mapping[bytes, Reference], reasons: dict[str, str]
    ) -> dict[bytes, SignedMessage[Message]]:
        found: dict[bytes, SignedMessage[Message]] = {}
        for holder in self._holders(*references.values()):
            while lacking := tuple(name for name in references if name not in found):
                try:
                    reply = await self._peers.ask(holder, GetMessages(self._job, lacking))
                    envelopes = decode(list[Envelope], reply)[: len(lacking)]
                except (PeerError, InvalidError) as error:
                    reasons[holder] = str(error)
                    break
                for envelope in envelopes:
                    with suppress(InvalidError):
                        if (signed := self.signed(envelope)).id in references:
                            found[signed.id] = signed
                if not found.keys() & set(lacking):
                    reasons[holder] = f"{holder} has no true copy"
                    break
        return found

    async def model(
        self,
        reference: Reference,
        size: int | None,
        rebuild: Callable[[], object] | None = None,
        needed: bool = True,
    ) -> bool:
        """Whether the model is now in the scratch folder. With no size, no peer is asked for it."""
        scratch = self.session.scratch
        self.requested.add(reference.name)
        if scratch.has(reference.name):
            return True
        state = await asyncio.to_thread(self._link_and_hash, reference.name)
        reasons: dict[str, str] = {}
        if state != "sound" and rebuild:
            await asyncio.to_thread(rebuild)
        elif state != "sound" and size is not None:
            await self._download(reference, size, reasons)
        if state == "missing" and self.session.untrusted.removed(self._job).covers(reference.round):
            if needed and not scratch.has(reference.name):
                self._skip_removed(reference)
        elif needed or state == "altered" or self._must_have(reference):
            self._report_copy(reference, state, scratch.has(reference.name), reasons)
        if scratch.has(reference.name) and self.session.bundle:
            await asyncio.to_thread(
                self.session.bundle.keep_model, reference.name, scratch.path(reference.name)
            )
        return scratch.has(reference.name)

    def _skip_removed(self, reference: Reference) -> None:
        what = (
            f"{reference.member}'s update" if reference.artifact == "update" else "the global model"
        )
        asked = "gave it" if self.session.peer_client else "was asked"
        holder = self.session.holder
        self.skip(reference.round, f"{what}: {holder} no longer keeps it, and no member {asked}")

    def _link_and_hash(self, model: bytes) -> State:
        """Hash a link in the scratch folder, which a daemon that prunes cannot take away."""
        source, target = self.session.untrusted.model(model), self.session.scratch.path(model)
        try:
            if not source.is_file():
                return "missing"
            _link(source.resolve(), target)
            if self.session.scratch.is_sound(model):
                return "sound"
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise  # The scratch folder's trouble, not the file's.
            target.unlink(missing_ok=True)
            return "missing"
        target.unlink()
        return "altered"

    async def _download(self, reference: Reference, size: int, reasons: dict[str, str]) -> None:
        part = self.session.scratch.folder / "download"
        for holder in self._holders(reference):
            try:
                if await self._pull(holder, reference.name, size, part):
                    self.session.scratch.adopt(part, reference.name)
                    return
                reasons[holder] = f"{holder} has an altered copy"
                self.flag(
                    "altered", reference, f"what {holder} sent does not have its hash", [holder]
                )
            except PeerError as error:
                reasons[holder] = str(error)

    async def _pull(self, holder: str, model: bytes, size: int, part: Path) -> bool:
        hasher = Hasher()
        with part.open("wb") as file:
            for offset in range(0, size, CHUNK_BYTES):
                request = GetChunk(self._job, model, offset, min(CHUNK_BYTES, size - offset))
                chunk = await self._peers.ask(holder, request)
                if len(chunk) != request.length:
                    return False
                file.write(chunk)
                hasher.update(chunk)
        return hasher.digest() == model

    def clear_scratch(self, but: Iterable[bytes] = ()) -> None:
        scratch = self.session.scratch
        for path in set(scratch.folder.iterdir()) - set(map(scratch.path, but)):
            path.unlink()

    @property
    def _peers(self) -> PeerClient:
        assert self.session.peer_client, "without it there are no holders to ask"
        return self.session.peer_client

    def _holders(self, *references: Reference) -> list[str]:
        session = self.session
        if not (session.peer_client and references):
            return []
        likely = [name for ref in references for name in (*(ref.keepers or ()), ref.member)]
        names = dict.fromkeys((*likely, *self.job_entry.witnesses))
        return [name for name in names if name != session.member and name in self.job_entry.roles]

    def _must_have(self, reference: Reference) -> bool:
        keepers = None if reference.keepers is None else (*reference.keepers, reference.member)
        return self.session.must_have(self._job, reference.round, keepers)

    def _report_copy(
        self, reference: Reference, state: State, found: bool, reasons: Mapping[str, str]
    ) -> None:
        session, required = self.session, self._must_have(reference)
        ending = "; the audit went on with a true copy" if found else ""
        if state == "altered":
            self.flag(state, reference, f"the stored copy is not the true one{ending}")
        elif state == "missing" and required and (found or not session.peer_client):
            self.flag(state, reference, f"{session.holder} must have it{ending}")
        elif not found and not required and session.registry.is_removed(session.member):
            self.skip(
                reference.round, f"what {session.member} never had, and can no longer ask for"
            )
        elif not found:
            keepers = self.job_entry.witnesses if reference.keepers is None else reference.keepers
            names = dict.fromkeys((*[session.holder] * required, *keepers, reference.member))
            # This site's own store is not asked, and answers only for what it had to keep.
            answerable = [name for name in names if name != session.member or required]
            why = "; ".join([reasons[name] for name in answerable if name in reasons][:4])
            detail = f"{listed(answerable)} must keep it ({why or 'no member was asked'})"
            self.flag("missing", reference, detail, answerable)

    def flag(
        self, kind: Kind, reference: Reference, detail: str, answerable: Iterable[str] | None = None
    ) -> None:
        """By default, the holder of this store answers for it."""
        artifact, name, round, member, _ = reference
        answerable = [self.session.holder] if answerable is None else answerable
        self.session.findings.add(
            kind, artifact, name.hex(), detail, answerable, self._job, round, member
        )

    def skip(self, round: int | None, what: str) -> None:
        self.session.findings.skip(self._job, round, what)


def _link(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:  # Another file system, or one without links.
        shutil.copyfile(source, target)
