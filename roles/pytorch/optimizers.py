"""SGD and Adam. torch.optim computes the same, but its first use imports the compiler stack,
which adds seconds to a worker's start."""

from collections.abc import Sequence
from typing import Protocol

import torch


class Optimizer(Protocol):
    def step(self) -> object: ...


class SGD:
    def __init__(
        self, parameters: Sequence[torch.Tensor], rate: float, momentum: float, decay: float
    ) -> None:
        self._parameters = parameters
        self._rate, self._momentum, self._decay = rate, momentum, decay
        self._velocities = [torch.zeros_like(p) if momentum else None for p in parameters]

    @torch.no_grad()
    def step(self) -> None:
        for parameter, velocity in zip(self._parameters, self._velocities, strict=True):
            if (move := parameter.grad) is None:
                continue
            if self._decay:
                move = move.add(parameter, alpha=self._decay)
            if velocity is not None:
                move = velocity.mul_(self._momentum).add_(move)
            parameter.add_(move, alpha=-self._rate)


class Adam:
    """With decoupled weight decay (AdamW)."""

    BETA1, BETA2, EPSILON = 0.9, 0.999, 1e-8

    def __init__(self, parameters: Sequence[torch.Tensor], rate: float, decay: float) -> None:
        self._parameters = parameters
        self._rate, self._decay = rate, decay
        self._steps = [0] * len(parameters)
        # In half precision the squares and epsilon would underflow.
        wide = [torch.promote_types(p.dtype, torch.float32) for p in parameters]
        self._first = [torch.zeros_like(p, dtype=w) for p, w in zip(parameters, wide, strict=True)]
        self._second = [torch.zeros_like(first) for first in self._first]

    @torch.no_grad()
    def step(self) -> None:
        for index, parameter in enumerate(self._parameters):
            if parameter.grad is None:
                continue
            first, second = self._first[index], self._second[index]
            gradient = parameter.grad.to_dense().to(first.dtype)
            self._steps[index] += 1
            if self._decay:
                parameter.mul_(1 - self._rate * self._decay)
            first.lerp_(gradient, 1 - self.BETA1)
            second.mul_(self.BETA2).addcmul_(gradient, gradient, value=1 - self.BETA2)
            correction = (1 - self.BETA2 ** self._steps[index]) ** 0.5
            rate = self._rate * correction / (1 - self.BETA1 ** self._steps[index])
            parameter.addcdiv_(first, second.sqrt().add_(self.EPSILON * correction), value=-rate)
