"""The items of a learner's data set. They stay in it until needed, and may differ in shape."""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from hashlib import sha256
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.data import Dataset

from fedjury.protocol.errors import PermanentError
from fedjury.protocol.tensors import Array
from fedjury.roles.data.examples import Example, Reference


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """The three generators that a user's code draws from. Afterwards they go on as before."""
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])


def _array(value: Any) -> Array:
    array = np.asarray(value.detach().cpu() if isinstance(value, torch.Tensor) else value)
    if array.dtype.kind not in "biuf":
        raise PermanentError(
            f"the learner's examples hold a {type(value).__name__}; "
            "have `data` or `example` turn it into numbers"
        )
    return array


def fetch(reference: Reference, draw: int = 0) -> Example:
    """With arrays for its tensors. The same `draw` gives the same augmentation."""
    with seeded(2 * reference.index + draw):
        own = reference.example(reference.data[reference.index])
    return own._replace(x=tree_map(_array, own.x), y=tree_map(_array, own.y))


def hash_of(arrays: Any) -> bytes:
    parts = (f"{a.dtype}{a.shape}".encode() + a.tobytes() for a in tree_leaves(arrays))
    return sha256(b"".join(parts)).digest()


def stacked(references: Sequence[Reference] | Array, most_values: int) -> tuple[int, Any, Any]:
    """As many of the first as have one shape: their number, inputs and targets."""
    pairs: list[tuple[Any, Any]] = []
    for reference in references:
        arrays = tree_leaves(pair := fetch(reference)[:2])
        if pairs and [a.shape for a in arrays] != [a.shape for a in tree_leaves(pairs[0])]:
            break
        pairs.append(pair)
        if len(pairs) * sum(a.size for a in arrays) >= most_values:
            break
    x, y = tree_map(lambda *alike: np.stack(alike), *pairs)
    return len(pairs), x, y


class Items(Dataset[Any]):
    """Some items, as their data sets give them; but for new `labels`, by place."""

    def __init__(self, references: Array, labels: dict[int, int]) -> None:
        self._references, self._labels = references, labels

    def __len__(self) -> int:
        return len(self._references)

    def __getitem__(self, index: int) -> Any:
        reference = self._references[index]
        item = reference.data[reference.index]
        if (label := self._labels.get(int(index))) is None:
            return item
        x, y = item
        return x, y * 0 + label  # Of the same type.


def subset(references: Array, labels: dict[int, int]) -> Dataset[Any]:
    """The user's own data set, with its attributes, if these are all of it."""
    own: Any = references[0].data
    whole = len(own) == len(references) and all(r.data is own for r in references)
    chosen: Dataset[Any] = own if whole and not labels else Items(references, labels)
    return chosen
