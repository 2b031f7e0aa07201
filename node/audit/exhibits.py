"""A job's keys, letters and models, each handed out only if it is what the ledger names.

Each is looked for in the store and then asked of the members. A damaged or lost copy is a finding
even when a true one turns up, but the audit can then go on.
"""

import asyncio
import errno
import os
import shutil
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from fedjury.node.audit.case import Case
from fedjury.node.audit.findings import Artifact, Finding, Kind
from fedjury.node.journal import PeerError
from fedjury.node.net.wire import CHUNK_BYTES, GetChunk, GetKey, GetLetters
from fedjury.node.text import listed
from fedjury.protocol.codec import decode
from fedjury.protocol.errors import InvalidError
from fedjury.protocol.messages import Envelope, Letter, Message, read
from fedjury.protocol.registry import Listing
from fedjury.protocol.sealing import fingerprint, key_needed, unwrap
from fedjury.roles.models import Hasher, hash_file

State = Literal["sound", "missing", "altered"]


@dataclass(frozen=True)
class Want:
    artifact: Artifact
    name: bytes
    round: int
    member: str
    """Who made it."""
    keepers: tuple[str, ...] | None = None
    """Who must keep it, if not every site of the job. Its maker must, too."""


class Exhibits:
    def __init__(self, case: Case, listing: Listing) -> None:
        self.sought: set[bytes] = set()
        """The models that have been looked for."""
        self._case = case
        self._listing = listing
        self._job = listing.id
        self._keys: dict[bytes, bytes | None] = {}
        settled = reversed(listing.settlements.values())
        uses = [(key_needed(x.settle.sealed), x.settle.round, x.entry.author) for x in settled]
        uses.append((key_needed(listing.submit.sealed), 0, listing.submitter))
        self._shared_keys = {use[0]: Want("key", *use) for use in uses}
        """Those that every site needs, each with its first use."""

    async def key(
        self, sealed: bytes, round: int, author: str, needed: bool = True
    ) -> bytes | None:
        """Without `needed`, one that this store never had to keep is not missed."""
        # Witnesses collect the other keys when they can, so only their makers have a duty.
        want = self._shared_keys.get(key_needed(sealed)) or Want(
            "key", key_needed(sealed), round, author, ()
        )
        if want.name not in self._keys:
            stored = self._case.archive.keys(self._job)
            key = next((k for k in stored.values() if fingerprint(k) == want.name), None)
            state: State = "sound" if key else "altered" if want.name in stored else "missing"
            reasons: dict[str, str] = {}
            if key is None and state == "missing" and not (needed or self._owed(want)):
                return None
            self._keys[want.name] = key = key or await self._fetch_key(want, reasons)
            self._conclude(want, state, key is not None, reasons)
            if key and self._case.bundle:
                self._case.bundle.store.save_key(self._job, key)
        return self._keys[want.name]

    async def _fetch_key(self, want: Want, reasons: dict[str, str]) -> bytes | None:
        for holder in self._holders(want):
            assert self._case.courier
            try:
                wrapped = await self._case.courier.ask(holder, GetKey(self._job, want.name))
                return unwrap(wrapped, self._case.courier.exchange, want.name)
            except (PeerError, InvalidError) as error:
                reasons[holder] = str(error)
        return None

    async def letters(
        self, round: int, wants: Mapping[bytes, Want]
    ) -> dict[bytes, Letter[Message]]:
        """Those of the wanted letters that can be had, and the round's others that are stored."""
        letters: dict[bytes, Letter[Message]] = {}
        altered = set()
        for name, stored in self._case.archive.letters(self._job, round).items():
            with suppress(InvalidError):
                letter = self.signed(decode(Envelope, stored))
                letters[letter.id] = letter
            if name not in letters:
                altered.add(name)
        reasons: dict[str, str] = {}
        lacking = {name: want for name, want in wants.items() if name not in letters}
        letters |= await self._fetch_letters(lacking, reasons)
        for name, want in lacking.items():
            state: State = "altered" if name in altered else "missing"
            self._conclude(want, state, name in letters, reasons)
        for name in altered - wants.keys():
            detail = "the stored copy is not what its author signed"
            self.find("altered", Want("letter", name, round, ""), (self._case.holder,), detail)
        if self._case.bundle:
            for name in wants.keys() & letters.keys():
                self._case.bundle.store.save_letter(letters[name])
        return letters

    def signed(self, envelope: Envelope) -> Letter[Message]:
        """Raises InvalidError.

        A letter's id leaves out its signature. So a copy that its author has signed again, with a
        key that was retired by then, is an altered copy and no fault of those who named it.
        """
        letter = read(self._case.registry.domain, envelope)
        author = self._case.registry.members.get(letter.author)
        begun = 0 < envelope.round <= self._listing.committed_rounds + 1
        since = self._listing.opened_at(envelope.round) if begun else 0
        if not (author and author.signs_with(letter.signer, since)):
            raise InvalidError("its author did not sign it")
        return letter

    async def _fetch_letters(
        self, wants: Mapping[bytes, Want], reasons: dict[str, str]
    ) -> dict[bytes, Letter[Message]]:
        found: dict[bytes, Letter[Message]] = {}
        for holder in self._holders(*wants.values()):
            assert self._case.courier
            while lacking := tuple(name for name in wants if name not in found):
                try:
                    reply = await self._case.courier.ask(holder, GetLetters(self._job, lacking))
                    envelopes = decode(list[Envelope], reply)[: len(lacking)]
                except (PeerError, InvalidError) as error:
                    reasons[holder] = str(error)
                    break
                for envelope in envelopes:
                    with suppress(InvalidError):
                        if (letter := self.signed(envelope)).id in wants:
                            found[letter.id] = letter
                if not found.keys() & set(lacking):
                    reasons[holder] = f"{holder} has no true copy"
                    break
        return found

    async def model(
        self,
        want: Want,
        size: int | None,
        rebuild: Callable[[], object] | None = None,
        needed: bool = True,
    ) -> bool:
        """Whether the model is now on the shelf. Without its size it is asked of nobody."""
        shelf = self._case.shelf
        self.sought.add(want.name)
        if shelf.has(want.name):
            return True
        state = await asyncio.to_thread(self._shelve, want.name)
        reasons: dict[str, str] = {}
        if state != "sound" and rebuild:
            await asyncio.to_thread(rebuild)
        elif state != "sound" and size is not None:
            await self._download(want, size, reasons)
        if needed or state == "altered" or self._owed(want):
            self._conclude(want, state, shelf.has(want.name), reasons)
        if shelf.has(want.name) and self._case.bundle:
            await asyncio.to_thread(self._case.bundle.keep_model, want.name, shelf.path(want.name))
        return shelf.has(want.name)

    def _shelve(self, model: bytes) -> State:
        """Hash the shelf's own link, so that a daemon that prunes cannot take the file away."""
        source, target = self._case.archive.model(model), self._case.shelf.path(model)
        try:
            if not source.is_file():
                return "missing"
            _link(source.resolve(), target)
            if hash_file(target).digest() == model:
                return "sound"
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise  # The shelf's trouble, not the file's.
            target.unlink(missing_ok=True)
            return "missing"
        target.unlink()
        return "altered"

    async def _download(self, want: Want, size: int, reasons: dict[str, str]) -> None:
        part = self._case.shelf.folder / "download"
        for holder in self._holders(want):
            try:
                if await self._pull(holder, want.name, size, part):
                    self._case.shelf.adopt(part, want.name)
                    return
                reasons[holder] = f"{holder} has an altered copy"
                self.find("altered", want, (holder,), f"what {holder} sent does not have its hash")
            except PeerError as error:
                reasons[holder] = str(error)

    async def _pull(self, holder: str, model: bytes, size: int, part: Path) -> bool:
        assert self._case.courier
        hasher = Hasher()
        with part.open("wb") as file:
            for offset in range(0, size, CHUNK_BYTES):
                errand = GetChunk(self._job, model, offset, min(CHUNK_BYTES, size - offset))
                chunk = await self._case.courier.ask(holder, errand)
                if len(chunk) != errand.length:
                    return False
                file.write(chunk)
                hasher.update(chunk)
        return hasher.digest() == model

    def clear_shelf(self, but: Iterable[bytes] = ()) -> None:
        shelf = self._case.shelf
        for path in set(shelf.folder.iterdir()) - set(map(shelf.path, but)):
            path.unlink()

    def _holders(self, *wants: Want) -> list[str]:
        case = self._case
        if not (case.courier and wants):
            return []
        likely = [name for want in wants for name in (*(want.keepers or ()), want.member)]
        names = dict.fromkeys((*likely, *self._listing.witnesses))
        return [name for name in names if name != case.member and name in self._listing.roles]

    def _owed(self, want: Want) -> bool:
        keepers = None if want.keepers is None else (*want.keepers, want.member)
        return self._case.owes(self._job, want.round, keepers)

    def _conclude(self, want: Want, state: State, found: bool, reasons: Mapping[str, str]) -> None:
        case, owed = self._case, self._owed(want)
        ending = "; the audit went on with a true copy" if found else ""
        if state == "altered":
            self.find(state, want, (case.holder,), f"the stored copy is not the true one{ending}")
        elif state == "missing" and owed and (found or not case.courier):
            self.find(state, want, (case.holder,), f"{case.holder} must have it{ending}")
        elif not found:
            keepers = want.keepers if want.keepers is not None else self._listing.witnesses
            duty = tuple(dict.fromkeys((*[case.holder] * owed, *keepers, want.member)))
            # This site's own store is not asked, and answers for nothing that it did not owe.
            duty = tuple(name for name in duty if name != case.member or owed)
            why = "; ".join([reasons[name] for name in duty if name in reasons][:4])
            detail = f"{listed(duty)} must keep it ({why or 'no member was asked'})"
            self.find("missing", want, duty, detail)

    def find(self, kind: Kind, want: Want, answerable: Iterable[str], detail: str) -> None:
        self._case.findings.add(
            Finding(
                kind=kind,
                artifact=want.artifact,
                name=want.name.hex(),
                job=self._job,
                round=want.round,
                member=want.member,
                answerable=tuple(dict.fromkeys(answerable)),
                detail=detail,
            )
        )


def _link(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:  # Another file system, or one without links.
        shutil.copyfile(source, target)
