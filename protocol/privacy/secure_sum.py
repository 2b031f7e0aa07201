"""Secure sums: the sites learn a group's total, and nobody a member's own values.

This is the double masking of Bonawitz et al., "Practical Secure Aggregation for Privacy-Preserving
Machine Learning" (2017). A member adds to its values a mask of its own, and one for each other
member, which that member subtracts. With them it sends Shamir shares of every mask's seed, each
encrypted for its holder. Once the ledger has fixed who contributes, the holders reveal their shares
of just the masks that will not cancel: each contributor's own, and those that it has with a member
who dropped out. The masks between contributors stay secret, and hide each one's values.

Pairs derive their seeds from the keys in the registry, so it takes one message to contribute and
one to unmask. The dealer publishes a hash of each share and seed, so a false share is passed over.
Nobody can check the values themselves.
"""

import hashlib
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from fedjury.protocol.codec import Value, digest
from fedjury.protocol.crypto.sealing import shared_key
from fedjury.protocol.errors import InvalidError
from fedjury.protocol.job import MAX_COLLUDERS, Job
from fedjury.protocol.registry import Registry

if TYPE_CHECKING:
    from fedjury.protocol.tensors import Array

SMALLEST_COHORT = 3
"""Of two sites, each would learn the other's values by subtracting its own."""
MAX_VALUES = 60_000
"""As many counts as fit one entry on the ledger."""
LARGEST_GROUP = 24
"""A member's shares grow with the square of its group's size."""

_PRIME = 2**127 - 1
_SEED = 16
"""Bytes, of a seed, a share and a share's hash."""
_SEED_HASH = 32

Masks = Sequence[tuple[bytes, int]]
"""Seeds, each with 1 if its mask is added and -1 if it is subtracted."""


@dataclass(frozen=True)
class Group:
    name: str
    members: tuple[str, ...]
    colluders: int
    """How many members may pool what they know, and learn only the others' sum."""

    @property
    def least(self) -> int:
        """The fewest contributors with which its sum opens: two of them are honest."""
        return max(SMALLEST_COHORT, self.colluders + 2)

    @property
    def threshold(self) -> int:
        """The shares that give a seed: more than colluders hold, and one contributor to spare."""
        return self.least - 1


