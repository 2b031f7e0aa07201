import logging
from pathlib import Path

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import save_file

from fedjury.node.harness.task_cache import TaskCache
from fedjury.protocol.codec import decode, encode
from fedjury.protocol.crypto import merkle
from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.evidence import Task
from fedjury.protocol.job import Rule
from fedjury.protocol.work import Assess, CheckData, Train
from fedjury.roles.adversary import Adversary
from fedjury.roles.aggregator import aggregate, inspect
from fedjury.roles.data import additions
from fedjury.roles.data.examples import content_of
from fedjury.roles.metrics import levelled_loss
from fedjury.roles.pytorch import evaluator, task_models
from fedjury.roles.pytorch.optimizers import SGD, AdamW
from fedjury.roles.runtime.workspace import Workspace
from fedjury.roles.worker import Worker
from fedjury.roles.workload import Settings
from tests.roles import awkward
from tests.roles.sites import JOB, MEAN, Sites, digit_files, digits

AWKWARD = f"{awkward.__file__}:Awkward"


@pytest.fixture
def paths(tmp_path):
    return digit_files(tmp_path, 4)


@pytest.mark.parametrize("rule", [MEAN, Rule("adam", 1)])
def test_sites_learn_digits_with_the_defaults(tmp_path, paths, rule):
    sites = Sites(tmp_path, paths)
    assert sites.quality() < 0.3
    sites.run(4, rule)
    assert sites.quality() > 0.9


def test_a_restarted_worker_repeats_itself(tmp_path, paths):
    sites = Sites(tmp_path, paths[:2], {"local": ["head.*"]}, AWKWARD)
    sites.run(2)
    request = decode(Train, encode(sites.training()))
    first = sites.workers[0].handle(request)
    torch.rand(5)
    assert Worker(sites.configs[0]).handle(request) == first
    assert [epoch.tally.examples > 0 for epoch in first.epochs] == [True] * 3
    assert len({epoch.model for epoch in first.epochs}) == 3
    assert first.epochs[-1].model == first.model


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
    for digest in (trained[0].model, sites.model):
        assert not [name for name in sites.tensors(digest) if name.startswith(("stem", "head"))]
    restarted = Worker(sites.configs[0]).handle(sites.testing())
    assert restarted == sites.workers[0].handle(sites.testing())
    assert sites.quality() > 0.4


def test_probes_reach_a_sites_own_layers_and_leave_no_trace(tmp_path, paths):
    sites = Sites(tmp_path, paths[:1], {"local": ["dense1.*", "head.weight"]})
    sites.run(2)
    tasks = [Task("probe", noise=10.0, noise_key=b"k"), Task("base")]
    probe, base = sites.workers[0].handle(sites.testing(tasks)).tallies
    assert probe.sums[0] < 0.35 * probe.examples
    assert (base,) == sites.workers[0].handle(sites.testing()).tallies
    assert base.sums[0] > 0.8 * base.examples


class Huge(Adversary):
    def update(self, context, base, trained):
        return {name: values + 9e5 for name, values in trained.items()}


@pytest.mark.parametrize("small", [task_models.SMALL, 0])
def test_task_models_are_the_means_they_name_even_beside_a_huge_update(
    tmp_path, paths, monkeypatch, small
):
    monkeypatch.setattr(task_models, "SMALL", small)
    sites = Sites(tmp_path, paths)
    sites.workers[3] = Worker(sites.configs[3], Huge())
    updates = {f"s{n}": w.handle(sites.training()).model for n, w in enumerate(sites.workers)}
    for everyone in ({"s0": 3, "s1": 1, "s2": 2, "s3": 900}, {"s0": 3, "s1": 1, "s2": 2}):
        without = [{k: w for k, w in everyone.items() if k != out} for out in everyone]
        tasks = [Task("global", weights=everyone), *(Task("loo", weights=w) for w in without)]
        tasks += [Task("solo", weights={"s1": 1}), Task("with", weights=everyone | {"s1": 5})]
        tallies = sites.workers[0].handle(sites.testing(tasks, updates)).tallies
        for task, tally in zip(tasks, tallies, strict=True):
            parts = [(updates[name], weight) for name, weight in task.weights.items()]
            exact = aggregate(sites.models, MEAN, sites.model, parts)
            (expected,) = sites.workers[0].handle(replace(sites.testing(), base=exact)).tallies
            if "s3" not in task.weights:
                assert tally.sums == pytest.approx(expected.sums, abs=2)
        cached = TaskCache(200_000).worker(sites.configs[0], Adversary())
        assert cached.handle(sites.testing(tasks, updates)).tallies == tallies


