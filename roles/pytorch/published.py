"""The update that a trainer publishes, once its adversary hook has seen it."""

import numpy as np

from fedjury.protocol.tensors import (
    LARGEST,
    STORAGE,
    Array,
    Layout,
    Model,
    Tensor,
    in_memory,
    numbers,
    rounded,
    whole,
)
from fedjury.roles.adversary import Adversary, HookContext


def _arrays(model: Model, layout: Layout) -> dict[str, Array]:
    return {t.name: numbers(whole(model, t), t.dtype).reshape(t.shape) for t in layout}


def published(adversary: Adversary, turn: HookContext, base: Model, trained: Model) -> Model:
    """The hook's tensors, each cast to the dtype that is due under its name."""
    # Left as it is, the hook changes nothing, and is not worth two copies of the model.
    if getattr(adversary.update, "__func__", None) is Adversary.update:
        return trained
    due = trained.layout
    tensors, stored = [], {}
    for name, values in adversary.update(turn, _arrays(base, due), _arrays(trained, due)).items():
        like = due.tensors.get(name, Tensor(name, "F32", ()))
        tensors.append(Tensor(name, like.dtype, np.shape(values), like.kind))
        flat = np.ravel(values)
        with np.errstate(all="ignore"):
            floating = like.dtype in LARGEST
            stored[name] = (
                rounded(flat, like.dtype) if floating else flat.astype(STORAGE[like.dtype])
            )
    return in_memory(Layout(tensors, due.rest), stored)
