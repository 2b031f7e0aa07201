"""What a GPU would do, shown without one. The "meta" device copies tensors as a GPU does."""

import subprocess
import sys

import numpy as np
import torch
from torch import nn

from fedjury.roles.pytorch.network import Network, to_device


def sharing_a_buffer():
    module, table = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), torch.ones(3)
    for layer in module:
        layer.register_buffer("table", table)
    return module


def test_a_shared_buffer_stays_shared_on_another_device():
    here, there = (Network(sharing_a_buffer(), torch.device(name)) for name in ("cpu", "meta"))
    assert list(there.layout) == list(here.layout)
    assert there.ties["0.table"] == ["0.table", "1.table"]
    assert there.module[0].table.untyped_storage() is there.module[1].table.untyped_storage()


def test_float64_is_narrowed_for_mps_alone(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "to", lambda self, device: self)
    kinds = [to_device(np.ones(1), torch.device(name)).dtype for name in ("mps", "cuda", "cpu")]
    assert kinds == [torch.float32, torch.float64, torch.float64]


def test_choosing_cuda_asks_all_of_torch_to_be_deterministic():
    script = """
import os, types, torch
from fedjury.roles.pytorch.network import choose_device
torch.empty = lambda size, device: types.SimpleNamespace(device=torch.device(device))
choose_device("cuda")
assert torch.get_deterministic_debug_mode() == 1 and os.environ["CUBLAS_WORKSPACE_CONFIG"]
"""
    subprocess.run([sys.executable, "-c", script], check=True)
