"""Running a workload on each example by itself, so that none can change another's result.

Under `torch.vmap` the workload's `inputs`, model and `loss` each see a batch of one. So even one
that would couple the examples of a batch, such as by their mean, cannot.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from fedjury.protocol.tensors import Array
from fedjury.roles.privacy import convolutions
from fedjury.roles.privacy.convolutions import only_runs
from fedjury.roles.privacy.gate import CHUNK_VALUES, FACTORED_CHUNK_EXAMPLES, Factored
from fedjury.roles.pytorch.network import Network, to_device
from fedjury.roles.workload import Workload

State = dict[str, torch.Tensor]


def trainable(network: Network) -> State:
    return {name: p for name, p in network.module.named_parameters() if p.requires_grad}


def layers(module: nn.Module) -> dict[str, nn.Module]:
    """Those that the module does nothing but run in turn; none, if it may do more."""
    plain = isinstance(module, nn.Sequential) and only_runs(module, nn.Sequential)
    children = dict(module.named_children())  # It lists a layer that is used twice only once.
    return children if plain and len(children) == len(module._modules) else {}


def gradients(workload: Workload, network: Network, x: Array, y: Array) -> torch.Tensor:
    """A row for each example: its loss's gradient, over `trainable` end to end."""

    def loss(parameters: State, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        outputs = _forward(network.module, parameters, workload.inputs(x[None]))
        return workload.loss(outputs, y[None])

    parameters = {name: p.detach() for name, p in trainable(network).items()}
    each = torch.vmap(torch.func.grad(loss), (None, 0, 0), randomness="different")
    found = each(parameters, *on_device(network, x, y))
    return torch.cat([gradient.reshape(len(x), -1) for gradient in found.values()], 1)


def factored_gradients(workload: Workload, network: Network, x: Array, y: Array) -> Factored:
    """The same, if all that trains is leading convolutions, and linear `layers` of one vector each.

    Raises RuntimeError.
    """
    chain = list(layers(network.module).values())
    first = convolutions.leading(chain)
    linear = [m for m in chain if isinstance(m, nn.Linear) and only_runs(m, nn.Linear)]
    owned = [p for m in (*first, *linear) for p in m.parameters() if p.requires_grad]
    if [*map(id, owned)] != [*map(id, trainable(network).values())]:
        raise RuntimeError("not only linear layers and leading convolutions train")
    if sum(p.requires_grad for m in chain for p in m.parameters()) > len(owned):
        raise RuntimeError("a layer's tensor is used elsewhere too")
    if list(network.module.buffers()):
        raise RuntimeError("a layer may keep something from one batch to the next")

    def loss(shifts: list[torch.Tensor], x: torch.Tensor, y: torch.Tensor) -> Any:
        values, seen = x[None] if first else workload.inputs(x[None]), list[torch.Tensor]()
        for layer in chain[len(first) :]:
            if layer in linear:
                seen.append(values.detach().reshape(layer.in_features))
                values = layer(values) + shifts[len(seen) - 1]
            else:
                values = layer(values)
        return workload.loss(values, y[None]), seen

    (values, labels), passes = on_device(network, x, y), list[convolutions.Pass]()
    if first:
        if not _are_images(values := _inputs(workload, values)):
            raise RuntimeError("an example is not one image")
        values, passes = convolutions.run(first, values[:, 0])
    # The gradient of a zero that is added to a layer's output is that of the output.
    shifts = [m.weight.new_zeros(len(x), m.out_features, requires_grad=True) for m in linear]
    losses, seen = torch.vmap(loss, randomness="different")(shifts, values, labels)
    wanted: list[Any] = [*(each.outputs for each in passes), *shifts]
    outputs = iter(torch.autograd.grad(losses.sum(), wanted))
    ones = torch.ones(len(x), 1, device=network.device)
    pairs = [(rows, ones) for each in passes for rows in each.rows(next(outputs))]
    if first and not sum((rows.sum() for rows, _ in pairs), values.sum()).isfinite():
        raise RuntimeError("a convolution may have spread a NaN to other examples")
    for layer, left, right in zip(linear, outputs, seen, strict=True):
        pairs += [
            (left, right if p.ndim > 1 else ones) for p in layer.parameters() if p.requires_grad
        ]
    return Factored([(left.float(), right.float()) for left, right in pairs])


def factored_chunk(network: Network, x: Array) -> int:
    """How many examples to give `factored_gradients`, which writes out a convolution's rows."""
    first = convolutions.leading(list(layers(network.module).values()))
    if not (width := sum(p.numel() for layer in first for p in layer.parameters())):
        return FACTORED_CHUNK_EXAMPLES
    return min(_images_at_once(x), max(1, CHUNK_VALUES // width))


def measurements(
    workload: Workload,
    network: Network,
    measure: Callable[[Any, torch.Tensor], torch.Tensor],
    x: Array,
    y: Array,
) -> torch.Tensor:
    """For each example, `measure` of its outputs and label, each as a batch of one."""
    module = network.module.eval()
    chain = list(layers(module).values())
    first = convolutions.leading(chain)

    def one(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return measure(_forward(module, {}, x if first else workload.inputs(x[None])), y[None])

    values, labels = on_device(network, x, y)
    with torch.no_grad():
        if first and _are_images(values := _inputs(workload, values)):
            parts = torch.split(values[:, 0], _images_at_once(x))
            values = torch.cat([convolutions.run(first, part)[0] for part in parts])[:, None]
            module = nn.Sequential(*chain[len(first) :])
        found: torch.Tensor = torch.vmap(one, randomness="different")(values, labels)
    return found


def on_device(network: Network, *arrays: Array) -> list[torch.Tensor]:
    return [to_device(array, network.device) for array in arrays]


def _inputs(workload: Workload, x: torch.Tensor) -> torch.Tensor:
    """For each example, a batch of one."""
    inputs: torch.Tensor = torch.vmap(workload.inputs, randomness="different")(x[:, None])
    return inputs


def _are_images(inputs: torch.Tensor) -> bool:
    """With an axis fewer, a convolution would take the examples for one image's channels."""
    return inputs.ndim == 5 and inputs.shape[1] == 1


def _images_at_once(x: Array) -> int:
    return max(1, convolutions.CHUNK_VALUES // math.prod(x.shape[1:]))


def _forward(module: nn.Module, state: State, inputs: Any) -> Any:
    # With copies of the buffers, so that whatever the module does to them is discarded.
    tensors = {name: buffer.clone() for name, buffer in module.named_buffers()} | state
    return torch.func.functional_call(module, tensors, (inputs,))
