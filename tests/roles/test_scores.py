import numpy as np
import pytest

from fedjury.protocol.evidence import Task
from fedjury.protocol.job import Metric
from fedjury.protocol.judging.accuse import MARGIN
from fedjury.roles.metrics import Results
from fedjury.roles.scores import Scores

TASKS = (Task("base"), Task("global"), Task("loo", "a"), Task("solo", "a"))
METRICS = (Metric("loss", 1000, 100, False),)
RANDOM = np.random.default_rng(0)
LABELS = np.repeat([0, 1, 2], [300, 150, 100])
SKILLED = np.eye(4)[LABELS] * 2 + RANDOM.normal(size=(550, 4))


def scored(changed, labels=LABELS):
    """The mean gain from this model in place of the average, and its lesson."""
    scores = Scores(TASKS, METRICS, labels, np.bincount(labels, minlength=4))
    for column, logits in enumerate((SKILLED, SKILLED, changed, changed)):
        scores.add(column, Results(np.zeros((1, 550), int), logits))
    (_, gains), (_, lessons) = scores.gains(), scores.lessons()
    assert np.linalg.norm(gains, axis=1).max() <= 1 + 1e-9
    patients = scores.patients or 1
    return gains[:, 1].sum() / patients, lessons.sum() / patients, scores.patients


def test_a_better_model_gains_and_teaches_the_true_classes():
    gain, lesson, patients = scored(SKILLED + np.eye(4)[LABELS])
    assert gain > 0.5 and lesson > 0.3 and patients == pytest.approx(300, abs=0.1)


def test_flipped_labels_teach_the_wrong_ones():
    gain, lesson, _ = scored(SKILLED + 3 * (np.eye(4)[(LABELS + 1) % 3] - np.eye(4)[LABELS]))
    assert gain < -0.5 and lesson < -0.5


def test_favouring_the_sites_commonest_class_is_no_gain_and_no_lesson():
    gain, lesson, _ = scored(SKILLED + np.array([9, 0, 0, 0]))
    assert gain < -0.2 and abs(lesson) < MARGIN


def test_favouring_a_class_that_the_site_lacks_does_it_no_harm():
    assert scored(SKILLED + np.array([0, 0, 0, 2]))[0] == pytest.approx(0, abs=0.01)


def test_a_site_with_one_class_has_no_say():
    assert scored(SKILLED, 0 * LABELS)[2] == 0


def test_a_broken_model_is_the_worst_and_teaches_nothing():
    gain, lesson, _ = scored(SKILLED * np.nan)
    assert gain < -0.9 and lesson == 0


def test_any_other_workload_is_scored_by_its_loss_at_any_scale():
    def gain(scale):
        scores = Scores(TASKS, METRICS, np.zeros(50), np.zeros(0))
        for column, loss in enumerate((10, 10, 9, 9)):
            scores.add(column, Results(np.full((1, 50), loss * scale)))
        assert scores.lessons()[0] == []
        return scores.gains()[1][:, 1].mean()

    assert 0.2 < gain(10) == pytest.approx(gain(100), rel=0.01)
