"""What Gaussian noise costs in differential privacy.

Every private release is a sum over patients, each clipped to length 1, plus Gaussian noise of
deviation σ. Its *cost* is 1/σ². Costs add up, however the releases depend on each other, and a
total of μ² is exactly μ-Gaussian differential privacy (Dong, Roth and Su, "Gaussian Differential
Privacy", 2022: corollary 3.3 for the sum, and corollary 2.13 for ε and δ).
"""

import math
from collections.abc import Callable

DELTA = 1e-5
MIN_EPSILON, MAX_EPSILON = 0.01, 100.0


def delta(cost: float, epsilon: float) -> float:
    """The least δ for which releases of this total cost are (ε, δ)-differentially private."""
    mu = math.sqrt(cost)
    beyond = _normal_above(epsilon / mu + mu / 2)
    scaled = math.exp(epsilon + math.log(beyond)) if beyond else 0.0
    return _normal_above(epsilon / mu - mu / 2) - scaled


def epsilon_of(cost: float) -> float:
    """At `DELTA`."""
    if not cost:
        return 0.0
    return _boundary(lambda epsilon: delta(cost, epsilon) <= DELTA, cost + 10 * math.sqrt(cost))


def cost_of(epsilon: float) -> float:
    """The most that releases may cost for this ε at `DELTA`, less a margin for rounding."""
    return _boundary(lambda cost: delta(cost, epsilon) > DELTA, 2 * epsilon) * (1 - 1e-6)


def rough(count: int) -> int:
    """A count as peers may know it: rounded up to 16, 24, 32, 48, 64, 96 and so on."""
    power = 1 << max(4, (count - 1).bit_length())
    return power * 3 // 4 if 16 < count <= power * 3 // 4 else power


def _normal_above(z: float) -> float:
    return math.erfc(z / math.sqrt(2)) / 2


def _boundary(holds: Callable[[float], bool], high: float) -> float:
    """The least value in (0, high] from which on a condition holds."""
    low = 0.0
    for _ in range(100):
        middle = (low + high) / 2
        low, high = (low, middle) if holds(middle) else (middle, high)
    return high
