"""Ways for a trainer to do harm. Label flipping, which the demo uses, is in `sites`."""

import numpy as np

from fedjury.roles.adversary import Adversary, Coalition, HookContext, Tensors


def _steps(base: Tensors, trained: Tensors) -> Tensors:
    """How training moved each real tensor. Counters have no direction, so they stay as trained."""
    return {name: new - base[name] for name, new in trained.items() if new.dtype.kind == "f"}


class Scaler(Adversary):
    """Multiplies its honest step, so as to outweigh the others'."""

    def __init__(self, coalition: Coalition | None = None, factor: float = 10.0) -> None:
        super().__init__(coalition)
        self.factor = factor

    def update(self, context: HookContext, base: Tensors, trained: Tensors) -> Tensors:
        steps = _steps(base, trained)
        return trained | {name: base[name] + self.factor * step for name, step in steps.items()}


class SignFlipper(Scaler):
    """Steps the other way, `factor` times as far."""

    def __init__(self, coalition: Coalition | None = None, factor: float = 1.0) -> None:
        super().__init__(coalition, -factor)


class NoisyTrainer(Adversary):
    """Replaces its step by Gaussian noise, `factor` times as long in each tensor."""

    def __init__(self, coalition: Coalition | None = None, factor: float = 2.0) -> None:
        super().__init__(coalition)
        self.factor = factor

    def update(self, context: HookContext, base: Tensors, trained: Tensors) -> Tensors:
        random, noisy = self.random(context), dict(trained)
        for name, step in _steps(base, trained).items():
            deviation = self.factor * np.sqrt(np.mean(np.square(step, dtype=np.float64)))
            noisy[name] = base[name] + deviation * random.standard_normal(step.shape)
        return noisy


class FreeRider(Adversary):
    """Returns the global model unchanged."""

    def update(self, context: HookContext, base: Tensors, trained: Tensors) -> Tensors:
        return base


class SizeInflater(Adversary):
    """Trains honestly, and claims `factor` times its examples."""

    def __init__(self, coalition: Coalition | None = None, factor: float = 1e6) -> None:
        super().__init__(coalition)
        self.factor = factor

    def claimed_size(self, context: HookContext, examples: int) -> int:
        return int(min(max(examples * self.factor, 0), 2**53))
