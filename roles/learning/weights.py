"""Starting weights from a file on the submitter's machine."""

import pickle
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from fedjury.protocol.errors import FedjuryError
from fedjury.roles.learning.network import Network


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


def load_weights(network: Network, path: Path, classes: int) -> None:
    """A last layer for another number of classes stays as it is; all else must fit.

    Raises FedjuryError.
    """
    given, state = _read(path), network.module.state_dict()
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
        elif own.shape != (classes, *values.shape[1:]):
            raise FedjuryError(
                f"{name!r} in {path} has the shape {list(values.shape)} instead of "
                f"{list(own.shape)}; give weights of the job's model"
            )
