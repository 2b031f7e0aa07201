"""What trains on a backbone. The backbone is in no `state_dict`, so it is never stored or sent."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from fedjury.protocol.errors import PermanentError
from fedjury.roles.workloads.pretrained.backbone import Backbone

ADAPTED = ("query", "value", "q", "v", "q_lin", "v_lin", "q_proj", "v_proj")
"""Attention's queries and values, as in Hu et al., "LoRA" (2021)."""
AT_ONCE = 32


class Adapter(nn.Module):
    def __init__(self, layer: nn.Linear, rank: int) -> None:
        super().__init__()
        self.down = nn.Parameter(torch.randn(rank, layer.in_features) / layer.in_features**0.5)
        self.up = nn.Parameter(torch.zeros(layer.out_features, rank))

    def add(self, _: nn.Module, inputs: tuple[torch.Tensor], output: torch.Tensor) -> torch.Tensor:
        return output + inputs[0] @ self.down.T @ self.up.T


class Lora(nn.Module):
    """The backbone's features, centred and scaled, with a low-rank change to some of its layers."""

    def __init__(self, backbone: Backbone, rank: int, center: torch.Tensor, spread: float) -> None:
        super().__init__()
        self._backbone, self._center, self._spread = backbone, center, spread
        self.names = [
            name
            for name, layer in backbone.body.named_modules()
            if isinstance(layer, nn.Linear) and name.rpartition(".")[2] in ADAPTED
        ]
        if not self.names:
            raise PermanentError("the model has no attention layers to adapt; leave out `lora`")
        self.adapters = nn.ModuleList(
            Adapter(backbone.body.get_submodule(name), rank) for name in self.names
        )

    def pairs(self) -> list[tuple[str, Any]]:
        return list(zip(self.names, self.adapters, strict=True))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        with ExitStack() as hooks:  # Other jobs share the backbone.
            for name, adapter in self.pairs():
                layer = self._backbone.body.get_submodule(name)
                hooks.enter_context(layer.register_forward_hook(adapter.add))
            features = torch.cat(
                [self._backbone.features(part) for part in torch.split(x, AT_ONCE)]
            )
        return (features - self._center.to(x.device)) / self._spread
