import math

import numpy as np
import pytest
from scipy import stats

from fedjury.protocol.judging import arithmetic


@pytest.mark.parametrize("chance", [0.5, 0.975, 1 - 1e-6])
def test_the_normal_quantile_matches_scipy(chance):
    assert arithmetic.normal_quantile(chance) == pytest.approx(stats.norm.ppf(chance), abs=1e-6)


def test_the_normal_distribution_matches_scipy():
    for z in np.linspace(-9, 9, 73):
        assert arithmetic.normal_below(z) == pytest.approx(stats.norm.cdf(z), abs=1e-12)


@pytest.mark.parametrize("freedom", [1, 2, 3, 4, 9, 189])
def test_students_multiple_matches_scipy(freedom):
    assert arithmetic.student_95(freedom) == pytest.approx(stats.t.ppf(0.975, freedom), rel=2e-3)


def test_a_total_adds_from_first_to_last():
    values = np.array([1e16] + [1.0] * 100 + [-1e16])
    assert (arithmetic.total(values), math.fsum(values)) == (0, 100)
