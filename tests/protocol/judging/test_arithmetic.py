import math

import numpy as np
import pytest
from scipy import stats

from fedjury.protocol.judging import arithmetic


def test_the_logarithm_matches_libm():
    values = np.geomspace(1e-300, 1e300, 1001)
    assert arithmetic.log(values) == pytest.approx(np.log(values), abs=1e-11)


def test_the_normal_distribution_matches_scipy():
    for z in np.linspace(-9, 9, 73):
        assert arithmetic.normal_below(z) == pytest.approx(stats.norm.cdf(z), abs=1e-12)


@pytest.mark.parametrize("freedom", [1, 2, 3, 4, 9, 189])
def test_students_multiple_matches_scipy(freedom):
    assert arithmetic.student_95(freedom) == pytest.approx(stats.t.ppf(0.975, freedom), rel=2e-3)


def test_a_total_adds_from_first_to_last():
    values = np.array([1e16] + [1.0] * 100 + [-1e16])
    assert (arithmetic.total(values), math.fsum(values)) == (0, 100)


def test_under_a_third_cannot_forge_the_upper_value():
    for count in range(4, 40):
        liars = (count - 1) // 3
        assert arithmetic.unforged(np.array([1.0] * (count - liars) + [9.0] * liars)) == 1
