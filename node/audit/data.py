"""Data versions: holding a site's data to them, and proving that an example was in one."""

import asyncio
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta

from fedjury.node.audit.findings import Artifact, Kind
from fedjury.node.audit.rounds import read_job, read_records
from fedjury.node.audit.session import AuditSession, Options, open_session
from fedjury.node.audit.verified_store import VerifiedStore
from fedjury.node.runtime.text import listed
from fedjury.protocol.codec import Count, Digest, Name, Value
from fedjury.protocol.crypto import merkle
from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.job import Job
from fedjury.protocol.messages import Record
from fedjury.protocol.privacy.accounting import rough
from fedjury.protocol.work import DataVersion
from fedjury.roles.data.versions import Versions
from fedjury.roles.runtime.config import WorkerConfig

MAX_PROVED = 100


@dataclass(frozen=True)
class OwnVersion:
    job: Job
    round: int
    position: int
    version: DataVersion


class Inclusion(Value, frozen=True):
    content: Digest
    proof: merkle.Proof


class ExampleProof(Value, frozen=True):
    """It names no root: the verifier takes that from the round's record on the ledger."""

    format: Literal[1]
    job: Digest
    member: Name
    round: Count
    examples: Annotated[tuple[Inclusion, ...], Meta(max_length=MAX_PROVED)]


class Verification(Value, frozen=True, omit_defaults=False):
    job: bytes
    member: str
    round: int
    version: DataVersion
    weight: int
    """Of the member's update in that round's model."""
    proved: tuple[str, ...]
    unproved: tuple[str, ...]


class Comparison(Value, frozen=True, omit_defaults=False):
    version: DataVersion
    rounds: tuple[int, ...]
    changed: bool
    new: int
    gone: int


def _read(job: Job, workloads: Mapping[str, str], *paths: Path) -> Iterator[tuple[bytes, str]]:
    """Each example's content and place, as the job's workload reads them. Raises FedjuryError."""
    # These import torch, which an audit of a bundle never needs.
    from fedjury.roles.data.additions import merged
    from fedjury.roles.data.examples import Example, content_of
    from fedjury.roles.data.problems import DataError
    from fedjury.roles.runtime.workspace import existing
    from fedjury.roles.workloads import catalogue

    examples = merged(catalogue.for_job(workloads, job.workload).read, [*map(existing, paths)])
    for number, example in enumerate(examples, 1):
        if not isinstance(example, Example):
            raise DataError(example)
        yield content_of(example), example.where or f"{paths[0]}, example {number}"


def _read_few(job: Job, workloads: Mapping[str, str], path: Path) -> list[tuple[bytes, str]]:
    examples = list(islice(_read(job, workloads, path), MAX_PROVED + 1))
    if not 0 < len(examples) <= MAX_PROVED:
        raise FedjuryError(
            f"{path} must hold 1 to {MAX_PROVED} examples; put only those in question in it"
        )
    return examples


def _own_paths(setup: WorkerConfig, job: Job) -> list[Path]:
    """The alias's, and what the monitor has added to it for this job."""
    from fedjury.roles.data.additions import all_paths

    alias = job.workload.data
    if alias not in setup.data:
        raise FedjuryError(f"this site has no data named {alias!r}; give its path in node.toml")
    return all_paths(Path(setup.state), job.workload, job.id, Path(setup.data[alias]))


def _setup(session: AuditSession) -> WorkerConfig:
    if session.home is None:
        raise FedjuryError("a bundle holds no site's data; give that site's home")
    return session.home.worker_setup()


def _contents(setup: WorkerConfig, version: DataVersion) -> list[bytes]:
    """The site's list of a version's examples, if it gives the root. Raises FedjuryError."""
    versions = Versions(Path(setup.state), setup.salt)
    versions.prove(version.root, b"")
    return versions.stored(version.root).hashes()


async def check_own_data(session: AuditSession, own: list[OwnVersion], examples: bool) -> None:
    """Data may change between rounds, and the ledger then shows it. So the examples at hand are
    held only to the newest version of each alias; the others need only stay provable.
    """
    setup, ordered = _setup(session), sorted(own, key=lambda used: used.position)
    lists: dict[bytes, list[bytes] | None] = {}
    for used in ordered:
        if used.version.root not in lists:
            lists[used.version.root] = await asyncio.to_thread(_check_list, session, setup, used)
    for used in {used.job.workload.data: used for used in ordered}.values() if examples else ():
        await asyncio.to_thread(_check_examples, session, setup, used, lists[used.version.root])


def _check_list(session: AuditSession, setup: WorkerConfig, used: OwnVersion) -> list[bytes] | None:
    root = used.version.root.hex()
    try:
        contents = _contents(setup, used.version)
    except FedjuryError as error:
        if Path(setup.state, "versions", root).exists():
            _flag(session, used, "altered", "data version", root, str(error))
        else:
            _flag(session, used, "missing", "data version", root, "its list of examples is gone")
        return None
    size = rough(len(contents)) if used.job.privacy == "private" else len(contents)
    if size != used.version.examples:
        detail = f"it has {len(contents)} examples, not {used.version.examples} as was entered"
        _flag(session, used, "false", "data version", root, detail)
    return contents


