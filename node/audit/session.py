"""All that an audit starts from: a checked ledger, a store to look in, and members to ask."""

import asyncio
import os
import tempfile
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from fedjury.contracts.blocks import is_embedded
from fedjury.contracts.mirror import mirrored_ledger
from fedjury.contracts.wire import Transport
from fedjury.node.admin.commands import GetStatus, Status
from fedjury.node.admin.control import NotRunningError, command
from fedjury.node.admin.job_selection import matching, short
from fedjury.node.audit.bundle import MANIFEST, Bundle, Manifest, is_bundle
from fedjury.node.audit.chain import Chain, check_ledger
from fedjury.node.audit.findings import Findings
from fedjury.node.audit.peer_client import PeerClient, open_links, through_daemon
from fedjury.node.audit.untrusted_store import UntrustedStore
from fedjury.node.config.home import Home, load
from fedjury.node.driver.departure import EVERY_JOB
from fedjury.node.runtime.text import listed
from fedjury.node.transport.ledger import open_external
from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.registry import JobEntry, Registry
from fedjury.protocol.succession import present_ledger
from fedjury.roles import plugins
from fedjury.roles.storage.models import ModelStore

BUNDLE = "the bundle"


@dataclass(frozen=True)
class Options:
    offline: bool = False
    """Ask no member for anything."""
    block: bytes | None = None
    """The hash of a block of the embedded chain, got from elsewhere."""
    ledger: str = ""
    """The URL of an external ledger."""
    rules: Sequence[str] = ()
    workloads: Mapping[str, str] = field(default_factory=dict)


@dataclass
class AuditSession:
    chain: Chain
    untrusted: UntrustedStore
    findings: Findings
    scratch: ModelStore
    """A scratch folder for the models in use, each checked against its hash."""
    jobs: list[JobEntry]
    workloads: Mapping[str, str] = field(default_factory=dict)
    member: str = ""
    """Whose home this is; empty for a bundle."""
    home: Home | None = None
    running: bool = False
    """Whether its daemon runs, and so may be a moment behind the ledger."""
    peer_client: PeerClient | None = None
    bundle: Bundle | None = None
    """Where to put all that proves true."""

    @property
    def registry(self) -> Registry:
        return self.chain.registry

    @property
    def holder(self) -> str:
        return self.member or BUNDLE

    def must_have(self, job: bytes, round: int, keepers: Sequence[str] | None = None) -> bool:
        """Whether this store must have something that `keepers`, or else all sites, must keep."""
        if not self.member:
            return self.bundle is None
        excused = self.running or self._has_withdrawn(job)
        behind = excused and round > self.untrusted.finished.get(job, -1)
        return not behind and (keepers is None or self.member in keepers)

    def _has_withdrawn(self, job: bytes) -> bool:
        noted = self.untrusted.database.rows("items", "job", item="withdrawn")
        departed = not self.registry.jobs[job].takes_part(self.member)
        return departed or any(row[0] in (job, EVERY_JOB) for row in noted)

    def choose(self, selector: str) -> list[JobEntry]:
        """The jobs with that name or start of an id; with none, all. Raises FedjuryError."""
        jobs = matching(self.jobs, self.untrusted.true_job, selector)
        if selector and not jobs:
            known = listed(short(job_entry.id) for job_entry in self.jobs) or "none"
            raise FedjuryError(f"no job {selector!r} has started here; give one of these: {known}")
        return jobs

    def latest(self, selector: str) -> JobEntry:
        """The newest job that the selector fits. Raises FedjuryError."""
        if not (jobs := self.choose(selector)):
            raise FedjuryError("no job has started here; `fedjury status` lists those proposed")
        return jobs[-1]


@asynccontextmanager
async def open_session(
    folder: Path, options: Options, into: Bundle | None = None
) -> AsyncIterator[AuditSession]:
    """Open a bundle, or a home whether or not its daemon runs. Raises FedjuryError.

    What proves true of a home is copied `into` a new bundle.
    """
    plugins.load_rules(options.rules)
    opened = (
        _open_bundle(folder, options) if is_bundle(folder) else _open_home(folder, options, into)
    )
    async with opened as session:
        _check_anchor(session, options.block)
        _check_length(session)
        yield session
        if (database := session.untrusted.database).damage:
            detail = f"the store's file is damaged ({database.damage})"
            session.findings.add("altered", "store", database.path.name, detail, [session.holder])


