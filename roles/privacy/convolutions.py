"""A model's first convolutions, run on many examples at once.

torch's own convolutions, pools and activations keep examples apart by their definition. So they
need no `torch.vmap`, under which they would lose the memory layout that makes them fast.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

import torch
from torch import nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from fedjury.roles.workloads.classifier.networks import MaxPool2d

APART = (nn.Conv2d, MaxPool2d, nn.MaxPool2d, nn.AvgPool2d, nn.ReLU, nn.ELU, nn.GELU, nn.Tanh)
CHUNK_VALUES = 1 << 17
"""Inputs of this size keep a small network's activations in the processor's cache."""


def only_runs(module: nn.Module, kind: type[nn.Module]) -> bool:
    hooks = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks
    return getattr(module.forward, "__func__", None) is kind.forward and not hooks


def leading(chain: Sequence[nn.Module]) -> list[nn.Module]:
    """The first layers, as far as they are known to keep examples apart."""

    def is_known(layer: nn.Module) -> bool:
        known = type(layer) in APART and only_runs(layer, type(layer))
        return known and not getattr(layer, "return_indices", False)

    return list(takewhile(is_known, chain)) if chain and type(chain[0]) is nn.Conv2d else []


@dataclass(frozen=True)
class Pass:
    """What went through a convolution that trains."""

    layer: nn.Conv2d
    inputs: torch.Tensor
    outputs: GradientEdge
    """Not the tensor, which the next layer may overwrite."""

    def rows(self, outputs: torch.Tensor) -> list[torch.Tensor]:
        """For each tensor that trains, each example's gradient, from that of the outputs."""
        layer, x = self.layer, self.inputs
        if any(padding := layer._reversed_padding_repeated_twice):
            x = nn.functional.pad(x, padding, layer.padding_mode.replace("zeros", "constant"))
        x = x.contiguous()
        for axis, (size, step, gap) in enumerate(
            zip(layer.kernel_size, layer.stride, layer.dilation, strict=True), 2
        ):
            x = x.unfold(axis, gap * (size - 1) + 1, step)[..., ::gap]
        outputs = torch.unflatten(outputs.contiguous().flatten(2), 1, (layer.groups, -1))
        patches = x.permute(0, 1, 4, 5, 2, 3).reshape(len(x), layer.groups, -1, outputs.shape[3])
        both = (layer.weight, outputs @ patches.mT), (layer.bias, outputs.sum(3))
        return [rows.flatten(1) for p, rows in both if p is not None and p.requires_grad]


def run(layers: Sequence[nn.Module], images: torch.Tensor) -> tuple[torch.Tensor, list[Pass]]:
    """`images` has the axes example, channel, row and column."""
    values, passes = images.clone(memory_format=torch.channels_last), []
    for layer in layers:
        inputs, values = values, layer(values)
        trains = values.requires_grad and any(p.requires_grad for p in layer.parameters())
        if trains and isinstance(layer, nn.Conv2d):
            passes.append(Pass(layer, inputs.detach(), get_gradient_edge(values)))
    return values.contiguous(), passes
