"""Which of the ledger's models a hash or a file is. A file is known by its content alone."""

import asyncio
import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from fedjury.node.admin.job_selection import short
from fedjury.node.audit.findings import Findings
from fedjury.node.audit.rounds import read_job, read_records
from fedjury.node.audit.session import AuditSession
from fedjury.node.audit.verified_store import Reference, VerifiedStore
from fedjury.node.runtime.text import listed
from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.job import Job
from fedjury.protocol.registry import JobEntry
from fedjury.roles.storage.models import hash_file

_HASH = re.compile(r"(?:0x)?([0-9a-f]{4,64})")


@dataclass(frozen=True)
class Origin:
    """Where a model first appears in a job. Round 0 is the job's start."""

    job_entry: JobEntry
    job: Job
    round: int
    model: bytes
    size: int | None
    """Known for a global model."""
    trainer: str = ""
    """Set for an update."""
    unverifiable: tuple[str, ...] = ()
    """An exported file's tensors that stay at one site, and so are on no ledger."""


async def identify(session: AuditSession, selector: str, model: str) -> Origin:
    """With no `model`, the latest job's latest. Raises FedjuryError."""
    # The search also looks at other jobs, whose troubles are not this model's.
    session = replace(session, findings=Findings())
    job_entries = session.choose(selector) if model else [session.latest(selector)]
    origins = [origin for job_entry in job_entries for origin in await _origins(session, job_entry)]
    if not origins:
        raise FedjuryError("no job that has started opens here; `fedjury audit` says why")
    if not model:
        return max((x for x in origins if not x.trainer), key=lambda origin: origin.round)
    if Path(model).is_file():
        return await _by_content(session, origins, Path(model))
    if not (match := _HASH.fullmatch(model.strip().lower())):
        raise FedjuryError(f"{model} is neither a file nor 4 or more digits of a hash; check it")
    if found := [origin for origin in origins if origin.model.hex().startswith(match[1])]:
        return _only(found)
    raise FedjuryError(f"no model of the jobs here has the hash {match[1]}; check the hash and DIR")


async def _origins(session: AuditSession, job_entry: JobEntry) -> list[Origin]:
    verified = VerifiedStore(session, job_entry)
    if (job := await read_job(verified)) is None:
        return []
    records = (await read_records(verified)).items()
    origins = [Origin(job_entry, job, 0, job.model, job.model_bytes)]
    origins += (Origin(job_entry, job, n, r.model, r.model_bytes) for n, r in records)
    origins += (
        Origin(job_entry, job, round, source.model, None, trainer)
        for round, record in records
        for trainer, source in record.sources.items()
        if not source.group
    )
    return list({origin.model: origin for origin in reversed(origins)}.values())


def _only(found: list[Origin]) -> Origin:
    if len({origin.model for origin in found}) > 1:
        raise FedjuryError("several models have a hash that begins so; give more of it")
    # A job that starts from a model did not make it.
    made = [origin for origin in found if origin.round] or found
    if len(made) > 1:
        jobs = listed(short(origin.job_entry.id) for origin in made)
        raise FedjuryError(f"the jobs {jobs} each made this model; choose one with --job")
    return made[0]


async def _by_content(session: AuditSession, origins: list[Origin], path: Path) -> Origin:
    hashed = (await asyncio.to_thread(hash_file, path)).digest()
    if found := [origin for origin in origins if origin.model == hashed]:
        return _only(found)
    metadata, models = _metadata(path), [origin for origin in origins if not origin.trainer]
    if "fedjury_export" in metadata:
        origin = _claimed(session, models, path)
        if fault := await _difference(session, origin, path):
            raise FedjuryError(
                f"{path} claims to be model {short(origin.model)}, but its tensor {fault!r} "
                "differs; do not use it, and export the model again"
            )
    else:
        found = [origin for origin in models if not await _difference(session, origin, path)]
        if not found:
            raise FedjuryError(f"{path} is none of the models of the jobs here; check it and DIR")
        origin = _only([x for x in found if x.model == found[0].model])
    _check_the_rest(path, metadata, origin.job, session.workloads)
    start = session.scratch.open(origin.job.model).layout
    return replace(origin, unverifiable=tuple(t.name for t in start if t.kind == "local"))


