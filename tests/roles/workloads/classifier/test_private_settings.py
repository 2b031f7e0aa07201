"""A private job's settings come from the submitter's patients through the gate, or not at all."""

import random

import numpy as np
import pytest
from sklearn.datasets import load_breast_cancer

from fedjury.protocol.codec import encode
from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.privacy.accounting import DELTA, MAX_EPSILON, cost_of, delta
from fedjury.roles.data import census
from fedjury.roles.data.census import Census
from fedjury.roles.data.dictionary import Entry
from fedjury.roles.privacy.gate import Gate
from fedjury.roles.workloads.classifier.completion import complete
from fedjury.roles.workloads.classifier.settings import ClassifierSettings
from tests.roles.sites import digit_files, save_image, save_table
from tests.roles.workloads.classifier.test_tables import visits

COST = cost_of(4)


class Recorder(Gate):
    """Keeps each question's cost and exact answer. With `replies`, it gives those instead."""

    def __init__(self, seed=0, replies=None):
        super().__init__(random.Random(seed).randbytes)
        self.asked, self.replies, self._given = [], [], iter(replies or ())

    def _reply(self, exact, noisy, cost):
        self.asked.append((exact, cost))
        self.replies.append(next(self._given, noisy))
        return self.replies[-1].copy()

    def noisy_counts(self, cells, width, cost):
        exact = np.bincount(cells.ravel(), minlength=width) / cells.shape[1] ** 0.5
        return self._reply(exact, super().noisy_counts(cells, width, cost), cost)

    def noisy_rows(self, rows, cost):
        assert np.linalg.norm(rows, axis=1).max() <= 1 + 1e-6
        return self._reply(rows.sum(0), super().noisy_rows(rows, cost), cost)


def privately(path, gate=None, **settings):
    asking = Census(gate or Recorder(), COST)
    return complete(ClassifierSettings(**settings), path, asking), asking.spent


def wisconsin(path, rows):
    data = load_breast_cancer()
    cells = zip(data.data[rows].tolist(), data.target_names[data.target[rows]], strict=True)
    return save_table(path, [[*data.feature_names, "label"], *([*x, y] for x, y in cells)])


def test_a_third_of_the_wisconsin_table_is_scaled_well(tmp_path):
    path, x = wisconsin(tmp_path / "t.csv", slice(0, None, 3)), load_breast_cancer()
    settings, spent = privately(path, patient=False)
    values = x.data[:, [list(x.feature_names).index(name) for name in settings.columns]]
    scaled = (values - settings.center[:30]) / settings.spread[:30]
    assert settings.classes == ("benign", "malignant")
    assert np.median(np.abs(scaled.mean(0))) < 0.3
    assert 0.2 < np.quantile(scaled.std(0), 0.1) < np.quantile(scaled.std(0), 0.9) < 2
    assert spent < 0.4 * COST


def test_the_settings_follow_from_the_gates_replies_alone_and_all_are_charged(tmp_path):
    first = Recorder()
    one, spent = privately(wisconsin(tmp_path / "a.csv", slice(0, 250)), first, patient=False)
    second = Recorder(replies=first.replies)
    other, _ = privately(wisconsin(tmp_path / "b.csv", slice(0, 249)), second, patient=False)
    assert encode(one) == encode(other)
    assert spent == pytest.approx(sum(cost for _, cost in first.asked) + census.NAME_COST)
    moves = [
        np.linalg.norm(a - b) for (a, _), (b, _) in zip(first.asked, second.asked, strict=True)
    ]
    assert max(moves) == pytest.approx(1)


def test_a_patient_with_many_rows_counts_once(tmp_path):
    rows = visits(0, 1500)
    rows += [[n, "x", "X", 9000 + n, "only cigars", 0.02, "ill"] for n in range(400)]
    settings, _ = privately(
        save_table(tmp_path / "t.csv", rows), label="outcome", patient="patient"
    )
    assert settings.dictionary["smoker"].values == ("no", "yes", "*")
    assert settings.dictionary["marker"].center == pytest.approx(5000, abs=400)
    assert b"cigars" not in encode(settings)


def test_the_threshold_for_names_is_paid_for_at_every_epsilon():
    from scipy.stats import norm

    assert norm.sf(census.NAME_DEVIATIONS) <= census.NAME_DELTA
    for epsilon in np.geomspace(0.5, MAX_EPSILON, 30):
        assert delta(cost_of(epsilon) - census.NAME_COST, epsilon) + census.NAME_DELTA <= DELTA


def test_arrays_and_images_need_no_settings(tmp_path):
    settings, _ = privately(digit_files(tmp_path, 5, 400)[0])
    assert settings.classes == tuple("0123456789")
    assert settings.spread[0] == pytest.approx(8, rel=0.4)
    for n, pixels in enumerate(np.random.default_rng(0).normal(60, 10, (120, 12, 20))):
        save_image(tmp_path / f"scans/{'ab'[n % 2]}/{n}.png", np.uint8(pixels))
    settings, _ = privately(tmp_path / "scans")
    assert (settings.classes, settings.shape) == (("a", "b"), (1, 12, 20))
    assert settings.center[0] == pytest.approx(60, abs=10)


def test_too_few_patients_are_told_the_way_out_and_a_whole_dictionary_costs_nothing(tmp_path):
    path = save_table(tmp_path / "t.csv", visits(0, 45))
    given = {"label": "outcome", "patient": "patient"}
    with pytest.raises(FedjuryError, match=r"too few patients.*fedjury draft"):
        privately(path, **given)
    drafted = complete(ClassifierSettings(**given), path)
    given |= {"classes": drafted.classes, "dictionary": drafted.dictionary}
    assert privately(path, **given) == (drafted, 0)


def test_a_centre_without_data_submits_a_dictionary():
    dictionary = {"age": Entry(range=(0, 120)), "sex": Entry(values=("f", "m"))}
    settings, _ = privately(None, classes=2, patient=False, dictionary=dictionary)
    assert (settings.center, settings.spread) == ((60, 0, 0, 0), (20, 1, 1, 1))
