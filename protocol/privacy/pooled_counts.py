"""Secure sums of counts, over the ledger: class counts before a job, and figures after it.

Each site posts its masked counts. If some do not, the others post that they have waited long
enough. The ledger's order then gives one list of contributors, and each site posts its shares for
that list. Only these last posts are sealed: without them, the others show nothing.
"""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from fedjury.protocol.codec import Value, decode
from fedjury.protocol.errors import InvalidError
from fedjury.protocol.privacy import secure_sum
from fedjury.protocol.privacy.secure_sum import Group, Shares
from fedjury.protocol.registry import JobEntry
from fedjury.protocol.tensors import Array

COUNT = np.dtype("<i4")
"""Counts with noise can be negative."""
_LARGEST_TOTAL = 2**28
"""What a false mask leaves is beyond this in seven of eight places."""


@dataclass(frozen=True)
class Topics:
    """One sum's topics on the ledger. Jobs of format 1 used 0 to 2."""

    name: str
    counts: int
    waited: int
    unmasking: int


CLASS_COUNTS = Topics("class counts", 3, 4, 5)
FIGURES = Topics("figures", 6, 7, 8)


class MaskedCounts(Value, frozen=True, array_like=True):
    values: bytes
    shares: Shares


def contributions(
    job_entry: JobEntry, group: Group, topics: Topics, length: int
) -> dict[str, MaskedCounts] | None:
    """The well-formed ones, once all are posted or so many have waited that one is honest."""
    posted: dict[str, bytes] = {}
    waited = 0
    for (member, topic), body in job_entry.posts.items():
        if member in group.members and topic == topics.counts:
            posted[member] = body
        waited += member in group.members and topic == topics.waited
        if len(posted) == len(group.members) or waited >= group.threshold:
            break
    else:
        return None
    found = {}
    for member, body in posted.items():
        with suppress(InvalidError):
            counts = decode(MaskedCounts, body)
            if counts.shares.fit(group) and len(counts.values) == length * COUNT.itemsize:
                found[member] = counts
    return found


def dealt(contributed: dict[str, MaskedCounts]) -> secure_sum.Dealt:
    return {member: counts.shares for member, counts in contributed.items()}


def wrapping_sum(vectors: Iterable[bytes]) -> Array:
    return np.asarray(np.sum([np.frombuffer(vector, COUNT) for vector in vectors], 0, COUNT))


def total(
    group: Group, contributed: dict[str, MaskedCounts], unmaskings: Iterable[tuple[str, bytes]]
) -> Array | None:
    """None while too few shares are true. Raises InvalidError if the sum is plainly no count."""
    seeds = secure_sum.recover(group, dealt(contributed), unmaskings)
    if seeds is None:
        return None
    values = wrapping_sum(counts.values for counts in contributed.values())
    values = secure_sum.masked(values, secure_sum.cancelling(group, contributed, seeds))
    if values.max() >= _LARGEST_TOTAL or values.min() <= -_LARGEST_TOTAL:
        raise InvalidError("the sum is not one of counts, so a site has sent false ones")
    return values.astype(np.int64)
