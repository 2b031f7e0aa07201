import numpy as np
import pytest

from fedjury.protocol.work import CountClasses, Summarise
from fedjury.roles.data.examples import Dataset
from fedjury.roles.privacy.counts import held_out
from fedjury.roles.workloads.classifier import summary
from tests.roles.privacy.test_training import Recording
from tests.roles.sites import JOB, Sites, digit_files, digits

NO_NOISE = 1e30


def test_but_for_their_noise_the_counts_are_the_open_ones(tmp_path):
    sites = Sites(tmp_path, digit_files(tmp_path, 1, 600), {"epochs": 1, "model": "linear"})
    sites.run()
    worker, names = sites.workers[0], sites.spec.classes
    exact, private = (
        summary.figures(worker.handle(Summarise(JOB, sites.spec, sites.model, cost)).values, names)
        for cost in (0, NO_NOISE)
    )
    assert private.confusion == exact.confusion
    assert private.mean_auc == pytest.approx(exact.mean_auc, abs=0.02)
    trained_on = worker.handle(CountClasses(JOB, sites.spec, NO_NOISE)).values
    assert [*np.add(trained_on, np.sum(exact.confusion, 1))] == [*np.bincount(digits()[1][:600])]


def test_the_figures_are_one_release_in_which_a_patient_has_length_one(tmp_path):
    x, y = digits()
    np.savez(tmp_path / "one.npz", x=x[:50], y=y[:50], x_test=x[50:51], y_test=y[50:51])
    sites = Sites(tmp_path, [tmp_path / "one.npz"])
    sites.workers[0].workspace.gate = gate = Recording()
    counts = sites.workers[0].handle(Summarise(JOB, sites.spec, sites.model, NO_NOISE)).values
    assert (gate.costs, sum(counts)) == ([NO_NOISE], 1 + 10)
    assert gate.sums[0].norm() == pytest.approx(1)


def test_a_patient_with_any_row_in_training_is_not_held_out():
    patients, rows = np.array([7, 7, 8, 9, 9]), np.arange(5)
    data = Dataset(
        rows, rows, rows, patients, patients, rows[[0, 2]], rows[[1, 3, 4]], *[rows[:0]] * 2
    )
    assert held_out(data).tolist() == [3, 4]


def test_negative_counts_are_mended_without_inventing_examples():
    pooled = np.zeros(summary.length(3), int)
    pooled[:9] = [50, -4, 6, 3, 40, -3, -2, 1, -1]
    figures = summary.figures(pooled.tolist(), ("a", "b", "c"))
    assert [sum(row) for row in figures.confusion] == [52, 40, 0]
    assert np.min(figures.confusion) == 0
    assert figures.recall == (pytest.approx(50 / 52, abs=0.05), pytest.approx(1, abs=0.08), None)