@pytest.mark.parametrize("kind", ["cnn", "awkward", "branching"])
def test_models_tested_together_get_the_same_tallies(tmp_path, monkeypatch, caplog, kind):
    x, y = digits()
    np.savez(
        tmp_path / "a.npz", x=x[:300].reshape(-1, 8, 8) if kind == "cnn" else x[:300], y=y[:300]
    )
    own = None if kind == "cnn" else f"{awkward.__file__}:{kind.title()}"
    settings = {"local": ["head.bias"]} if own else {"model": "cnn", "frozen": ["conv2.*"]}
    sites = Sites(tmp_path, [tmp_path / "a.npz"], settings, own)
    sites.run()
    request = sites.testing([Task("probe", noise=n / 5, noise_key=b"k") for n in range(5)])
    monkeypatch.setattr(evaluator, "group_size", lambda network: 1)
    alone = sites.workers[0].handle(request).tallies
    monkeypatch.setattr(evaluator, "group_size", lambda network: 3)
    with caplog.at_level(logging.INFO):
        together = sites.workers[0].handle(request).tallies
    assert ("one by one" in caplog.text) == (kind == "branching")
    assert len({tally.sums for tally in alone}) == 5
    assert np.allclose([t.sums for t in together], [t.sums for t in alone], atol=3)


def test_a_model_that_overflows_spoils_none_that_is_tested_beside_it(tmp_path):
    x, y = digits()
    np.savez(tmp_path / "a.npz", x=x[:300].reshape(-1, 8, 8), y=y[:300])
    sites = Sites(tmp_path, [tmp_path / "a.npz"], {"model": "cnn"})
    sites.run()
    sound, wild = (Task("probe", noise=noise, noise_key=b"k") for noise in (0.0, 1e38))
    beside, broken = sites.workers[0].handle(sites.testing([sound, wild])).tallies
    assert (beside,) == sites.workers[0].handle(sites.testing([sound])).tallies
    assert broken.sums[0] == 0 < beside.sums[0]


def test_a_tally_is_what_plain_torch_measures(tmp_path):
    x, y = digits()
    np.savez(tmp_path / "own.npz", x=x[:300], y=y[:300], x_test=x[300:400], y_test=y[300:400])
    sites = Sites(tmp_path, [tmp_path / "own.npz"], {"center": [0], "spread": [16]})
    sites.run()
    w = sites.tensors()
    hidden = torch.tensor(x[300:400] / 16).float() @ w["dense1.weight"].T + w["dense1.bias"]
    logits = hidden.relu() @ w["head.weight"].T + w["head.bias"]
    loss = torch.nn.functional.cross_entropy(logits, torch.tensor(y[300:400]))
    assert sites.quality(0) == (logits.argmax(1).numpy() == y[300:400]).mean()
    assert sites.quality(1) == pytest.approx(loss.item(), abs=2e-4)
    (tally,) = sites.workers[0].handle(sites.testing()).tallies
    assert tally.levelled == pytest.approx(levelled_loss(logits.numpy(), y[300:400]), abs=20)


def test_a_reports_data_tag_changes_with_the_data_and_not_with_a_restart(tmp_path, paths):
    sites = Sites(tmp_path, paths[:1])
    mark = sites.workers[0].handle(sites.testing()).data
    assert Worker(sites.configs[0]).handle(sites.testing()).data == mark
    paths[1].replace(paths[0])
    sites.workers[0].handle(sites.training())
    assert sites.workers[0].handle(sites.testing()).data != mark


