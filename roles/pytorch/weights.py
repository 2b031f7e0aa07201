"""Starting weights from a file on the submitter's machine."""

import json
import pickle
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file

from fedjury.protocol.errors import FedjuryError
from fedjury.roles.pytorch.network import Network
from fedjury.roles.workload import Workload


def _read(path: Path) -> Mapping[str, torch.Tensor]:
    try:
        if path.suffix.lower() == ".safetensors":
            return load_file(path)
        state = torch.load(path, map_location="cpu", weights_only=True)
    except OSError as error:
        raise FedjuryError(f"cannot read the weights in {path}; check the path") from error
    except (SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError, KeyError, IndexError):
        state = None
    if isinstance(state, Mapping) and all(isinstance(v, torch.Tensor) for v in state.values()):
        return state
    raise FedjuryError(
        f"{path} is not a plain set of tensors; save the model's state_dict() as safetensors"
    )


def export_metadata(path: Path) -> dict[str, str]:
    """Empty for any other file. What is wrong with that is for `load_weights` to say."""
    with suppress(OSError, SafetensorError), safe_open(path, "pt") as file:
        metadata: dict[str, str] = file.metadata() or {}
        return metadata if "fedjury_export" in metadata else {}
    return {}


def _check_export(path: Path, workload: Workload) -> None:
    """An export of the right shapes may still be for other classes or columns."""
    if not (metadata := export_metadata(path)):
        return
    classes = json.loads(metadata["classes"])
    then, now = json.loads(metadata["preprocessing"]), workload.preprocessing()
    outputs = [(classes, workload.classes)]
    outputs += [(then.get(key, ()), now.get(key, ())) for key in ("labels", "regions")]
    others = any(len(old) == len(new) and [*old] != [*new] for old, new in outputs)
    if others or then.get("features") != now.get("features"):
        raise FedjuryError(
            f"{path} was trained for other classes or columns, or in another order; "
            "leave those out of the job"
        )


def load_weights(network: Network, path: Path, workload: Workload, whole: bool = False) -> None:
    """Unless all must be `whole`, a last layer for another number of classes stays as it is.

    Raises FedjuryError.
    """
    given, state = _read(path), network.module.state_dict()
    _check_export(path, workload)
    if extra := [name for name in given if name not in state]:
        raise FedjuryError(
            f"the job's model has no tensor {extra[0]!r}, which {path} holds; "
            "give weights of the job's model"
        )
    for name, tied in network.ties.items():
        own = state[name]
        values = next((given[alias] for alias in tied if alias in given), None)
        if values is None and name.endswith("num_batches_tracked"):
            continue
        if values is None:
            raise FedjuryError(f"{path} has no tensor {name!r}; give weights of the job's model")
        if own.ndim == values.ndim == 4 and (own.shape[1], values.shape[1]) == (1, 3):
            # Grey is the colour image whose channels are equal.
            values = values.sum(1, keepdim=True)
        if values.shape == own.shape:
            own.copy_(values)
        elif whole or own.shape != (len(workload.classes), *values.shape[1:]):
            raise FedjuryError(
                f"{name!r} in {path} has the shape {list(values.shape)} instead of "
                f"{list(own.shape)}; give weights of the job's model"
            )
