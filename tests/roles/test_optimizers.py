import pytest
import torch

from fedjury.roles.optimizers import SGD, AdamW
from fedjury.roles.workload import Settings


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (SGD, lambda p: torch.optim.SGD(p, 0.1, 0.9, 0, 0.01)),
        (AdamW, lambda p: torch.optim.AdamW(p, 0.1, weight_decay=0.01)),
    ],
)
def test_the_optimizers_match_torchs(ours, theirs):
    one, other = (torch.nn.Parameter(torch.arange(5.0)) for _ in range(2))
    settings = Settings(learning_rate=0.1, momentum=0.9, weight_decay=0.01)
    for parameter, optimizer in ((one, ours([one], settings)), (other, theirs([other]))):
        for _ in range(20):
            parameter.grad = parameter.detach().cos()
            optimizer.step()
    assert torch.equal(one, other)


def test_adam_takes_a_whole_step_on_a_tiny_half_precision_gradient():
    parameter, unused = (torch.nn.Parameter(torch.zeros(2, dtype=torch.float16)) for _ in range(2))
    parameter.grad = torch.tensor([1e-5, 0], dtype=torch.float16)
    AdamW([parameter, unused], Settings(learning_rate=0.1)).step()
    assert parameter.tolist() + unused.tolist() == pytest.approx([-0.1, 0, 0, 0], abs=1e-3)
