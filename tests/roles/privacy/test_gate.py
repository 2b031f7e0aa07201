import numpy as np
import pytest
import torch
from scipy.stats import kstest

from fedjury.roles.privacy import gate
from fedjury.roles.privacy.gate import Factored, Gate

NO_NOISE = 1e30


def by_definition(rows, patients):
    means = np.array([rows[patients == patient].mean(0) for patient in np.unique(patients)])
    means = means[np.isfinite(means).all(1)]
    return (means / np.maximum(1, np.linalg.norm(means, axis=1, keepdims=True))).sum(0)


@pytest.mark.parametrize("chunk", [1, 3, 7, 512])
@pytest.mark.parametrize("factored", [False, True])
def test_each_patients_mean_is_clipped_wherever_the_chunks_end(monkeypatch, chunk, factored):
    monkeypatch.setattr(gate, "MAX_CHUNK_EXAMPLES", chunk)
    random = np.random.default_rng(0)
    patients = random.permutation(np.repeat(np.arange(40), random.choice([1, 1, 1, 2, 20], 40)))
    left, right = (torch.tensor(random.normal(size=(len(patients), k))).float() for k in (2, 3))
    left[::37], right[5::41] = torch.nan, torch.inf
    rows = (left[:, :, None] * right[:, None]).flatten(1)
    factors = (lambda at: Factored([(left[at], right[at])])) if factored else None
    found = Gate().noisy_sum(lambda at: rows[at], patients, 6, NO_NOISE, factors, chunk)
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(found, by_definition(rows.numpy(), patients), atol=1e-5)


def noise(gate, cost=0.04):
    return gate.noisy_sum(lambda at: torch.zeros(len(at), 20_000), np.arange(0), 20_000, cost)


def test_the_noise_is_normal_with_the_variance_that_is_charged(monkeypatch):
    monkeypatch.setattr(gate, "NOISE_CHUNK_VALUES", 3000)
    assert kstest(noise(Gate(np.random.default_rng(0).bytes)), "norm", (0, 5)).pvalue > 0.01


def test_no_seed_decides_the_noise():
    def seeded():
        torch.manual_seed(0)
        np.random.seed(0)
        return noise(Gate())

    assert abs(np.corrcoef(seeded(), seeded())[0, 1]) < 0.05


def test_a_patient_who_fails_adds_few_runs_of_the_model():
    rows, runs = torch.ones(512, 3), []
    rows[300] = torch.nan
    found = gate.safe_rows(lambda at: runs.append(at) or rows[at], np.arange(512), 3)
    np.testing.assert_array_equal(found, rows)
    assert len(runs) <= 1 + 2 * 9
