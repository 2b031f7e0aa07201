from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from fedjury.protocol.codec import digest, encode
from fedjury.protocol.crypto import merkle
from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.job import Rule
from fedjury.protocol.work import CheckData
from fedjury.roles import progress
from fedjury.roles.aggregator import inspect
from fedjury.roles.data import additions
from fedjury.roles.data.examples import content_of
from fedjury.roles.runtime.workspace import Workspace
from fedjury.roles.worker import Worker
from tests.roles.sites import AWKWARD, JOB, Sites


def test_an_awkward_model_is_averaged_rightly(tmp_path, paths):
    sites = Sites(tmp_path, paths[:2], workload=AWKWARD)
    trained = sites.run(3)
    averaged, (one, other) = sites.tensors(), (sites.tensors(t.model) for t in trained)
    assert "first.weight" in averaged
    assert "second.weight" not in averaged
    share = trained[0].examples / (trained[0].examples + trained[1].examples)
    for name in ("first.weight", "gain", "turned", "stem.1.running_var"):
        expected = one[name].double() * share + other[name].double() * (1 - share)
        torch.testing.assert_close(averaged[name], expected.to(one[name].dtype))
    assert averaged["stem.1.num_batches_tracked"] > 40
    assert (averaged["mask"].tolist(), averaged["flag"].item()) == ([0, -np.inf], True)
    assert sites.quality() > 0.85


def test_frozen_and_local_tensors_are_not_sent(tmp_path, paths):
    sites = Sites(tmp_path, paths[:2], {"frozen": ["stem.*"], "local": ["head.*"]}, AWKWARD)
    trained = sites.run(4)
    for model in (trained[0].model, sites.model):
        assert not [name for name in sites.tensors(model) if name.startswith(("stem", "head"))]
    restarted = Worker(sites.configs[0]).handle(sites.testing())
    assert restarted == sites.workers[0].handle(sites.testing())
    assert sites.quality() > 0.4


def test_fedprox_shortens_the_step(tmp_path, paths):
    def step(mu):
        sites = Sites(
            tmp_path, paths[:1], {"optimizer": "sgd", "proximal": mu, "learning_rate": 0.05}
        )
        return inspect(sites.models, sites.model, sites.run()[0].model).step

    assert step(5.0) < step(0.0) / 3


def test_a_data_version_follows_the_data_and_proves_its_examples(tmp_path, paths):
    sites = Sites(tmp_path, paths[:1])
    before = sites.run()[0].data
    site = Workspace(sites.configs[0])
    old = [content_of(example) for example in site.workload(sites.spec).read(paths[0])]
    data = dict(np.load(paths[0]))
    np.savez(paths[0], x=data["x"][1:], y=data["y"][1:])
    after = sites.run()[0].data
    assert (before.examples, after.examples) == (200, 199)
    assert merkle.verify(before.root, 200, old[0], site.versions.prove(before.root, old[0]))
    assert site.versions.prove(after.root, old[0]) is None
    assert site.versions.changes(before.root, old[1:]) == (0, 1)


def test_added_data_is_learnt_from_once_and_for_as_long_as_it_exists(tmp_path, paths, monkeypatch):
    sites, grown = Sites(tmp_path, paths[:1]), tmp_path / "grown.npz"
    before = sites.run()[0]
    old, new = np.load(paths[0]), np.load(paths[1])
    np.savez(grown, **{k: np.concatenate([old[k][:30], new[k][:50]]) for k in "xy"})
    for path in (grown, grown, paths[0]):
        additions.add(Path(sites.configs[0].state), sites.spec, JOB, [path])
    after = sites.run()[0]
    assert after.data.examples == 250
    assert after.examples > before.examples
    grown.unlink()
    told = []
    monkeypatch.setattr(progress.log, "warning", lambda text, path: told.append(path))
    assert sites.run()[0].data == sites.run()[0].data == before.data
    assert told == [grown]


def test_added_data_belongs_to_one_retraining_and_its_heirs(tmp_path, paths):
    sites = Sites(tmp_path, paths[:1])
    worker, (child, heir, sibling) = sites.workers[0], (bytes([n]) * 32 for n in (1, 2, 3))

    def sizes():
        jobs = JOB, child, heir, sibling
        return [len(worker.workspace.load(sites.spec, job).data.y) for job in jobs]

    worker.handle(CheckData(child, sites.spec, JOB, added=(str(paths[1]),)))
    worker.handle(CheckData(heir, sites.spec, child))
    worker.handle(CheckData(sibling, sites.spec, JOB))
    assert sizes() == [200, 400, 400, 200]

    released = Path(sites.configs[0].state) / "additions" / digest("additions", sites.spec).hex()
    released.write_bytes(encode({"format": 1, "paths": [bytes(paths[1])]}))
    assert sizes() == [400] * 4


@pytest.mark.parametrize("save", [save_file, torch.save])
def test_starting_weights_keep_all_but_a_head_for_other_classes(tmp_path, paths, save):
    file = tmp_path / ("w.safetensors" if save is save_file else "w.pt")
    body = {"dense1.weight": torch.rand(256, 64), "dense1.bias": torch.rand(256)}
    save(body | {"head.weight": torch.rand(1000, 256), "head.bias": torch.rand(1000)}, file)
    sites = Sites(tmp_path, paths[:1], weights=str(file))
    assert torch.equal(sites.tensors()["dense1.weight"], body["dense1.weight"])
    assert file.name.encode() not in encode(sites.spec)
    body["dense1.bias"][7] = torch.nan
    save(sites.tensors() | body, file)
    with pytest.raises(FedjuryError, match=r"dense1.bias' holds NaN"):
        Sites(tmp_path, paths[:1], weights=str(file))
    with pytest.raises(FedjuryError, match=r"dense1.weight.*has the shape"):
        Sites(tmp_path, paths[:1], {"hidden": [32]}, weights=str(file))
    save(sites.tensors() | {"dense2.bias": torch.rand(256)}, file)
    with pytest.raises(FedjuryError, match=r"has no tensor 'dense2.bias'"):
        Sites(tmp_path, paths[:1], weights=str(file))
    file.write_text("not weights")
    with pytest.raises(FedjuryError, match="not a plain set of tensors"):
        Sites(tmp_path, paths[:1], weights=str(file))


def test_a_new_job_starts_from_an_old_jobs_model(tmp_path, paths):
    old = Sites(tmp_path, paths[:2], {"frozen": ["dense1.bias"]})
    old.run(2, Rule("adam", 1))
    new = Sites(tmp_path, paths[:2], old.spec.settings, start=old.model)
    assert new.spec == old.spec
    assert new.quality(1) == old.quality(1)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"lr": 0.1}, "no setting 'lr'.*learning_rate"),
        ({"epochs": "two"}, "epochs"),
        ({"model": "cnn"}, "needs images"),
        ({"model": "vgg"}, "no model 'vgg'"),
        ({"frozen": ["body.*"]}, "no tensor matches 'body"),
        ({"frozen": ["*"]}, "no parameter to share"),
        ({"center": [1, 2]}, "must each hold one number"),
        ({"classes": ["a", "a"]}, "same name"),
        ({"test_fraction": 0.6, "final_fraction": 0.6}, "more than 1"),
    ],
)
def test_a_mistake_in_the_settings_is_named(tmp_path, paths, settings, message):
    with pytest.raises(FedjuryError, match=message):
        Sites(tmp_path, paths[:1], settings)
