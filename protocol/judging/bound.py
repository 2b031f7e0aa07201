"""Bound: no update pulls harder, and no report counts for more, than an honest one shows.

If at most f sites are dishonest, then among any f + 1 one is honest. So the (f + 1)th largest of
their values is a limit that the dishonest cannot raise.
"""

from collections.abc import Iterable, Sequence
from statistics import median_low

from fedjury.protocol.evidence import Candidate
from fedjury.protocol.job import Participant, Role

MEDIAN_MULTIPLE = 3
OUTLYING = 25
"""A step so many times shorter than the median one is idle, and one so much longer has diverged."""


def tolerated(roster: Sequence[Participant], role: Role, present: int) -> int:
    """How many of those present may be dishonest: under a third of the role, but one of three."""
    members = sum(role in participant.roles for participant in roster) or present
    return min(max(members - 1, 3) // 3 if members >= 3 else 0, present // 2)


def honest_limit(values: Iterable[float], dishonest: int) -> float:
    """The largest value that the dishonest alone cannot have given."""
    ordered = sorted(values)
    return ordered[max(len(ordered) - 1 - dishonest, 0)] if ordered else 0.0


def _sizes(
    candidates: Sequence[Candidate], roster: Sequence[Participant], multiple: int
) -> dict[str, int]:
    """Each claim, up to its approved size or else a multiple of the median."""
    approved = {participant.member: participant.train_size for participant in roster}
    sizes = {c.trainer: min(c.examples, approved.get(c.trainer) or c.examples) for c in candidates}
    most = multiple * median_low([size for size in sizes.values() if size] or [0])
    return {name: size if approved.get(name) else min(size, most) for name, size in sizes.items()}


def _steps(candidates: Sequence[Candidate]) -> dict[str, float]:
    return {c.trainer: min(c.step, 1e100) for c in candidates if c.step is not None}


def honest_pull(
    candidates: Sequence[Candidate], roster: Sequence[Participant], multiple: int
) -> float:
    """An update's pull on the average is its weight times the length of its step."""
    sizes = _sizes(candidates, roster, multiple)
    pulls = (sizes[name] * step for name, step in _steps(candidates).items())
    return honest_limit(pulls, tolerated(roster, "trainer", len(candidates)))


def bounded_weights(
    candidates: Sequence[Candidate],
    roster: Sequence[Participant],
    multiple: int = MEDIAN_MULTIPLE,
    slack: int = 1,
    shown: float = 0.0,
) -> dict[str, int]:
    """By trainer, in member order: its claimed size, less whatever would make it pull too hard.

    The limit is `slack` times the honest pull of this round, or one that was `shown` earlier.
    """
    sizes, steps = _sizes(candidates, roster, multiple), _steps(candidates)
    approved = {participant.member for participant in roster if participant.train_size}
    dishonest = tolerated(roster, "trainer", len(candidates))
    pull = max(honest_pull(candidates, roster, multiple), shown)
    largest, longest = (honest_limit(own.values(), dishonest) for own in (sizes, steps))
    usual = median_low(steps.values() or [0])
    for name, step in steps.items():
        # Where the members have agreed that a site is so large, only its step needs a limit.
        size = sizes[name] if name in approved else min(sizes[name], round(slack * largest))
        allowed = slack * (max(pull, size * longest) if name in approved else pull)
        sizes[name] = round(allowed / step) if size * step > allowed else size
        sizes[name] *= step * OUTLYING >= usual
    return sizes
