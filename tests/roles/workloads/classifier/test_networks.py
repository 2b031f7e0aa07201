import importlib.util

import numpy as np
import pytest
import torch

from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.evidence import Task
from fedjury.roles.pytorch import evaluator
from fedjury.roles.worker import Worker
from fedjury.roles.workloads.classifier import networks
from tests.roles.sites import JOB, Sites, digits

HAS_TIMM = importlib.util.find_spec("timm") is not None
with_timm = pytest.mark.skipif(not HAS_TIMM, reason="timm is an extra: pip install '.[timm]'")


@pytest.mark.parametrize("size", [(2, 2), (5, 8), (11, 7)])
def test_the_fast_pooling_is_torchs(size):
    x = torch.randn(3, 2, *size)
    assert torch.equal(networks.MaxPool2d(2)(x), torch.nn.functional.max_pool2d(x, 2))


@pytest.mark.parametrize("shape", [(1, 4, 4), (1, 15, 40), (3, 16, 17), (3, 33, 64)])
def test_the_cnn_fits_any_image(shape):
    assert networks.cnn(shape, 7)(torch.zeros(2, *shape)).shape == (2, 7)


@pytest.mark.parametrize("shape", [(1, 4, 4), (1, 28, 28), (3, 33, 64), (1, 170, 170)])
def test_cnns_side_by_side_give_what_each_gives_alone(shape):
    models, x = [networks.cnn(shape, 7) for _ in range(3)], torch.randn(13, *shape)
    states = {k: torch.stack([m.state_dict()[k] for m in models]) for k in models[0].state_dict()}
    alone = torch.stack([model(x) for model in models])
    assert torch.allclose(models[0].side_by_side(states, x), alone, atol=1e-5)


@pytest.mark.skipif(HAS_TIMM, reason="timm is installed")
def test_without_timm_the_remedy_is_named():
    with pytest.raises(FedjuryError, match="pip install"):
        networks.from_timm("resnet50", (3, 32, 32), 2)


@with_timm
@pytest.mark.parametrize("name", ["hf-hub:timm/resnet18.a1_in1k", "local-dir:.", "nonesuch"])
def test_a_job_cannot_make_timm_fetch_or_open_anything(name):
    with pytest.raises(FedjuryError, match="timm has no model"):
        networks.from_timm(name, (3, 32, 32), 2)


@with_timm
@pytest.mark.parametrize("name", ["ghostnet_100", "resnet50"])
def test_timm_models_train_and_average(tmp_path, name):
    x, y = digits()
    paths = [tmp_path / "a.npz", tmp_path / "b.npz"]
    for site, path in enumerate(paths):
        np.savez(path, x=np.kron(x[site:160:2].reshape(-1, 8, 8), np.ones((4, 4))), y=y[site:160:2])
    sites = Sites(tmp_path, paths, {"model": f"timm:{name}", "epochs": 1, "classes": 10})
    before = sites.tensors()
    sites.run()
    after = sites.tensors()
    assert after["bn1.num_batches_tracked"] >= 2
    assert not torch.equal(after["bn1.weight"], before["bn1.weight"])
    assert sites.workers[0].handle(sites.testing()).tallies[0].examples >= 10


@with_timm
@pytest.mark.parametrize("together", [1, 2])
def test_no_model_is_tested_with_anothers_cached_attention_biases(tmp_path, monkeypatch, together):
    x, y = digits()
    images = np.kron(x[:24].reshape(-1, 8, 8), np.ones((28, 28)))
    np.savez(tmp_path / "a.npz", x=images[:12], y=y[:12], x_test=images[12:], y_test=y[12:24])
    sites = Sites(tmp_path, [tmp_path / "a.npz"], {"model": "timm:levit_128s", "batch_size": 6})
    loaded = sites.workers[0].workspace.load(sites.spec, JOB)
    network, updates = loaded.network, {}
    # As timm makes it, the model's attention has no bearing on its outputs.
    for layer in network.module.modules():
        if isinstance(layer, torch.nn.BatchNorm1d | torch.nn.BatchNorm2d):
            layer.momentum = 1
            torch.nn.init.ones_(layer.weight)
    network.module(loaded.workload.inputs(torch.from_numpy(loaded.data.x[:12])))
    for trainer in "ab":
        for name, parameter in network.module.named_parameters():
            if name.endswith("attention_biases"):
                torch.nn.init.normal_(parameter, std=3)
        updates[trainer] = sites.models.put(network.view(network.layout))

    def losses(*trainers):
        request = sites.testing([Task("solo", weights={t: 1}) for t in trainers], updates)
        return [tally.sums[1] for tally in Worker(sites.configs[0]).handle(request).tallies]

    monkeypatch.setattr(evaluator, "group_size", lambda network: together)  # 2 as on a GPU.
    alone = losses("a") + losses("b")
    assert abs(alone[0] - alone[1]) > 100
    assert losses("a", "b") == pytest.approx(alone, abs=12)
