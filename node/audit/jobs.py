"""The audit itself: every job of a home or a bundle, from its start to its last committed round."""

from collections.abc import Callable
from pathlib import Path

from msgspec import field

from fedjury.node.audit.data import OwnVersion, check_own_data
from fedjury.node.audit.figures import check_figures
from fedjury.node.audit.findings import Finding, Unchecked
from fedjury.node.audit.models import Models
from fedjury.node.audit.provenance import ProvenanceCheck
from fedjury.node.audit.releases import Released, Releases
from fedjury.node.audit.rounds import Rounds, read_job
from fedjury.node.audit.session import AuditSession, Options, open_session
from fedjury.node.audit.verified_store import Reference, VerifiedStore
from fedjury.node.store.database import Fault
from fedjury.protocol.codec import Value, decode
from fedjury.protocol.errors import InvalidError
from fedjury.protocol.ledger import Domain
from fedjury.protocol.messages import slot
from fedjury.protocol.registry import JobEntry

Progress = Callable[[str], object]
"""Called with a line that says how far the audit has come."""


class JobAudit(Value, frozen=True, kw_only=True, omit_defaults=False):
    """How much of a job was found true."""

    id: bytes
    name: str = ""
    state: str
    rounds: int
    """Committed, with the test-only round that ends a job."""
    verdicts: int = 0
    global_models: int = 0
    updates: int = 0
    messages: int = field(default=0, name="letters")
    provenance: int = 0
    released: dict[str, Released] = {}
    """By site, in a private job."""
    model: bytes | None = None
    """The last committed one."""
    block: int
    block_hash: bytes | None
    """Of the last block that bears on the job: the anchor for its bundle."""


class Audit(Value, frozen=True, kw_only=True, omit_defaults=False):
    passed: bool
    exit_code: int
    domain: Domain
    entries: int
    jobs: tuple[JobAudit, ...]
    findings: tuple[Finding, ...]
    unchecked: tuple[Unchecked, ...]
    notes: tuple[str, ...]


async def audit(
    folder: Path, options: Options, job: str = "", data: bool = True, progress: Progress = len
) -> Audit:
    """With `data`, a home's own examples are read as well. Raises FedjuryError."""
    async with open_session(folder, options) as session:
        own: list[OwnVersion] = []
        jobs = [await audit_job(session, chosen, own, progress) for chosen in session.choose(job)]
        if own:
            progress("reading this site's data" if data else "checking this site's data versions")
            await check_own_data(session, own, examples=data)
    return audit_result(session, jobs)


def audit_result(session: AuditSession, jobs: list[JobAudit]) -> Audit:
    findings = session.findings
    return Audit(
        passed=not findings.exit_code,
        exit_code=findings.exit_code,
        domain=session.registry.domain,
        entries=len(session.chain.entries),
        jobs=tuple(jobs),
        findings=tuple(sorted(findings.found, key=lambda f: (f.job or b"", f.round or 0))),
        unchecked=tuple(findings.unchecked),
        notes=tuple(findings.notes),
    )


async def audit_job(
    session: AuditSession, job_entry: JobEntry, own: list[OwnVersion], progress: Progress
) -> JobAudit:
    """Add the site's own data versions to `own`."""
    verified, block = VerifiedStore(session, job_entry), session.chain.last_block(job_entry.id)
    models, provenance = Models(verified), ProvenanceCheck(verified)
    releases, verdicts, messages, model = Releases(), 0, 0, None
    if job := await read_job(verified):
        verified.clear_scratch()
        start = Reference("global model", job.model, 0, job_entry.submitter)
        if job_entry.committed_rounds or not job.workload.statistics:
            await verified.model(start, job.model_bytes)
            model = job.model
        await provenance.open_all()
        async for round in Rounds(verified, job):
            progress(f"job {job.name}: round {round.number} of {job_entry.committed_rounds}")
            await models.check(round)
            provenance.check(round)
            releases.add(round)
            verdicts += round.recomputed
            messages += len(round.messages)
            model = round.record.model if round.record else None
        for (trainer, number), opened in provenance.opened.items():
            if trainer == session.member:
                position = job_entry.provenance_order[number][trainer]
                own.append(OwnVersion(job, number, position, opened.data))
                if not session.bundle and (update := provenance.models.get((trainer, number))):
                    await _check_own_update(verified, trainer, number, update)
        await check_figures(verified, job)
    _check_faults(verified)
    return JobAudit(
        id=job_entry.id,
        name=job.name if job else "",
        state=job_entry.state,
        rounds=job_entry.committed_rounds,
        verdicts=verdicts,
        global_models=models.rebuilt,
        updates=models.updates,
        messages=messages,
        provenance=len(provenance.opened),
        released=releases.by_site(job, job_entry) if job else {},
        model=model,
        block=block,
        block_hash=session.chain.hashes.get(block),
    )


async def _check_own_update(verified: VerifiedStore, member: str, round: int, model: bytes) -> None:
    """A site keeps even an update that came too late for its round."""
    if model not in verified.requested:
        await verified.model(Reference("update", model, round, member, ()), None, needed=False)
        verified.clear_scratch()


def _check_faults(verified: VerifiedStore) -> None:
    """What the node caught while it ran. The rounds went on without it, so it is only a note."""
    session, job_entry = verified.session, verified.job_entry
    for stored in session.untrusted.faults(job_entry.id):
        try:
            fault = decode(Fault, stored)
            proof = [verified.signed(envelope) for envelope in fault.proof]
            places = {(x.author, x.envelope.job, x.envelope.round) for x in proof}
            if places != {(fault.member, job_entry.id, fault.round)}:
                raise InvalidError("its messages are not the accused's")
        except InvalidError as error:
            verified.flag("altered", Reference("proof of a fault", b"", 0, ""), str(error))
            continue
        if session.bundle:
            session.bundle.store.save_fault(job_entry.id, fault)
        conflict = len(set(proof)) > 1 and len({slot(x.message) for x in proof}) == 1
        session.findings.notes.append(
            f"round {fault.round}: {fault.member} signed two conflicting messages"
            if conflict
            else f"round {fault.round}: {session.holder} keeps a message that {fault.member} "
            f"signed, and says of it: {fault.reason}"
        )
