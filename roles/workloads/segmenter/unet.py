"""A small U-Net (Ronneberger et al. 2015), for inputs of any size in two or three dimensions."""

import itertools
from collections.abc import Iterable

import torch
from torch import nn
from torch.nn.functional import interpolate

MARGIN = 16
"""Of context around a tile. It is a multiple of the strides."""


def _spatial(sides: Iterable[slice]) -> tuple[slice, ...]:
    return slice(None), slice(None), *sides


class UNet(nn.Module):
    """It has no normalisation, so that a pixel's answer depends on its surroundings alone."""

    def __init__(self, dimensions: int, width: int, outputs: int) -> None:
        super().__init__()
        conv = nn.Conv2d if dimensions == 2 else nn.Conv3d

        def block(before: int, after: int, stride: int = 1) -> nn.Module:
            first = conv(before, after, 3, stride, 1)
            return nn.Sequential(first, nn.LeakyReLU(), conv(after, after, 3, 1, 1), nn.LeakyReLU())

        a, b, c = width, 2 * width, 4 * width
        self.down = nn.ModuleList([block(1, a), block(a, b, 2), block(b, c, 2)])
        self.up = nn.ModuleList([block(c + b, b), block(b + a, a)])
        self.head = conv(a, outputs, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        skipped = []
        for block in self.down:
            skipped.append(x := block(x))
        for block, earlier in zip(self.up, skipped[-2::-1], strict=True):
            doubled = interpolate(x, scale_factor=2)[_spatial(map(slice, earlier.shape[2:]))]
            x = block(torch.cat([doubled, earlier], 1))
        logits: torch.Tensor = self.head(x)
        return logits

    def tiled(self, x: torch.Tensor, side: int) -> torch.Tensor:
        """Nearly the same outputs, with the memory that one tile takes."""
        outputs = x.new_empty(len(x), self.head.out_channels, *x.shape[2:])
        for corner in itertools.product(*(range(0, size, side) for size in x.shape[2:])):
            around = (slice(max(0, at - MARGIN), at + side + MARGIN) for at in corner)
            within = (slice(min(at, MARGIN), min(at, MARGIN) + side) for at in corner)
            place = (slice(at, at + side) for at in corner)
            outputs[_spatial(place)] = self(x[_spatial(around)])[_spatial(within)]
        return outputs
