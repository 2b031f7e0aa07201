"""Running a workload on each example by itself, so that none can change another's result."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from fedjury.protocol.errors import PermanentError
from fedjury.protocol.tensors import Array
from fedjury.roles.data.examples import Dataset
from fedjury.roles.pytorch.network import Network
from fedjury.roles.workload import Workload
from fedjury.roles.workloads.classifier.workload import Classifier

State = dict[str, torch.Tensor]


def trainable(network: Network) -> State:
    return {name: p for name, p in network.module.named_parameters() if p.requires_grad}


def gradients(workload: Workload, network: Network, x: Array, y: Array) -> torch.Tensor:
    """A row for each example: its loss's gradient, over `trainable` end to end."""

    def loss(parameters: State, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return workload.loss(_forward(workload, network, parameters, x), y[None])

    parameters = {name: p.detach() for name, p in trainable(network).items()}
    each = torch.vmap(torch.func.grad(loss), (None, 0, 0), randomness="different")
    found = each(parameters, *_on_device(network, x, y))
    return torch.cat([gradient.reshape(len(x), -1) for gradient in found.values()], 1)


def measurements(
    workload: Workload,
    network: Network,
    state: State,
    measure: Callable[[Any, torch.Tensor], torch.Tensor],
    x: Array,
    y: Array,
) -> torch.Tensor:
    """For each example, `measure` of its outputs and label, each as a batch of one."""

    def one(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return measure(_forward(workload, network, state, x), y[None])

    network.module.eval()
    with torch.no_grad():
        found: torch.Tensor = torch.vmap(one, randomness="different")(*_on_device(network, x, y))
    return found


def check_private(workload: Workload, network: Network, data: Dataset) -> None:
    """Raise PermanentError unless the workload can run privately. No example's values matter."""
    x, y = np.zeros_like(data.x[[0, 0]]), np.zeros_like(data.y[[0, 0]])
    if type(workload).backward not in (Workload.backward, Classifier.backward):
        raise _refusal("its workload overrides `backward`", "move that into `model` and `loss`")
    if workload.wants_class_counts or workload.sampling(y) is not None:
        raise _refusal("it samples some examples more often", "drop `balance` or `sampling`")
    if workload.settings.max_test_examples:
        raise _refusal("it tests only some of the patients", "drop `max_test_examples`")
    try:
        network.set_training()
        gradients(workload, network, x, y)
        measurements(workload, network, {}, lambda *b: torch.cat([*workload.measure(*b)]), x, y)
    except (RuntimeError, ValueError) as error:
        raise _refusal(
            f"its model cannot run on each example alone (torch says: {str(error)[:120]})",
            "freeze BatchNorm's statistics or use GroupNorm, and branch on no tensor's value",
        ) from None


def _refusal(reason: str, remedy: str) -> PermanentError:
    return PermanentError(
        f'this job cannot be private, since {reason}; {remedy}, or set privacy = "open"'
    )


def _on_device(network: Network, *arrays: Array) -> list[torch.Tensor]:
    return [torch.from_numpy(array).to(network.device) for array in arrays]


def _forward(workload: Workload, network: Network, state: State, x: torch.Tensor) -> Any:
    # Buffers are passed too, so that whatever the module puts in their place is discarded.
    tensors = dict(network.module.named_buffers()) | state
    return torch.func.functional_call(network.module, tensors, (workload.inputs(x[None]),))
