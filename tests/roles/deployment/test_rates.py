"""Clinical rates and their intervals."""

import numpy as np
import pytest
from scipy.special import expit, logit
from scipy.stats import binomtest, norm
from sklearn.metrics import roc_auc_score

from fedjury.node.deployment.pooled import class_auc
from fedjury.protocol.privacy.figures import Figures
from fedjury.roles.deployment.rates import auc_figure, proportion, rates
from fedjury.roles.workloads.classifier import summary


@pytest.mark.parametrize(("hits", "misses"), [(0, 41), (9, 0), (1, 1), (123, 45)])
def test_an_exact_share_has_wilsons_interval(hits, misses):
    figure, expected = proportion(hits, misses), binomtest(hits, hits + misses)
    assert (figure.low, figure.high) == pytest.approx(expected.proportion_ci(method="wilson"))


@pytest.mark.parametrize(
    "confusion",
    [((640, 10), (11, 30)), ((60, 15), (14, 59)), ((90, 5, 0), (9, 40, 3), (0, 2, 4))],
)
def test_intervals_from_noisy_counts_cover_the_exact_rates(confusion):
    random, size = np.random.default_rng(0), len(confusion)
    variance, exact, covered = 4 * 3.2**2, rates(confusion, 1), []
    for _ in range(300):
        pooled = np.zeros(summary.length(size), int)
        pooled[: size**2] = random.normal(confusion, variance**0.5).round().ravel()
        noisy = rates(summary.figures(pooled.tolist(), ("",) * size).confusion, 1, noise=variance)
        pairs = ((getattr(noisy, f), getattr(exact, f)) for f in exact.__struct_fields__)
        covered.append([bool(a and a.low <= b.value <= a.high) for a, b in pairs])
    assert np.mean(covered, axis=0).min() >= 0.93


def test_an_aucs_interval_covers_the_true_one_with_few_positives():
    random, y = np.random.default_rng(0), np.arange(60) < 8
    figures = [
        auc_figure(roc_auc_score(y, random.normal(size=60) + 2 * y), 8, 52) for _ in range(200)
    ]
    assert np.mean([f.low <= norm.cdf(2**0.5) <= f.high for f in figures]) >= 0.93
    assert np.mean([f.high - f.low for f in figures]) < 0.35


@pytest.mark.parametrize(
    ("patients", "ill", "shift"), [(1200, 500, 1.2), (5000, 400, 1), (5000, 900, 2)]
)
def test_a_private_pools_auc_interval_covers_the_exact_one(patients, ill, shift):
    random, y, variance = np.random.default_rng(0), np.arange(patients) < ill, 4 * 3.2**2
    covered = []
    for _ in range(100):
        logits = shift * (random.normal(size=patients) + shift * (y - 0.5)) + logit(y.mean())
        counts = summary.count(np.stack([expit(-logits), expit(logits)], 1), y.astype(int))
        # As a site releases them: 16 bins, each of two of the middle 32, with twice the variance.
        edges = np.r_[0, 18:48:2]
        histograms = np.zeros((4, summary.BINS))
        histograms[:, edges] = np.add.reduceat(counts[4:].reshape(4, -1), edges, axis=1)
        histograms[:, edges] += random.normal(0, (2 * variance) ** 0.5, (4, 16))
        pooled = np.r_[random.normal(counts[:4], variance**0.5), histograms.ravel()]
        figures = summary.figures(pooled.round().astype(int).tolist(), ("well", "ill"))
        auc = class_auc(figures, 1, variance)
        covered.append(auc.low <= roc_auc_score(y, logits) <= auc.high)
    assert np.mean(covered) >= 0.93


def test_an_auc_that_noise_has_drowned_is_not_given():
    figures = Figures(("ill", "well"), ((88, 21), (14, 43)), (), None, (0.95, 0.94), None)
    assert class_auc(figures, 0, 0).value == 0.95
    assert class_auc(figures, 0, 4 * 3.2**2) is None
