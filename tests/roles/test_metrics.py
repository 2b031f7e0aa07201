import math

import numpy as np
import pytest

from fedjury.protocol.evidence import LEVELLED
from fedjury.roles.metrics import levelled_loss

LABELS = np.arange(300) % 3


def loss(logits, labels=LABELS):
    return levelled_loss(logits, labels) / LEVELLED.scale


def skilled(skill, classes=5):
    logits = np.random.default_rng(0).normal(size=(len(LABELS), classes))
    logits[np.arange(len(LABELS)), LABELS] += skill
    return logits


def test_a_model_that_cannot_tell_classes_apart_has_the_entropy_of_the_sites_labels():
    labels = (np.arange(300) % 4 == 0).astype(int)
    entropy = -(0.25 * math.log(0.25) + 0.75 * math.log(0.75))
    assert loss(np.tile([9.0, -4.0, 2.0], (300, 1)), labels) == pytest.approx(entropy, abs=1e-3)


def test_a_lean_to_some_classes_changes_nothing_and_skill_does():
    lean = np.array([8, 0, -5, 30, 0])
    assert loss(skilled(2) + lean) == pytest.approx(loss(skilled(2)), abs=1e-3)
    assert loss(skilled(4)) < loss(skilled(2)) < math.log(3) < loss(skilled(-2))


def test_a_site_with_one_class_has_nothing_to_tell_apart():
    assert loss(skilled(2), np.zeros(300, int)) == 0


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_broken_model_gets_the_ceiling(value):
    assert levelled_loss(np.full((300, 3), value), LABELS) == LEVELLED.ceiling