@asynccontextmanager
async def _open_bundle(folder: Path, options: Options) -> AsyncIterator[AuditSession]:
    manifest, findings = load(folder / MANIFEST, Manifest), Findings()
    if is_embedded(present_ledger(manifest.domain, manifest.moves)) and not (
        options.block or options.ledger
    ):
        raise FedjuryError(
            "anyone can make a bundle that agrees with itself; give --block with the hash "
            "that `fedjury block` prints at a member"
        )
    with closing(UntrustedStore(folder)) as untrusted, open_scratch(folder) as scratch:
        mirror = untrusted.files.mirror
        chain = await check_ledger(
            mirror, manifest.domain, BUNDLE, findings, options.ledger, manifest.moves
        )
        job_entry = chain.registry.jobs.get(manifest.job)
        if job_entry is None and not findings.exit_code:
            raise FedjuryError(f"the ledger has no job {short(manifest.job)}; collect it again")
        yield AuditSession(
            chain, untrusted, findings, scratch, [job_entry] if job_entry else [], options.workloads
        )


@asynccontextmanager
async def _open_home(
    folder: Path, options: Options, into: Bundle | None
) -> AsyncIterator[AuditSession]:
    home, findings = Home(folder), Findings()
    membership, config = home.membership(), home.config()
    name, domain = membership.name, membership.domain
    if membership.moves and mirrored_ledger(home.next.mirror) == membership.ledger:
        raise FedjuryError("this site is in the middle of a move; start its daemon, and try again")
    plugins.load_rules(map(home.locate_code, config.rules))
    async with AsyncExitStack() as stack:
        # The store before the ledger, so that a running daemon cannot put the store ahead.
        untrusted = stack.enter_context(closing(UntrustedStore(folder)))
        if into:
            await asyncio.to_thread(into.copy_ledgers, home, membership.moves)
        mirror = (into.files if into else home).mirror
        transport: Transport | str = options.ledger
        if not (transport or membership.host):
            transport = await stack.enter_async_context(open_external(home))
        chain = await check_ledger(mirror, domain, name, findings, transport, membership.moves)
        jobs = [job for job in chain.registry.jobs.values() if job.started_at and name in job.roles]
        workloads = {alias: home.locate_code(code) for alias, code in config.workloads.items()}
        scratch = stack.enter_context(open_scratch(folder))
        session = AuditSession(
            chain, untrusted, findings, scratch, jobs, {**workloads, **options.workloads}
        )
        session.member, session.home, session.bundle = name, home, into
        session.running = await _is_running(home)
        asks = not (options.offline or chain.registry.is_removed(name))
        if session.running and asks:
            session.peer_client = PeerClient(through_daemon(home), home.identity().exchange)
        elif asks:
            identity = home.identity()
            links = await stack.enter_async_context(open_links(identity, home.keys, config.proxy))
            links.profiles = chain.registry.profiles()
            session.peer_client = PeerClient(links.ask, identity.exchange)
        yield session


async def _is_running(home: Home) -> bool:
    try:
        await command(home, GetStatus(), Status)
    except NotRunningError:
        return False
    return True


@contextmanager
def open_scratch(beside: Path) -> Iterator[ModelStore]:
    """Beside the evidence if that can be written: links are free there, and as private."""
    place = beside if os.access(beside, os.W_OK) else None
    with tempfile.TemporaryDirectory(prefix="audit-", dir=place) as folder:
        yield ModelStore(Path(folder), durable=False)


def _check_anchor(session: AuditSession, anchor: bytes | None) -> None:
    chain = session.chain
    if anchor is None:
        return
    if not chain.hashes and chain.entries and not chain.damaged:
        raise FedjuryError("--block is for the embedded chain and --ledger for others; give one")
    number = next((number for number, found in chain.hashes.items() if found == anchor), None)
    if number is None and (chain.damaged or not chain.whole):
        session.findings.skip(None, None, f"whether the damaged ledger holds block {anchor.hex()}")
    elif number is None:
        detail = "no block has this hash: the copy ends before it, or is another history"
        session.findings.add("missing", "chain block", anchor.hex(), detail, [session.holder])
    elif late := [job for job in session.jobs if chain.last_block(job.id) > number]:
        # The host could have sealed a second history after the block, for this copy alone.
        session.findings.skip(
            late[0].id,
            None,
            f"whether the members have this history after block {number}; "
            f"have one run `fedjury block DIR {chain.last_block(late[0].id)}`",
        )


def _check_length(session: AuditSession) -> None:
    """A copy that was cut short is a valid chain, but the store remembers more."""
    for job, finished in session.untrusted.finished.items():
        job_entry = session.registry.jobs.get(job)
        committed = job_entry.committed_rounds if job_entry else 0
        if finished > committed and session.chain.whole:
            session.chain.whole = False
            block = str(session.chain.entries[-1].block + 1 if session.chain.entries else 1)
            detail = f"the ledger's copy ends here, but the store has round {finished}"
            session.findings.add(
                "missing", "chain block", block, detail, [session.holder], job, committed + 1
            )