def _metadata(path: Path) -> dict[str, str]:
    try:
        with safe_open(path, "numpy") as file:
            return file.metadata() or {}
    except SafetensorError:
        raise FedjuryError(f"{path} is no whole safetensors file; give a model's") from None


def _claimed(session: AuditSession, models: list[Origin], path: Path) -> Origin:
    from fedjury.roles.deployment.export import read_origin  # It imports torch.

    claim, domain = read_origin(path), session.registry.domain
    if (claim.get("chain_id"), claim.get("registry")) != (domain.chain_id, domain.registry.hex()):
        raise FedjuryError(f"{path} says it is from another federation; trace it in that one")
    for origin in models:
        if (origin.job_entry.id.hex(), origin.model.hex()) == (claim["job"], claim["model"]):
            return origin
    raise FedjuryError(
        f"{path} claims to be model {claim['model'][:12]} of job {claim['job'][:12]}, "
        "which the ledger here does not show; trace it at one of that job's sites"
    )


async def _difference(session: AuditSession, origin: Origin, path: Path) -> str | None:
    """The first tensor in which the file differs from a model. Raises FedjuryError."""
    from fedjury.roles.deployment.export import altered_tensor  # It imports torch.

    verified, job = VerifiedStore(session, origin.job_entry), origin.job
    verified.clear_scratch(but=[job.model])
    for model, size, round in (
        (job.model, job.model_bytes, 0),
        (origin.model, origin.size, origin.round),
    ):
        if not await verified.model(Reference("global model", model, round, ""), size):
            raise FedjuryError(
                f"model {short(model)} is lost or altered here, so {path} cannot be compared "
                "with it; `fedjury audit` says more"
            )
    return await asyncio.to_thread(altered_tensor, path, session.scratch, origin.model)


def _check_the_rest(
    path: Path, metadata: Mapping[str, str], job: Job, workloads: Mapping[str, str]
) -> None:
    """True weights answer falsely under swapped classes, or beside a false copy of a tied one."""
    from fedjury.roles.workloads import catalogue  # It imports torch.

    workload = catalogue.for_job(workloads, job.workload)
    due: dict[str, Any] = {
        "classes": workload.classes,
        "preprocessing": workload.preprocessing(),
        "workload": {"name": job.workload.name, "settings": job.workload.settings},
    }
    for key in due.keys() & metadata.keys():
        if not _same_json(metadata[key], due[key]):
            raise FedjuryError(f"{path} misstates the model's {key}; export the model again")
    state, ties = workload.model().state_dict(), dict[object, bytes]()
    with safe_open(path, "pt") as file:
        if odd := sorted(state.keys() ^ set(file.keys())):
            raise FedjuryError(
                f"{path} differs in having tensor {odd[0]!r}; export the model again"
            )
        for name, values in state.items():
            place = (values.data_ptr(), values.shape, values.stride()) if values.numel() else name
            content = _hash(file.get_tensor(name))
            if ties.setdefault(place, content) != content:
                raise FedjuryError(f"{path} has an altered tensor {name!r}; export the model again")


def _same_json(text: str, value: object) -> bool:
    due = json.dumps(value)
    try:
        # Measured first: deep nesting can crash the parser once web3 has raised its limit.
        shallow = all(text.count(bracket) <= due.count(bracket) for bracket in "[{")
        return shallow and json.loads(text) == json.loads(due)
    except ValueError:
        return False


def _hash(tensor: Any) -> bytes:
    import torch  # Slow to import, and needed only for an exported file.

    return hashlib.sha256(tensor.reshape(-1).view(torch.uint8).numpy()).digest()
