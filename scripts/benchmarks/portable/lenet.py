"""LeNet for 28x28 images, and the loop that tests it, as PyTorch's tutorials write them."""

from collections.abc import Iterable, Sequence

import torch
from torch import nn

Batches = Iterable[Sequence[torch.Tensor]]
TEST_BATCH = 256


class _TunedPool(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if x.requires_grad:
            return nn.functional.max_pool2d(x, 2)
        rows = torch.maximum(x[:, :, ::2], x[:, :, 1::2])
        return torch.maximum(rows[..., ::2], rows[..., 1::2])


def lenet(tuned: bool = False) -> nn.Sequential:
    """Computes what the classifier's "cnn" does; if tuned, in the same way too."""

    def block(channels: int, filters: int) -> list[nn.Module]:
        rest = [_TunedPool(), nn.ReLU()] if tuned else [nn.ReLU(), nn.MaxPool2d(2)]
        return [nn.Conv2d(channels, filters, 5), *rest]

    dense = [nn.Linear(256, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10)]
    return nn.Sequential(*block(1, 6), *block(6, 16), nn.Flatten(), *dense)


@torch.no_grad()
def evaluate(model: nn.Module, batches: Batches, device: str = "cpu") -> tuple[int, float]:
    """The correct answers and the summed loss."""
    model.eval()
    correct, loss = 0, 0.0
    for x, y in batches:
        outputs, labels = model(x.to(device)), y.to(device)
        correct += int((outputs.argmax(1) == labels).sum())
        loss += float(nn.functional.cross_entropy(outputs, labels, reduction="sum"))
    return correct, loss
