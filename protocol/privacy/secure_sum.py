"""Secure sums: the sites learn the total of their private counts, and nobody a site's own.

Each pair of sites derives a stream from fresh X25519 keys; one adds it and the other subtracts it.
Keys and shares are posted on the ledger, so every site arrives at the same total. No share can be
checked, so a total never feeds a verdict.
"""

import hashlib
import struct
from collections.abc import Mapping, Sequence
from enum import IntEnum

from fedjury.protocol.codec import Value, digest
from fedjury.protocol.crypto.sealing import shared_key
from fedjury.protocol.errors import InvalidError
from fedjury.protocol.job import Job

SMALLEST_COHORT = 3
"""Of two sites, each would learn the other's counts by subtracting its own."""
MAX_VALUES = 60_000
"""As many as fit one entry on the ledger."""

_MODULUS = 2**32
_LARGEST_TOTAL = 2**30


class Topic(IntEnum):
    MASK_KEY = 0
    CLASS_COUNTS = 1
    FIGURES = 2


class Figures(Value, frozen=True, omit_defaults=False):
    """How a classifier's final model does on all the sites' test examples."""

    classes: tuple[str, ...]
    confusion: tuple[tuple[int, ...], ...]
    """By true class, then by predicted class."""
    recall: tuple[float | None, ...]
    balanced_accuracy: float | None
    auc: tuple[float | None, ...]
    mean_auc: float | None


def cohort(job: Job) -> tuple[str, ...]:
    """The same for all of a job's sums: two that differed by a site would expose that site."""
    return tuple(
        participant.member
        for participant in job.roster
        if {"trainer", "tester"} & set(participant.roles)
    )


def check_keys(keys: Mapping[str, bytes]) -> None:
    """Raise InvalidError unless masks can be derived with each. Every site finds the same."""
    for site, key in keys.items():
        try:
            shared_key(bytes(range(32)), key, b"")
        except InvalidError:
            raise InvalidError(f"{site}'s key is malformed") from None


def mask(
    values: Sequence[int], site: str, secret: bytes, keys: Mapping[str, bytes], context: bytes
) -> bytes:
    """A site's share. `keys` are the cohort's, and `context` is this sum's alone."""
    layout = struct.Struct(f"<{len(values)}I")
    share = list(values)
    for peer, key in keys.items():
        if peer != site:
            seed = shared_key(secret, key, digest("mask", context, sorted((site, peer))))
            stream = layout.unpack(hashlib.shake_256(seed).digest(layout.size))
            sign = 1 if site < peer else -1
            share = [value + sign * noise for value, noise in zip(share, stream, strict=True)]
    return layout.pack(*(value % _MODULUS for value in share))


def total(shares: Mapping[str, bytes], length: int, signed: bool = False) -> tuple[int, ...]:
    """Raises InvalidError if the masks plainly do not cancel. Counts with noise are `signed`."""
    layout = struct.Struct(f"<{length}I")
    for site, share in shares.items():
        if len(share) != layout.size:
            raise InvalidError(f"{site}'s share has the wrong length")
    columns = zip(*map(layout.unpack, shares.values()), strict=True)
    least = -_LARGEST_TOTAL * signed
    totals = tuple((sum(column) - least) % _MODULUS + least for column in columns)
    if max(totals) >= _LARGEST_TOTAL:
        raise InvalidError("the shares do not add up to counts, so one of them is false")
    return totals