def test_probes_run_from_harmless_to_ruinous(tmp_path, paths):
    sites = Sites(tmp_path, paths[:1])
    sites.run(2)
    tasks = [Task("probe", noise=noise, noise_key=b"k") for noise in (0.0, 0.002, 2.0, 1e38)]
    clean, faint, strong, broken = sites.workers[0].handle(sites.testing(tasks)).tallies
    assert faint.sums[0] == clean.sums[0] > strong.sums[0]
    assert broken.sums == (0, broken.examples * sites.spec.metrics[1].ceiling)


def test_a_task_may_use_fewer_examples_but_a_fair_sample_and_never_too_few(tmp_path):
    y = np.arange(2000) // 1000
    np.savez(tmp_path / "sorted.npz", x=np.arange(2000.0), y=y)
    sites = Sites(tmp_path, [tmp_path / "sorted.npz"], {"center": [-1e4], "spread": [1e4]})
    tasks = [Task("base", examples=most) for most in (0, 100, 1, 10**6)]
    every, some, least, capped = sites.workers[0].handle(sites.testing(tasks)).tallies
    assert (some.examples, least.examples, capped) == (100, 10, every)
    # The untrained model gives these near-equal inputs one answer, so this counts one class.
    assert 35 < some.sums[0] < 65


def test_probe_noise_is_standard_and_keyed():
    noise = task_models.noise(b"key", "w", 0, 60_000)
    assert (noise.mean(), noise.std()) == pytest.approx((0, 1), abs=0.02)
    for other in ((b"KEY", "w", 0, 60_000), (b"key", "v", 0, 60_000)):
        assert abs(np.corrcoef(noise, task_models.noise(*other))[0, 1]) < 0.02


def test_a_site_with_few_test_examples_reports_nothing(tmp_path):
    sites = Sites(tmp_path, digit_files(tmp_path, 1, each=20))
    assert sites.workers[0].handle(sites.testing()).tallies == ()
    assert [epoch.tally for epoch in sites.run()[0].epochs] == [None] * 3


def test_the_final_figure_comes_from_other_examples(tmp_path, paths):
    sites = Sites(tmp_path, paths[:1], {"final_fraction": 0.4})
    trained = sites.run()[0].examples
    (steering,), (final,) = (
        sites.workers[0].handle(sites.testing(final=last)).tallies for last in (False, True)
    )
    assert trained + steering.examples + final.examples == 200
    assert final.examples > steering.examples


def test_fedprox_shortens_the_step(tmp_path, paths):
    def step(mu):
        sites = Sites(
            tmp_path, paths[:1], {"optimizer": "sgd", "proximal": mu, "learning_rate": 0.05}
        )
        return inspect(sites.models, sites.model, sites.run()[0].model).step

    assert step(5.0) < step(0.0) / 3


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


class Cheat(Adversary):
    def training_labels(self, context, labels, classes):
        return (labels + 1) % classes

    def claimed_size(self, context, examples):
        return 10**9

    def test_subset(self, context, examples):
        return np.arange(3)


class Misshapen(Adversary):
    def update(self, context, base, trained):
        return trained | {"head.bias": np.zeros(11)}


def test_the_adversarys_hooks_take_effect(tmp_path, paths):
    sites = Sites(tmp_path, paths[:1])
    misshapen = Worker(sites.configs[0], Misshapen()).handle(sites.training()).model
    assert '"head.bias" has the shape [11]' in inspect(sites.models, sites.model, misshapen).refusal
    cheat = Worker(sites.configs[0], Cheat())
    trained = cheat.handle(sites.training())
    assert trained.examples == 10**9
    assert trained.epochs[-1].tally.sums[0] < 0.1 * trained.epochs[-1].tally.examples
    assert cheat.handle(sites.testing()).tallies[0].examples == 3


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


