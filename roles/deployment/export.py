"""A job's model as one safetensors file that plain PyTorch loads."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
from safetensors import SafetensorError, safe_open

from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.job import WorkloadSpec
from fedjury.protocol.tensors import whole
from fedjury.protocol.tuning import PLAIN, Tuning
from fedjury.roles.runtime.config import WorkerConfig
from fedjury.roles.storage import files
from fedjury.roles.storage.models import ModelStore

EXPORT_FORMAT = 1
MAX_ORIGIN = 1 << 16


def export(
    config: WorkerConfig,
    job: bytes,
    spec: WorkloadSpec,
    model: bytes,
    out: Path,
    origin: Mapping[str, Any],
    tuning: Tuning = PLAIN,
) -> None:
    """Write the whole state_dict, with this site's local tensors. Raises FedjuryError."""
    # Imported here, so that reading an export's origin needs no torch.
    from safetensors.torch import save

    from fedjury.roles.deployment.tuning import restore
    from fedjury.roles.runtime.workspace import Workspace

    workspace = Workspace(config)
    workload = workspace.workload(spec)
    network = workspace.network(workload)
    restore(workspace, network, job, model, tuning)
    # Copies, because safetensors refuses tensors that share memory, as tied ones do.
    state = {n: t.cpu().contiguous().clone() for n, t in network.module.state_dict().items()}
    described = {
        "classes": workload.classes,
        "preprocessing": workload.preprocessing(),
        "workload": {"name": spec.name, "settings": spec.settings},
        "origin": {**origin, "job": job.hex(), "model": model.hex()},
    }
    if tuning.changes_answers:
        described["tuning"] = msgspec.to_builtins(tuning)
    metadata = {key: json.dumps(value) for key, value in described.items()} | {
        "format": "pt",
        "fedjury_export": str(EXPORT_FORMAT),
        "architecture": repr(network.module),
    }
    if out.is_dir() or not out.parent.is_dir():
        raise FedjuryError(f"cannot write {out}; give a file's name in a folder that exists")
    files.write(out, [save(state, metadata)])


def read_origin(path: Path) -> dict[str, Any]:
    """What an exported file says of itself; "job" and "model" are hashes in hexadecimal.

    Raises FedjuryError.
    """
    try:
        with safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
        if int(metadata["fedjury_export"]) > EXPORT_FORMAT:
            raise FedjuryError(f"{path} was exported by a newer fedjury; upgrade")
        text = metadata["origin"]
        # Deep nesting can crash the interpreter once web3 has raised the recursion limit.
        if len(text) > MAX_ORIGIN or text.count("[") + text.count("{") > 500:
            raise ValueError("too large")
        origin = msgspec.json.decode(text, type=dict[str, Any])
        if any(len(bytes.fromhex(origin[key])) != 32 for key in ("job", "model")):
            raise ValueError("not a hash")
    except (
        OSError,
        SafetensorError,
        KeyError,
        TypeError,
        ValueError,
        msgspec.DecodeError,
    ) as error:
        raise FedjuryError(
            f"{path} is not a model that fedjury exported; give a file from `fedjury export`"
        ) from error
    return origin


def altered_tensor(path: Path, models: ModelStore, model: bytes) -> str | None:
    """The first shared or frozen tensor in which an export differs from a stored model."""
    import torch  # Here, for the same reason as in `export`.

    stored = models.open(model)
    rest = [models.open(stored.layout.rest)] if stored.layout.rest else []
    due = [(stored, tensor) for tensor in stored.layout if tensor.shared]
    due += [(m, tensor) for m in (stored, *rest) for tensor in m.layout if tensor.kind == "frozen"]
    with safe_open(path, "pt") as file:
        names = set(file.keys())
        for source, tensor in due:
            if tensor.name not in names:
                return tensor.name
            piece = file.get_slice(tensor.name)
            if (piece.get_dtype(), tuple(piece.get_shape())) != (tensor.dtype, tensor.shape):
                return tensor.name
            content = file.get_tensor(tensor.name).reshape(-1).view(torch.uint8).numpy()
            if content.tobytes() != whole(source, tensor).tobytes():
                return tensor.name
    return None
