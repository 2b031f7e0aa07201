"""Fixed features of images, on which a linear model does well.

Noise swamps features that must be learnt from few patients; these need no learning (Tramèr and
Boneh, "Differentially Private Learning Needs Better Features", 2021). They are the first order of
Mallat's scattering transform: the strength of edges, by direction, scale and place.
"""

import math
from collections.abc import Sequence

import torch
from torch import nn
from torch.nn import functional

DIRECTIONS, SIZE, FREQUENCY = 6, 5, 1.6
MAX_GRID = 8
MAX_SCALES = 3


def _morlet() -> torch.Tensor:
    """The real parts for each direction, then the imaginary ones."""
    offsets = torch.arange(SIZE) - SIZE // 2
    rows, columns = torch.meshgrid(offsets, offsets, indexing="ij")
    angles = torch.arange(DIRECTIONS)[:, None, None] * math.pi / DIRECTIONS
    phases = FREQUENCY * (columns * angles.cos() + rows * angles.sin())
    window = torch.exp(-(rows.square() + columns.square()) / 2)
    window /= window.sum()
    waves = torch.cat([phases.cos(), phases.sin()])
    return (window * (waves - (window * waves).sum((1, 2), keepdim=True)))[:, None]


def _halved(x: torch.Tensor, times: int) -> torch.Tensor:
    return functional.avg_pool2d(x, 2**times, ceil_mode=True)


class Wavelets(nn.Module):
    def __init__(self, shape: Sequence[int]) -> None:
        super().__init__()
        channels, *sides = shape
        self.halvings = max(0, math.ceil(math.log2(max(sides) / MAX_GRID)))
        self.scales = min(MAX_SCALES, max(1, self.halvings))
        cells = math.prod(math.ceil(side / 2**self.halvings) for side in sides)
        self.width = (self.scales * DIRECTIONS + channels) * cells
        self.filters = nn.Parameter(_morlet(), requires_grad=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        grey, by_scale = x.mean(1, keepdim=True), []
        for scale in range(self.scales):
            waves = torch.conv2d(functional.pad(grey, [SIZE // 2] * 4, "replicate"), self.filters)
            by_scale.append(_halved(torch.hypot(*waves.chunk(2, 1)), self.halvings - scale))
            grey = _halved(grey, 1)
        edges = torch.cat(by_scale, 1).sqrt()
        # What all images have in common would use up the length to which a gradient is clipped.
        edges = edges - edges.mean(1, keepdim=True)
        edges = (edges - edges.mean((2, 3), keepdim=True)).flatten(1)
        colours = _halved(x, self.halvings).flatten(1)
        return torch.cat([functional.layer_norm(edges, edges.shape[1:]), colours], 1)
