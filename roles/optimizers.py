"""torch.optim's SGD and AdamW, through its functional interface. Only their state is kept here.

Its classes import torch's compiler on first use, which costs each worker 1.7 s of CPU and 70 MiB
(torch 2.13), and the demo a fifth more CPU. The functions do not.
"""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

from fedjury.roles.settings import Settings


class Optimizer(Protocol):
    def step(self) -> object: ...


class SGD:
    def __init__(self, parameters: Sequence[torch.Tensor], settings: Settings) -> None:
        self._settings = settings
        self._velocity = {p: torch.zeros_like(p) if settings.momentum else None for p in parameters}

    @torch.no_grad()
    def step(self) -> None:
        gradients = {p: p.grad.to_dense() for p in self._velocity if p.grad is not None}
        sgd(
            list(gradients),
            list(gradients.values()),
            [self._velocity[p] for p in gradients],
            foreach=False,
            lr=self._settings.learning_rate,
            momentum=self._settings.momentum,
            weight_decay=self._settings.weight_decay,
            dampening=0,
            nesterov=False,
            maximize=False,
        )


class AdamW:
    def __init__(self, parameters: Sequence[torch.Tensor], settings: Settings) -> None:
        self._settings = settings
        self._steps = {p: torch.tensor(0.0) for p in parameters}
        # In half precision the squares and epsilon would underflow.
        wide = {p: torch.promote_types(p.dtype, torch.float32) for p in parameters}
        self._means = {p: torch.zeros_like(p, dtype=wide[p]) for p in parameters}
        self._squares = {p: torch.zeros_like(p, dtype=wide[p]) for p in parameters}

    @torch.no_grad()
    def step(self) -> None:
        gradients = {p: p.grad.to_dense() for p in self._steps if p.grad is not None}
        adamw(
            list(gradients),
            [gradient.to(self._means[p].dtype) for p, gradient in gradients.items()],
            [self._means[p] for p in gradients],
            [self._squares[p] for p in gradients],
            [],
            [self._steps[p] for p in gradients],
            foreach=False,  # It would want the state in the parameter's own dtype.
            lr=self._settings.learning_rate,
            weight_decay=self._settings.weight_decay,
            beta1=0.9,
            beta2=0.999,
            eps=1e-8,
            amsgrad=False,
            maximize=False,
        )
