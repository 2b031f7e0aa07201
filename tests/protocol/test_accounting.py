import pytest
from dp_accounting import ComposedDpEvent, GaussianDpEvent
from dp_accounting.pld import PLDAccountant

from fedjury.protocol.privacy.accounting import DELTA, cost_of, epsilon_of, rough


def independently(costs):
    accountant = PLDAccountant(value_discretization_interval=1e-3)
    accountant.compose(ComposedDpEvent([GaussianDpEvent(cost**-0.5) for cost in costs]))
    return accountant.get_epsilon(DELTA)


@pytest.mark.parametrize("costs", [[0.001], [0.02] * 30, [0.5, 0.003, 0.2, 0.04], [2.0, 2.0]])
def test_epsilon_is_that_of_dp_accounting(costs):
    assert epsilon_of(sum(costs)) == pytest.approx(independently(costs), abs=2e-3)


@pytest.mark.parametrize("epsilon", [0.01, 1, 4, 8, 100])
def test_a_cost_stays_just_within_its_epsilon(epsilon):
    assert 0.9999 * epsilon < epsilon_of(cost_of(epsilon)) <= epsilon


def test_a_rough_count_is_the_same_for_many_counts():
    assert sorted({rough(count) for count in range(200)}) == [16, 24, 32, 48, 64, 96, 128, 192, 256]
    assert all(count <= rough(count) < 1.5 * count for count in range(16, 5000))
