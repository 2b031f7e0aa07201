"""A model that is only there to be moved, hashed and averaged."""

import random

import torch

TENSORS = 10
STRIDE = 1024


class DummyModel(torch.nn.Module):
    """Drifts whenever its weights are read, so that no two updates are the same file."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.weights = torch.nn.ParameterList(
            torch.rand(size // 4 // TENSORS) for _ in range(TENSORS)
        )
        self.register_state_dict_pre_hook(_drift)  # type: ignore[no-untyped-call]

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """Costs next to nothing, so that a round's tests show what building their models costs."""
        out: torch.Tensor = x * self.weights[0][0]
        return out


def _drift(module: DummyModel, prefix: str, keep_vars: bool) -> None:
    for values in module.weights:
        # Every site seeds torch alike, so the step comes from elsewhere.
        values.detach()[::STRIDE] += random.SystemRandom().uniform(0.001, 0.002)