def default_colluders(sites: int) -> int:
    return min((sites - 1) // 3, MAX_COLLUDERS)


def split(members: Sequence[str], count: int, colluders: int) -> tuple[Group, ...]:
    """Into so many groups of nearly equal size, in order."""
    edges = [len(members) * number // count for number in range(count + 1)]
    return tuple(
        Group(f"group {number + 1}", tuple(members[edges[number] : edges[number + 1]]), colluders)
        for number in range(count)
    )


def update_groups(job: Job) -> tuple[Group, ...]:
    """A summed job's: as many as can each lose a member. They never change, or sums that differ
    by one site could be subtracted.
    """
    trainers = job.members("trainer")
    size = Group("", (), job.colluders).least + 1
    return split(trainers, max(1, len(trainers) // size), job.colluders)


def cohort(job: Job) -> tuple[str, ...]:
    """The sites whose data the job uses."""
    return tuple(
        participant.member
        for participant in job.roster
        if {"trainer", "tester"} & set(participant.roles)
    )


def count_groups(job: Job) -> tuple[Group, ...]:
    """Only the total of counts is of use, so their groups are as large as can be."""
    sites = cohort(job)
    return split(sites, math.ceil(len(sites) / LARGEST_GROUP), default_colluders(len(sites)))


class Shares(Value, frozen=True, array_like=True):
    """A member's seeds, one for each of its group, shared out. Its own place has its own mask's."""

    nonce: bytes = b""
    seed_hashes: bytes = b""
    encrypted: bytes = b""
    """By holder, then by seed."""
    share_hashes: bytes = b""

    def fit(self, group: Group) -> bool:
        size = len(group.members)
        sizes = map(len, (self.nonce, self.seed_hashes, self.encrypted, self.share_hashes))
        return tuple(sizes) == (_SEED, size * _SEED_HASH, size * size * _SEED, size * size * _SEED)


Dealt = Mapping[str, Shares]
"""By contributor. Each fits the group."""


@dataclass(frozen=True)
class Party:
    """One member's part in one sum."""

    group: Group
    name: str
    secret: bytes
    keys: Mapping[str, bytes]
    """The group's exchange keys."""
    sum_id: bytes

    def deal(self, entropy: bytes) -> tuple[Shares, Masks]:
        """`entropy` is secret, and never the same for other values."""
        members, degree = self.group.members, self.group.threshold - 1
        nonce = digest("nonce", entropy)[:_SEED]
        sources = (entropy if peer == self.name else self._pair_keys[peer] for peer in members)
        seeds = [_number(digest("seed", source)) for source in sources]
        polynomials = [
            [seed, *(_number(digest("coefficient", entropy, place, n)) for n in range(degree))]
            for place, seed in enumerate(seeds)
        ]
        encrypted, hashes = [], list[bytes]()
        for holder, peer in enumerate(members):
            shares = [_bytes(_evaluate(polynomial, holder + 1)) for polynomial in polynomials]
            encrypted.append(self._crypt(b"".join(shares), self.name, peer, nonce))
            hashes += (_hash(nonce, share)[:_SEED] for share in shares)
        seed_hashes = b"".join(_hash(nonce, _bytes(seed)) for seed in seeds)
        masks = [
            (_bytes(s), _sign(self.name, peer)) for s, peer in zip(seeds, members, strict=True)
        ]
        return Shares(nonce, seed_hashes, b"".join(encrypted), b"".join(hashes)), masks

    def unmask(self, dealt: Dealt) -> bytes:
        """This member's shares of the seeds that open these contributors' sum.

        Given for two different sets of contributors, they could open one member's values.
        """
        group, row = self.group, len(self.group.members) * _SEED
        if len(dealt) < group.least:
            raise InvalidError(f"{group.name} has fewer than {group.least} contributors")
        place = group.members.index(self.name)
        held = {
            dealer: self._crypt(
                _part(shares.encrypted, place, row), dealer, self.name, shares.nonce
            )
            for dealer, shares in dealt.items()
        }
        return b"".join(_part(held[dealer], seed) for dealer, seed in _needed(group, dealt))

    @cached_property
    def _pair_keys(self) -> dict[str, bytes]:
        keys = dict.fromkeys(self.group.members, b"")
        for peer in keys:
            # Only a cheat has a malformed key, and what it shares with others is no secret anyway.
            with suppress(InvalidError):
                pair = digest("pair", self.sum_id, sorted((self.name, peer)))
                keys[peer] = shared_key(self.secret, self.keys[peer], pair)
        return keys

    def _crypt(self, data: bytes, dealer: str, holder: str, nonce: bytes) -> bytes:
        key = digest("shares", self._pair_keys[holder if dealer == self.name else dealer], dealer)
        return Cipher(algorithms.AES(key), modes.CTR(nonce)).encryptor().update(data)


def exchange_keys(registry: Registry, group: Group, position: int) -> dict[str, bytes]:
    """As they were at a position on the ledger, so that all members use the same."""
    members = registry.members
    return {name: members[name].profiles(position, position)[0].exchange for name in group.members}


def recover(group: Group, dealt: Dealt, unmaskings: Iterable[tuple[str, bytes]]) -> bytes | None:
    """The seeds that open the sum, from holders' answers to `unmask`; None if too few are true."""
    places = {member: place for place, member in enumerate(group.members)}
    answers = [(places[holder], answer) for holder, answer in unmaskings if holder in places]
    seeds = b""
    for number, (dealer, seed) in enumerate(_needed(group, dealt)):
        shares, points = dealt[dealer], {}
        for holder, answer in answers:
            share, due = _part(answer, number), holder * len(places) + seed
            if _hash(shares.nonce, share)[:_SEED] == _part(shares.share_hashes, due):
                points[holder + 1] = _number(share)
        if len(points) < group.threshold:
            return None
        seeds += _bytes(_interpolate(sorted(points.items())[: group.threshold]))
    return seeds if opens(group, dealt, seeds) else None


def opens(group: Group, dealt: Dealt, seeds: bytes) -> bool:
    """Whether these are the seeds that the contributors dealt, and enough have contributed."""
    needed = _needed(group, dealt)
    return (len(dealt) >= group.least and len(seeds) == len(needed) * _SEED) and all(
        _hash(dealt[dealer].nonce, _part(seeds, number))
        == _part(dealt[dealer].seed_hashes, seed, _SEED_HASH)
        for number, (dealer, seed) in enumerate(needed)
    )


def cancelling(group: Group, contributors: Collection[str], seeds: bytes) -> Masks:
    """The masks that turn the total of the contributors' masked values into their sum."""
    return [
        (_part(seeds, number), -_sign(dealer, group.members[seed]))
        for number, (dealer, seed) in enumerate(_needed(group, contributors))
    ]


def masked(values: "Array", masks: Masks, part: int = 0) -> "Array":
    """Little-endian integers, which wrap. Each `part` of a long vector has masks of its own."""
    import numpy as np  # Most commands name groups and shares, and start sooner without.

    values, mask = values.copy(), np.empty_like(values)
    zeros, counter = bytes(values.nbytes), modes.CTR((part << 64).to_bytes(16))
    for seed, sign in masks:
        Cipher(algorithms.AES(seed), counter).encryptor().update_into(zeros, mask.view("u1").data)
        (np.add if sign > 0 else np.subtract)(values, mask, out=values)
    return values


def _needed(group: Group, contributors: Collection[str]) -> list[tuple[str, int]]:
    """Each mask that will not cancel, by its dealer and its place among that dealer's seeds."""
    return [
        (dealer, place)
        for dealer in group.members
        if dealer in contributors
        for place, peer in enumerate(group.members)
        if peer == dealer or peer not in contributors
    ]


def _sign(dealer: str, peer: str) -> int:
    return 1 if dealer <= peer else -1


def _part(data: bytes, number: int, size: int = _SEED) -> bytes:
    return data[number * size : (number + 1) * size]


def _hash(nonce: bytes, secret: bytes) -> bytes:
    return hashlib.sha256(b"fedjury secure sum" + nonce + secret).digest()


def _number(data: bytes) -> int:
    return int.from_bytes(data) % _PRIME


def _bytes(number: int) -> bytes:
    return number.to_bytes(_SEED)


def _evaluate(polynomial: Sequence[int], x: int) -> int:
    return sum(c * pow(x, power, _PRIME) for power, c in enumerate(polynomial)) % _PRIME


def _interpolate(points: Sequence[tuple[int, int]]) -> int:
    """The value at 0 of the polynomial through the points."""
    total = 0
    for x, y in points:
        others = [other for other, _ in points if other != x]
        total += y * math.prod(others) * pow(math.prod(other - x for other in others), -1, _PRIME)
    return total % _PRIME
