"""Each task's headline figure, and the constant answer that a model must beat."""

from types import SimpleNamespace

import numpy as np
import pytest
from sklearn.metrics import balanced_accuracy_score

from fedjury.protocol.tuning import PLAIN
from fedjury.protocol.work import Assess
from fedjury.roles.deployment.evaluate import evaluate
from fedjury.roles.deployment.predict import predict
from fedjury.scripts.reproductions.tcga import harrell
from tests.roles.sites import JOB, Sites, save_table
from tests.roles.workloads.test_segmenter import flat

X, NOISE = np.random.default_rng(0).normal(size=(2, 300))


def trained(tmp_path, name, settings, **columns):
    rows = zip(X, *columns.values(), strict=True)
    path = save_table(tmp_path / "table.csv", [("x", *columns), *rows])
    sites = Sites(tmp_path, [path], {"patient": False} | settings, name=name)
    sites.run(2)
    return sites, path, predict(sites.configs[0], JOB, sites.spec, sites.model, [path])


def measured(sites, path):
    request = Assess(JOB, sites.spec, (sites.model,), str(path), headlines=True)
    job = SimpleNamespace(id=JOB, workload=sites.spec, rounds=0)
    groups = evaluate(sites.configs[0], job, sites.model, PLAIN, path)
    return sites.workers[0].handle(request).headlines[0], groups


def test_a_regression_must_beat_the_median_of_skewed_values(tmp_path):
    y = np.exp(NOISE / 2) * 50
    sites, path, _ = trained(tmp_path, "regressor", {"label": "y"}, y=y)
    headline, _ = measured(sites, path)
    clipped = np.minimum(np.abs(y - np.median(y)), 4 * sites.spec.settings["label_spread"])
    assert headline.constant == pytest.approx(clipped.mean(), rel=1e-3)
    assert not headline.is_clear


def test_survival_goes_by_harrells_concordance(tmp_path):
    days, died = 100 * np.exp(NOISE - X), (np.arange(300) % 3 == 0).astype(int)
    settings = {"time": "days", "event": "died"}
    sites, path, rows = trained(tmp_path, "survival", settings, days=days, died=died)
    headline, [group] = measured(sites, path)
    exact = harrell(np.array([row["risk"] for row in rows]), days, died)
    assert (headline.value, headline.constant) == pytest.approx((exact, 0.5), abs=1e-4)
    assert headline.is_clear

    draws = np.random.default_rng(0).integers(0, 300, (100, 300))
    deviation = np.std([harrell(X[at], days[at], died[at]) for at in draws])
    found = group.figures["concordance"]
    assert found.high - found.value == pytest.approx(1.96 * deviation, rel=0.25)


def test_each_label_counts_alike_and_has_its_own_clinical_figures(tmp_path):
    truth = {"common": (X > 0).astype(int), "rare": (NOISE > 1.5).astype(int)}
    sites, path, rows = trained(tmp_path, "multilabel", {"labels": list(truth)}, **truth)
    headline, groups = measured(sites, path)
    each = [
        balanced_accuracy_score(y, [row[f"p({name})"] > 0.5 for row in rows])
        for name, y in truth.items()
    ]
    assert (headline.value, headline.constant) == pytest.approx((np.mean(each), 0.5))
    assert [g.name for g in groups] == ["common, all", "rare, all"]
    rates = [g.figures["sensitivity"].value + g.figures["specificity"].value for g in groups]
    assert np.array(rates) / 2 == pytest.approx(each)


def test_a_segmenter_must_beat_marking_every_pixel(tmp_path):
    path = flat(tmp_path / "data", 12)
    job = {"regions": {"core": 200, "box": 100}, "patch": 16, "min_test_examples": 1}
    sites = Sites(tmp_path, [path], job, name="segmenter")
    headline, [group] = measured(sites, path)
    masks = [example.y for example in sites.workers[0].workspace.workload(sites.spec).data(path)]
    all_box = np.mean([2 * 40 / (40 + mask.size) / 2 for mask in masks])
    assert headline.constant == pytest.approx(all_box, abs=0.001)
    regions = [group.figures[f"dice of {name}"].value for name in ("core", "box")]
    assert np.mean(regions) == pytest.approx(headline.value, abs=0.001)
