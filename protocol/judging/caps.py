"""How much of a claimed size counts. Nobody can check a claim, so no claim is taken whole."""

from collections.abc import Mapping, Sequence
from statistics import median_low

from fedjury.protocol.evidence import Candidate
from fedjury.protocol.job import Participant

MEDIAN_MULTIPLE = 3
INCREDIBLE = 1000
"""A tester that claims this multiple of the median counts for a tenth of it, or lying would pay."""


def capped(claims: Mapping[str, int], approved: Mapping[str, int], multiple: int) -> dict[str, int]:
    """Cap each claim by its approved size or, without one, by a multiple of the median."""
    agreed = {name: min(claim, approved.get(name) or claim) for name, claim in claims.items()}
    limit = multiple * median_low([size for size in agreed.values() if size] or [0])
    return {name: size if approved.get(name) else min(size, limit) for name, size in agreed.items()}


def tester_sizes(
    claims: Mapping[str, int], roster: Sequence[Participant], multiple: int
) -> dict[str, int]:
    approved = {participant.member: participant.test_size for participant in roster}
    sizes = capped(claims, approved, multiple)
    usual = median_low(sizes.values())
    for name, claim in claims.items():
        if not approved.get(name) and claim > max(INCREDIBLE, multiple) * usual:
            sizes[name] = max(usual // 10, 1)
    return sizes


def update_weights(
    candidates: Sequence[Candidate], roster: Sequence[Participant], multiple: int = MEDIAN_MULTIPLE
) -> dict[str, int]:
    """Capped weights in member order. An update trained on nothing has none."""
    claims = {candidate.trainer: candidate.examples for candidate in candidates}
    sizes = capped(
        claims, {participant.member: participant.train_size for participant in roster}, multiple
    )
    return {name: size for name, size in sizes.items() if size}


def cap_notices(claims: Mapping[str, int], counted: Mapping[str, int]) -> dict[str, str]:
    return {
        name: f"{size:,} of its {claims[name]:,} examples count, "
        "since no larger size has been approved for it"
        for name, size in counted.items()
        if size < claims[name]
    }
