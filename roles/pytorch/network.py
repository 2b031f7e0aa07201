"""A torch module seen as a model file's tensors."""

import os
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

import numpy as np
import torch

from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.tensors import STORAGE, Array, Computed, Kind, Layout, Model, Tensor, whole

DTYPES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}


def choose_device(name: str = "auto") -> torch.device:
    """Raises FedjuryError."""
    if name == "auto":
        gpus = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
        name = next((gpu for gpu, available in gpus.items() if available), "cpu")
    try:
        device = torch.empty(0, device=name).device
    except (RuntimeError, AssertionError):
        raise FedjuryError(f'torch cannot use the device {name!r} here; choose "auto"') from None
    if device.type == "cuda":
        # A trainer that restarts should arrive at the same update again.
        _be_deterministic()
    return device


def _be_deterministic() -> None:
    """An operation that has no such kernel still runs, and torch names it in a warning."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.backends.cudnn.deterministic = True
    torch.set_deterministic_debug_mode("warn")


def to_device(values: Array, device: torch.device) -> torch.Tensor:
    """Apple's GPUs have no float64."""
    narrow = device.type == "mps" and values.dtype == np.float64
    return torch.from_numpy(values.astype(np.float32) if narrow else values).to(device)


def _stored(values: torch.Tensor) -> Array:
    dtype = DTYPES[values.dtype]
    values = values.detach().cpu()
    return (values.view(torch.int16) if dtype == "BF16" else values).numpy().view(STORAGE[dtype])


def as_torch(stored: Array, dtype: torch.dtype) -> torch.Tensor:
    return torch.from_numpy(stored.view(np.int16) if dtype == torch.bfloat16 else stored).view(
        dtype
    )


def _ties(state: dict[str, torch.Tensor]) -> dict[str, list[str]]:
    """Each distinct tensor's names, under the first of them."""
    names: dict[object, list[str]] = {}
    for name, values in state.items():
        if not isinstance(values, torch.Tensor) or values.dtype not in DTYPES:
            raise FedjuryError(
                f"the model's {name!r} is not a tensor of reals, integers or booleans; "
                "keep it out of the state_dict"
            )
        place = (values.data_ptr(), values.shape, values.stride()) if values.numel() else name
        names.setdefault(place, []).append(name)
    return {tied[0]: tied for tied in names.values()}


class Network:
    """Raises FedjuryError if the module cannot be shared, or a pattern matches nothing."""

    def __init__(
        self,
        module: torch.nn.Module,
        device: torch.device,
        frozen: Sequence[str] = (),
        local: Sequence[str] = (),
    ) -> None:
        self.module, self.device = module, device
        self.ties = _ties(self._state())
        self.place()
        state = self._state()
        for pattern in (*frozen, *local):
            if not any(fnmatchcase(name, pattern) for name in state):
                raise FedjuryError(
                    f"no tensor matches {pattern!r}; the model's names run from "
                    f"{next(iter(state))!r} to {next(reversed(state))!r}"
                )

        def kind(names: list[str]) -> Kind:
            def matches(patterns: Sequence[str]) -> bool:
                return any(fnmatchcase(name, pattern) for name in names for pattern in patterns)

            values = state[names[0]]
            is_parameter = isinstance(values, torch.nn.Parameter)
            if matches(frozen) or (is_parameter and not values.requires_grad):
                return "frozen"
            return "local" if matches(local) else "parameter" if is_parameter else "buffer"

        self.layout = Layout(
            Tensor(name, DTYPES[state[name].dtype], tuple(state[name].shape), kind(names))
            for name, names in self.ties.items()
        )
        if not self.of_kind("parameter"):
            raise FedjuryError("the model has no parameter to share; make fewer frozen or local")
        self.local_parameters = Layout(
            tensor for tensor in self.of_kind("local") if state[tensor.name].requires_grad
        )
        self._frozen = [name for t in self.of_kind("frozen") for name in self.ties[t.name]]
        for name in self._frozen:
            state[name].requires_grad_(False)

    def place(self) -> None:
        """Move the module to the device. torch would leave each name of a buffer with a copy."""
        self.module.to(self.device)
        state = self._state()
        for name, tied in self.ties.items():
            for alias in tied[1:]:
                state[alias].data = state[name].data

    def _state(self) -> dict[str, torch.Tensor]:
        # Asked for each time, because a forward pass may replace a buffer.
        return self.module.state_dict(keep_vars=True)

    def of_kind(self, *kinds: Kind) -> list[Tensor]:
        return [tensor for tensor in self.layout if tensor.kind in kinds]

    def values(self, *kinds: Kind) -> list[torch.Tensor]:
        state = self._state()
        return [state[tensor.name] for tensor in self.of_kind(*kinds)]

    def copy_of(self, *kinds: Kind) -> dict[str, torch.Tensor]:
        state = self._state()
        return {tensor.name: state[tensor.name].detach().clone() for tensor in self.of_kind(*kinds)}

    def check_finite(self) -> None:
        """Raises FedjuryError for values that would have every update refused."""
        state = self._state()
        for tensor in self.layout:
            if not (tensor.floating and tensor.size):
                continue
            # The extremes carry any NaN, and cost no copy.
            ends = torch.stack(state[tensor.name].detach().aminmax())
            if ends.isnan().any() or (tensor.kind == "parameter" and ends.isinf().any()):
                raise FedjuryError(
                    f"the model's {tensor.name!r} holds NaN or infinity; check its starting "
                    "weights, or lower the learning rate"
                )

    def set_training(self) -> None:
        """Training mode, but for layers whose running statistics are frozen."""
        self.module.train()
        buffers = dict(self.module.named_buffers())
        for name in self._frozen:
            if name in buffers:
                self.module.get_submodule(name.rpartition(".")[0]).training = False

    def load(self, model: Model, tensors: Iterable[Tensor]) -> None:
        """Raises FedjuryError if the model is of another architecture."""
        state = self._state()
        for tensor in tensors:
            if model.layout.tensors.get(tensor.name) != tensor:
                raise FedjuryError(
                    f"this site's model and the job's differ in the tensor {tensor.name!r}; "
                    "install the submitter's versions of the workload and its libraries"
                )
            target = state[tensor.name].detach()
            if self.device.type == "cpu" and target.is_contiguous():
                flat = _stored(target).reshape(-1)
                for start, stop in tensor.chunks():
                    flat[start:stop] = model.read(tensor, start, stop)
            else:
                target.copy_(as_torch(whole(model, tensor), target.dtype).view(tensor.shape))

    def view(self, layout: Layout) -> Model:
        """Some of the tensors as they stand, uncopied: read it before the module changes."""
        state = self._state()
        flat: dict[str, Array] = {}

        def read(tensor: Tensor, start: int, stop: int) -> Array:
            if tensor.name not in flat:
                flat.clear()
                flat[tensor.name] = _stored(state[tensor.name]).reshape(-1)
            return flat[tensor.name][start:stop]

        return Computed(layout, read)
