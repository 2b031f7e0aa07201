import numpy as np
import pytest

from fedjury.protocol.job import Metric
from fedjury.protocol.work import Measurement
from fedjury.roles.deployment.monitor import compare

ACCURACY, LOSS = (Metric("accuracy", 1, 1, True),), (Metric("loss", 8000, 1000, False),)


def right(correct, examples, independent=None):
    return Measurement(examples, (int(correct),), (int(correct),), independent or examples)


def losses(values):
    values = np.minimum(values * 1000, 8000).astype(int)
    return Measurement(len(values), (int(values.sum()),), (int((values**2).sum()),), len(values))


@pytest.mark.parametrize("accuracy", [0.6, 0.9, 0.99])
@pytest.mark.parametrize(("reference", "window"), [(30, 300), (100, 100), (1000, 20)])
def test_a_hundred_undrifted_windows_trigger_at_most_once(accuracy, reference, window):
    random, repeated = np.random.default_rng(0), 0
    for correct in random.binomial(reference, accuracy, 100):
        windows = [right(k, window) for k in random.binomial(window, accuracy, 100)]
        found = [compare(ACCURACY, right(correct, reference), w, threshold=0) for w in windows]
        repeated += sum(comparison.degraded for comparison in found) > 1
    assert repeated <= 1


def test_rare_large_losses_are_not_taken_for_drift():
    random = np.random.default_rng(0)
    reference = losses(random.lognormal(-3, 2, 2000))
    windows = [losses(random.lognormal(-3, 2, 20)) for _ in range(500)]
    assert not any(compare(LOSS, reference, window, 0).degraded for window in windows)
    assert compare(LOSS, reference, losses(random.lognormal(0, 1, 100)), 0.1).degraded


def test_a_drop_must_pass_both_the_threshold_and_the_noise():
    assert compare(ACCURACY, right(190, 200), right(70, 100), 0.05).degraded
    assert not compare(ACCURACY, right(190, 200), right(70, 100), 0.3).degraded
    assert not compare(ACCURACY, right(190, 200), right(8, 10), 0.05).degraded
    assert not compare(ACCURACY, right(70, 100), right(190, 200), 0.05).degraded


def test_many_rows_of_two_patients_are_not_many_examples():
    assert not compare(ACCURACY, right(190, 200), right(70, 100, independent=2), 0.05).degraded


def test_too_few_examples_give_no_answer():
    assert compare(ACCURACY, right(190, 200), right(0, 9), 0.05) is None


def test_a_model_that_stops_finding_a_rare_class_has_degraded():
    def found(ill):
        right = (930 + ill,)
        return Measurement(1000, right, right, 1000, (960, 40), (930, ill))

    worse = compare(ACCURACY, found(36), found(4), 0.05)
    assert worse.degraded and worse.drop == pytest.approx(32 / 40 / 2)
    assert not compare(ACCURACY, found(36), found(30), 0.05).degraded
