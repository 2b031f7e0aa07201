"""How much of a claimed size counts. Nobody can check a claim, so no claim is taken whole."""

from collections.abc import Mapping, Sequence
from statistics import median_low

from fedjury.protocol.evidence import Candidate
from fedjury.protocol.job import Seat

MEDIAN_MULTIPLE = 3


def capped(claims: Mapping[str, int], approved: Mapping[str, int], multiple: int) -> dict[str, int]:
    """Cap each claim by its approved size or, without one, by a multiple of the median."""
    agreed = {name: min(claim, approved.get(name) or claim) for name, claim in claims.items()}
    limit = multiple * median_low([size for size in agreed.values() if size] or [0])
    return {name: size if approved.get(name) else min(size, limit) for name, size in agreed.items()}


def update_weights(
    candidates: Sequence[Candidate], roster: Sequence[Seat], multiple: int = MEDIAN_MULTIPLE
) -> dict[str, int]:
    """Capped weights in member order. An update trained on nothing has none."""
    claims = {candidate.trainer: candidate.examples for candidate in candidates}
    sizes = capped(claims, {seat.member: seat.train_size for seat in roster}, multiple)
    return {name: size for name, size in sizes.items() if size}


def cap_notices(claims: Mapping[str, int], counted: Mapping[str, int]) -> dict[str, str]:
    return {
        name: f"{size:,} of its {claims[name]:,} examples count; "
        "the members can approve a larger size in the job"
        for name, size in counted.items()
        if size < claims[name]
    }