def _check_examples(
    session: AuditSession, setup: WorkerConfig, used: OwnVersion, then: list[bytes] | None
) -> None:
    job, root = used.job, used.version.root.hex()[:12]
    path = setup.data.get(job.workload.data)
    if not (path and Path(path).exists()):
        detail = f"the data of version {root} is no longer there"
        _flag(session, used, "missing", "example", path or job.workload.data, detail)
        return
    from fedjury.roles.workloads import catalogue  # It imports torch.

    catalogue.for_job(session.workloads, job.workload)  # If that fails, the data is not at fault.
    try:
        now = list(_read(job, session.workloads, *_own_paths(setup, job)))
    except FedjuryError as error:
        _flag(session, used, "altered", "example", path, f"it can no longer be read: {error}")
        return
    if then is None:
        if _root(setup, job, now) != used.version.root:
            session.findings.skip(job.id, used.round, f"which examples differ from version {root}")
        return
    new, gone = _differences(then, now)
    if gone and new:
        detail = f"{gone} of version {root} gone, and {len(new)} new: {listed(new, 3)}"
        _flag(session, used, "altered", "example", new[0], detail)
    elif gone:
        _flag(session, used, "missing", "example", path, f"{gone} of version {root} gone")
    elif new:
        session.findings.notes.append(f"{path} has all of version {root}, and {len(new)} more")


def _root(setup: WorkerConfig, job: Job, examples: list[tuple[bytes, str]]) -> bytes:
    contents = b"".join(content for content, _ in examples)
    with tempfile.TemporaryDirectory(dir=setup.state) as scratch:
        versions = Versions(Path(scratch), setup.salt, False)
        return versions.record(job.workload, contents, job.privacy == "private").root


def _differences(then: list[bytes], now: list[tuple[bytes, str]]) -> tuple[list[str], int]:
    """The places of the new examples, and how many are gone."""
    unmatched, new = Counter(then), []
    for content, where in now:
        if unmatched[content]:
            unmatched[content] -= 1
        else:
            new.append(where)
    return new, unmatched.total()


def _flag(
    session: AuditSession, used: OwnVersion, kind: Kind, artifact: Artifact, name: str, detail: str
) -> None:
    site = session.member
    session.findings.add(kind, artifact, name, detail, [site], used.job.id, used.round, site)


async def _job_and_records(session: AuditSession, selector: str) -> tuple[Job, dict[int, Record]]:
    """A job and all its records, on evidence that is beyond doubt. Raises FedjuryError."""
    verified = VerifiedStore(session, session.latest(selector))
    job, records = await read_job(verified), await read_records(verified)
    if job is None or session.findings.exit_code:
        raise FedjuryError("the ledger or its keys are not in order; `fedjury audit` says why")
    return job, records


def _rounds_by_version(records: dict[int, Record], member: str) -> dict[DataVersion, list[int]]:
    """Oldest first. Raises FedjuryError."""
    rounds: dict[DataVersion, list[int]] = {}
    for round, record in records.items():
        if member in record.sources:
            rounds.setdefault(record.sources[member].data, []).append(round)
    if not rounds:
        raise FedjuryError(f"{member} gave no update then; `fedjury trace` shows when it did")
    return rounds


async def prove(
    folder: Path, options: Options, selector: str, examples: Path, round: int | None
) -> ExampleProof:
    """By default for the latest round whose version has them all. Raises FedjuryError."""
    async with open_session(folder, options) as session:
        setup = _setup(session)
        job, records = await _job_and_records(session, selector)
    asked = {n: record for n, record in records.items() if round in (None, n)}
    used = _rounds_by_version(asked, session.member)
    wanted = _read_few(job, session.workloads, examples)
    versions, absent = Versions(Path(setup.state), setup.salt), list[str]()
    for version, rounds in sorted(used.items(), key=lambda item: -item[1][-1]):
        had = set(_contents(setup, version))
        if lacking := [where for content, where in wanted if content not in had]:
            absent = absent or lacking
            continue
        proofs = ((content, versions.prove(version.root, content)) for content in dict(wanted))
        inclusions = tuple(Inclusion(content, proof) for content, proof in proofs if proof)
        return ExampleProof(1, job.id, session.member, rounds[-1], inclusions)
    raise FedjuryError(
        f"{absent[0]} was not in this site's data; give it exactly as it was, with its label"
    )


async def verify(
    folder: Path, options: Options, proof: ExampleProof, examples: Path
) -> Verification:
    """Raises FedjuryError."""
    async with open_session(folder, options) as session:
        job, records = await _job_and_records(session, proof.job.hex())
    source = records[proof.round].sources.get(proof.member) if proof.round in records else None
    if source is None:
        raise FedjuryError(
            f"the ledger has no update by {proof.member} in round {proof.round}; ask for another"
        )
    paths = {inclusion.content: inclusion.proof for inclusion in proof.examples}
    version, proved, unproved = source.data, list[str](), list[str]()
    for content, where in _read_few(job, session.workloads, examples):
        path = paths.get(content)
        holds = path and merkle.verify(version.root, version.examples, content, path)
        (proved if holds else unproved).append(where)
    return Verification(
        job.id, proof.member, proof.round, version, source.weight, tuple(proved), tuple(unproved)
    )


async def changes(folder: Path, options: Options, selector: str) -> list[Comparison]:
    """The site's data as it is now, against each version that a job used. Raises FedjuryError."""
    async with open_session(folder, options) as session:
        setup = _setup(session)
        job, records = await _job_and_records(session, selector)
    used = _rounds_by_version(records, session.member)
    now = list(_read(job, session.workloads, *_own_paths(setup, job)))
    comparisons = []
    for version, rounds in used.items():
        new, gone = _differences(_contents(setup, version), now)
        comparisons.append(Comparison(version, tuple(rounds), bool(new or gone), len(new), gone))
    return comparisons
