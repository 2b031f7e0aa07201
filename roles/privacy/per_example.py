"""Running a workload on each example by itself, so that none can change another's result.

Under `torch.vmap` the workload's `inputs`, model and `loss` each see a batch of one. So even one
that would couple the examples of a batch, such as by their mean, cannot.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from fedjury.protocol.tensors import Array
from fedjury.roles.privacy.gate import Factored
from fedjury.roles.pytorch.network import Network, to_device
from fedjury.roles.workload import Workload

State = dict[str, torch.Tensor]


def trainable(network: Network) -> State:
    return {name: p for name, p in network.module.named_parameters() if p.requires_grad}


def layers(module: nn.Module) -> dict[str, nn.Module]:
    """Those that the module does nothing but run in turn; none, if it may do more."""
    plain = isinstance(module, nn.Sequential) and _only_runs(module, nn.Sequential)
    children = dict(module.named_children())  # It lists a layer that is used twice only once.
    return children if plain and len(children) == len(module._modules) else {}


def gradients(workload: Workload, network: Network, x: Array, y: Array) -> torch.Tensor:
    """A row for each example: its loss's gradient, over `trainable` end to end."""

    def loss(parameters: State, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return workload.loss(_forward(workload, network, parameters, x), y[None])

    parameters = {name: p.detach() for name, p in trainable(network).items()}
    each = torch.vmap(torch.func.grad(loss), (None, 0, 0), randomness="different")
    found = each(parameters, *on_device(network, x, y))
    return torch.cat([gradient.reshape(len(x), -1) for gradient in found.values()], 1)


def factored_gradients(workload: Workload, network: Network, x: Array, y: Array) -> Factored:
    """The same, if all that trains is linear `layers` of one vector each. Raises RuntimeError."""
    chain = list(layers(network.module).values())
    linear = [m for m in chain if isinstance(m, nn.Linear) and _only_runs(m, nn.Linear)]
    owned = [(k, p) for k, m in enumerate(linear) for p in m.parameters() if p.requires_grad]
    if [id(p) for _, p in owned] != [id(p) for p in trainable(network).values()]:
        raise RuntimeError("not only linear layers train")
    if sum(p.requires_grad for m in chain for p in m.parameters()) > len(owned):
        raise RuntimeError("a linear layer's tensor is used elsewhere too")
    if list(network.module.buffers()):
        raise RuntimeError("a layer may keep something from one batch to the next")

    def loss(shifts: list[torch.Tensor], x: torch.Tensor, y: torch.Tensor) -> Any:
        values, seen = workload.inputs(x[None]), list[torch.Tensor]()
        for layer in chain:
            if layer in linear:
                seen.append(values.detach().reshape(layer.in_features))
                values = layer(values) + shifts[len(seen) - 1]
            else:
                values = layer(values)
        return workload.loss(values, y[None]), seen

    # The gradient of a zero that is added to a layer's output is that of the output.
    shifts = [m.weight.new_zeros(len(x), m.out_features, requires_grad=True) for m in linear]
    losses, seen = torch.vmap(loss, randomness="different")(shifts, *on_device(network, x, y))
    outputs = torch.autograd.grad(losses.sum(), shifts)
    ones = torch.ones(len(x), 1, device=network.device)
    return Factored(
        [(outputs[k].float(), seen[k].float() if p.ndim > 1 else ones) for k, p in owned]
    )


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
        found: torch.Tensor = torch.vmap(one, randomness="different")(*on_device(network, x, y))
    return found


def on_device(network: Network, *arrays: Array) -> list[torch.Tensor]:
    return [to_device(array, network.device) for array in arrays]


def _only_runs(module: nn.Module, kind: type[nn.Module]) -> bool:
    hooks = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks
    return getattr(module.forward, "__func__", None) is kind.forward and not hooks


def _forward(workload: Workload, network: Network, state: State, x: torch.Tensor) -> Any:
    # With copies of the buffers, so that whatever the module does to them is discarded.
    tensors = {name: buffer.clone() for name, buffer in network.module.named_buffers()} | state
    return torch.func.functional_call(network.module, tensors, (workload.inputs(x[None]),))
