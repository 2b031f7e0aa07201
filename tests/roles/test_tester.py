import logging
from pathlib import Path

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from fedjury.node.harness.task_cache import TaskCache
from fedjury.protocol.evidence import Task
from fedjury.protocol.work import Assess
from fedjury.roles.adversary import Adversary
from fedjury.roles.aggregator import aggregate
from fedjury.roles.data import additions
from fedjury.roles.pytorch import evaluator, task_models
from fedjury.roles.worker import Worker
from tests.roles import awkward
from tests.roles.sites import JOB, MEAN, Sites, digit_files, digits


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
    losses = torch.nn.functional.cross_entropy(logits, torch.tensor(y[300:400]), reduction="none")
    assert tally.details.spreads[1] / 1024**2 == pytest.approx(100 * losses.var().item(), rel=1e-3)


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
        additions.add(Path(sites.configs[0].state), sites.spec, JOB, [path])
    assert sites.run()[0].data.examples == 1000 + 900 + 300
