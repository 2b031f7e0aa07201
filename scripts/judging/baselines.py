"""What the jury is set beside, apart from the built-in mean, median and Krum."""

import math

import numpy as np

from fedjury.protocol import tensors
from fedjury.protocol.aggregation.averaging import Parts
from fedjury.protocol.codec import Value
from fedjury.protocol.messages import Message
from fedjury.protocol.rules import register
from fedjury.protocol.tensors import Model
from fedjury.roles.adversary import Adversary, HookContext


@register("average", "centred-clipping")
class CentredClipping(Value, frozen=True):
    """Karimireddy, He and Jaggi (2021), from the median, with the median distance as its radius."""

    iterations: int = 3

    def average(self, base: Model, parts: Parts) -> Model:
        layout = parts[0][0].layout
        points = np.array(
            [np.concatenate([tensors.whole(model, t) for t in layout]) for model, _ in parts], float
        )
        centre = np.median(points, axis=0)
        for _ in range(self.iterations):
            distances = np.maximum(np.linalg.norm(points - centre, axis=1), 1e-12)
            centre += (
                np.minimum(1, np.median(distances) / distances) @ (points - centre) / len(parts)
            )
        pieces = np.split(centre, np.cumsum([tensor.size for tensor in layout]))
        stored = {
            t.name: tensors.rounded(own, t.dtype) for t, own in zip(layout, pieces, strict=False)
        }
        return tensors.in_memory(layout, stored)


class Down(Adversary):
    """An honest site whose messages never arrive."""

    def delay(self, context: HookContext, peer: str, message: Message) -> float:
        return math.inf
