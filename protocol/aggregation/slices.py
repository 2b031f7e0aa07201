"""An average that no site needs all the updates for.

Each panel averages its own, and cuts that into a slice for each panel. Each panel merges its slice
of all the averages, and the merged slices are joined. A slice is a model file with a flat part of
every tensor. Every step works element by element, so the number of slices changes no bit.
"""

from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from fedjury.protocol.aggregation.averaging import Parts, combined, weighted_mean
from fedjury.protocol.tensors import Array, Computed, Layout, Model, Tensor


def _span(tensor: Tensor, index: int, count: int) -> range:
    return range(tensor.size * index // count, tensor.size * (index + 1) // count)


def _pooled(tensor: Tensor) -> bool:
    """A median of medians would fall to one panel's majority, so buffers stay apart."""
    return tensor.kind != "buffer"


def panel_slice(parts: Parts, index: int, count: int) -> Model:
    """One of `count` slices of a panel's mean. Its tensors' names begin with a row number."""
    sources: dict[Tensor, tuple[Parts, Tensor, int]] = {}
    for tensor in parts[0][0].layout:
        span = _span(tensor, index, count)
        rows = [parts] if _pooled(tensor) else [[(model, 1)] for model, _ in parts]
        for number, row in enumerate(rows):
            cut = replace(tensor, name=f"{number}:{tensor.name}", shape=(len(span),))
            sources[cut] = row, tensor, span.start

    def read(cut: Tensor, start: int, stop: int) -> Array:
        row, tensor, offset = sources[cut]
        return weighted_mean(row, tensor, offset + start, offset + stop)

    return Computed(Layout(sources), read)


def merged(slices: Sequence[tuple[Model, Sequence[int]]]) -> Model:
    """The same slice from each panel, with the weights of that panel's updates."""
    firsts = (t for t in slices[0][0].layout if t.name.startswith("0:"))
    layout = Layout(replace(tensor, name=tensor.name[2:]) for tensor in firsts)

    def row(model: Model, number: int) -> Model:
        cuts = model.layout.tensors
        return Computed(layout, lambda t, *span: model.read(cuts[f"{number}:{t.name}"], *span))

    means = [(row(model, 0), sum(weights)) for model, weights in slices]
    apart = [(row(model, n), weight) for model, own in slices for n, weight in enumerate(own)]
    return Computed(layout, lambda t, *span: combined(means if _pooled(t) else apart, t, *span))


def joined(layout: Layout, slices: Sequence[Model]) -> Model:
    """The mean of all the updates, which have this layout."""

    def read(tensor: Tensor, start: int, stop: int) -> Array:
        pieces = []
        for index, model in enumerate(slices):
            span = _span(tensor, index, len(slices))
            if wanted := range(max(start, span.start), min(stop, span.stop)):
                cut = model.layout.tensors[tensor.name]
                pieces.append(model.read(cut, wanted.start - span.start, wanted.stop - span.start))
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)

    return Computed(layout, read)


def by_panels(panels: Sequence[Parts]) -> Model:
    """What those steps give, at a site that has every update. No panel is empty."""
    slices = [(panel_slice(parts, 0, 1), [weight for _, weight in parts]) for parts in panels]
    return joined(panels[0][0][0].layout, [merged(slices)])
