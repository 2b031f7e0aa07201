"""The audit itself: every job of a home or a bundle, from its start to its last committed round."""

from collections.abc import Callable
from pathlib import Path

from fedjury.node.audit.case import Case, Options, open_case
from fedjury.node.audit.data import OwnVersion, check_own_data
from fedjury.node.audit.exhibits import Exhibits, Want
from fedjury.node.audit.figures import check_figures
from fedjury.node.audit.findings import Finding, Unchecked
from fedjury.node.audit.models import Models
from fedjury.node.audit.provenance import Provenances
from fedjury.node.audit.rounds import Rounds, read_job
from fedjury.node.store import Fault
from fedjury.protocol.codec import Value, decode
from fedjury.protocol.errors import InvalidError
from fedjury.protocol.ledger import Domain
from fedjury.protocol.messages import slot
from fedjury.protocol.registry import Listing

Tell = Callable[[str], object]
"""Is told how far the audit has come."""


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
    letters: int = 0
    provenance: int = 0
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
    folder: Path, options: Options, job: str = "", data: bool = True, tell: Tell = len
) -> Audit:
    """With `data`, a home's own examples are read as well. Raises FedjuryError."""
    async with open_case(folder, options) as case:
        own: list[OwnVersion] = []
        jobs = [await audit_job(case, listing, own, tell) for listing in case.choose(job)]
        if own:
            tell("reading this site's data")
            await check_own_data(case, own, examples=data)
    return conclude(case, jobs)


def conclude(case: Case, jobs: list[JobAudit]) -> Audit:
    findings = case.findings
    return Audit(
        passed=not findings.exit_code,
        exit_code=findings.exit_code,
        domain=case.registry.domain,
        entries=len(case.chain.entries),
        jobs=tuple(jobs),
        findings=tuple(sorted(findings.found, key=lambda f: (f.job or b"", f.round or 0))),
        unchecked=tuple(findings.unchecked),
        notes=tuple(findings.notes),
    )


async def audit_job(case: Case, listing: Listing, own: list[OwnVersion], tell: Tell) -> JobAudit:
    """Add the site's own data versions to `own`."""
    exhibits, block = Exhibits(case, listing), case.chain.last_block(listing.id)
    models, provenances = Models(case, exhibits), Provenances(case, listing, exhibits)
    verdicts, letters, model = 0, 0, None
    if job := await read_job(case, listing, exhibits):
        exhibits.clear_shelf()
        await exhibits.model(Want("global model", job.model, 0, listing.submitter), job.model_bytes)
        await provenances.open_all()
        model = job.model
        async for round in Rounds(case, listing, job, exhibits):
            tell(f"job {job.name}: round {round.number} of {listing.committed_rounds}")
            await models.check(round)
            provenances.check(round)
            verdicts += round.recomputed
            letters += len(round.letters)
            model = round.record.model if round.record else None
        for (trainer, number), opened in provenances.opened.items():
            if trainer == case.member:
                entry = listing.provenance[trainer, number]
                own.append(OwnVersion(job, number, entry.block, opened.data))
                if not case.bundle:
                    await _check_own_update(exhibits, trainer, number, opened.trail.model)
        await check_figures(case, listing, job, exhibits)
    _check_faults(case, listing, exhibits)
    return JobAudit(
        id=listing.id,
        name=job.name if job else "",
        state=listing.state,
        rounds=listing.committed_rounds,
        verdicts=verdicts,
        global_models=models.rebuilt,
        updates=models.updates,
        letters=letters,
        provenance=len(provenances.opened),
        model=model,
        block=block,
        block_hash=case.chain.hashes.get(block),
    )


async def _check_own_update(exhibits: Exhibits, member: str, round: int, model: bytes) -> None:
    """A site keeps even an update that came too late for its round."""
    if model not in exhibits.sought:
        await exhibits.model(Want("update", model, round, member, ()), None, needed=False)
        exhibits.clear_shelf()


def _check_faults(case: Case, listing: Listing, exhibits: Exhibits) -> None:
    """What the node caught while it ran. The rounds went on without it, so it is only a note."""
    for stored in case.archive.faults(listing.id):
        try:
            fault = decode(Fault, stored)
            proof = [exhibits.signed(envelope) for envelope in fault.proof]
            places = {(x.author, x.envelope.job, x.envelope.round) for x in proof}
            if places != {(fault.member, listing.id, fault.round)}:
                raise InvalidError("its letters are not the accused's")
        except InvalidError as error:
            want = Want("proof of a fault", b"", 0, "")
            exhibits.find("altered", want, (case.holder,), str(error))
            continue
        if case.bundle:
            case.bundle.store.save_fault(listing.id, fault)
        conflict = len(set(proof)) > 1 and len({slot(x.message) for x in proof}) == 1
        case.findings.notes.append(
            f"round {fault.round}: {fault.member} signed two conflicting messages"
            if conflict
            else f"round {fault.round}: {case.holder} keeps a letter that {fault.member} signed, "
            f"and says of it: {fault.reason}"
        )