def test_assessing_leaves_out_what_was_seen(tmp_path, paths):
    sites = Sites(tmp_path, paths[:1])
    start, version = sites.model, sites.run(2)[0].data
    old, new = np.load(paths[0]), np.load(paths[1])
    np.savez(tmp_path / "grown.npz", **{k: np.concatenate([old[k], new[k][:50]]) for k in "xy"})
    request = Assess(JOB, sites.spec, (start, sites.model), str(tmp_path / "grown.npz"))
    assessed = sites.workers[0].handle(replace(request, since=(version.root,)))
    untrained, trained = assessed.measurements
    assert (trained.examples, trained.independent) == (50, 50)
    assert trained.sums[0] > 22 > untrained.sums[0]
    again = sites.workers[0].handle(replace(request, since=(assessed.version,)))
    assert again.measurements[0].examples == 0
    own = sites.workers[0].handle(replace(request, path="")).measurements[1]
    assert own.sums == sites.workers[0].handle(sites.testing()).tallies[0].sums


def test_look_alike_rows_of_a_coarse_table_are_new_examples(tmp_path):
    random = np.random.default_rng(0)

    def rows(name, count, before=None):
        x = random.integers(0, 2, (count, 5))
        arrays = {"x": x, "y": x[:, 0] ^ (random.random(count) < 0.08)}
        if before:
            arrays = {key: np.concatenate([np.load(before)[key], arrays[key]]) for key in "xy"}
        np.savez(tmp_path / name, **arrays)
        return tmp_path / name

    sites = Sites(tmp_path, [rows("own.npz", 1000)])
    since = (sites.run()[0].data.root,)
    for path, new in (
        (rows("other.npz", 900), 900),
        (rows("grown.npz", 300, tmp_path / "own.npz"), 300),
    ):
        request = Assess(JOB, sites.spec, (sites.model,), str(path), since)
        (window,) = sites.workers[0].handle(request).measurements
        assert window.examples == new
        assert window.sums[0] / new == pytest.approx(0.92, abs=0.05)
        additions.add(Path(sites.configs[0].state), sites.spec, path)
    assert sites.run()[0].data.examples == 1000 + 900 + 300


def test_local_tensors_stay_with_their_model_and_pass_to_a_retraining(tmp_path, paths):
    sites, child = Sites(tmp_path, paths[:1], {"local": ["head.*"]}), b"c" * 32
    sites.run(2)
    request = Assess(child, sites.spec, (sites.model,) * 2, jobs=(child, JOB))
    stranger, own = sites.workers[0].handle(request).measurements
    assert own.sums[1] < stranger.sums[1]
    sites.workers[0].handle(CheckData(child, sites.spec, parent=JOB))
    assert sites.workers[0].handle(request).measurements == (own, own)


def test_added_data_is_learnt_from_once_and_for_as_long_as_it_exists(tmp_path, paths):
    sites, grown = Sites(tmp_path, paths[:1]), tmp_path / "grown.npz"
    before = sites.run()[0]
    old, new = np.load(paths[0]), np.load(paths[1])
    np.savez(grown, **{k: np.concatenate([old[k][:30], new[k][:50]]) for k in "xy"})
    for path in (grown, grown, paths[0]):
        additions.add(Path(sites.configs[0].state), sites.spec, path)
    after = sites.run()[0]
    assert after.data.examples == 250
    assert after.examples > before.examples
    grown.unlink()
    assert sites.run()[0].data == before.data


def test_a_site_with_another_version_of_the_workload_refuses(tmp_path, paths):
    sites = Sites(tmp_path, paths[:1], workload=AWKWARD)
    source = Path(awkward.__file__).read_text()

    def check(name, text):
        (tmp_path / name).write_bytes(text.encode())
        config = replace(sites.configs[0], workloads={"own": f"{tmp_path / name}:Awkward"})
        return Worker(config).handle(CheckData(JOB, sites.spec))

    assert check("windows.py", source.replace("\n", "\r\n")).train_examples > 100
    with pytest.raises(FedjuryError, match="differs from the job's"):
        check("edited.py", source.replace("div_(16)", "div_(8)"))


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
        ({"classes": ["a", "A"]}, "same name"),
        ({"test_fraction": 0.6, "final_fraction": 0.6}, "more than 1"),
    ],
)
def test_a_mistake_in_the_settings_is_named(tmp_path, paths, settings, message):
    with pytest.raises(FedjuryError, match=message):
        Sites(tmp_path, paths[:1], settings)
