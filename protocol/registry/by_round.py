"""What a registry knows of each round, with the old rounds compressed."""

import zlib
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from typing import Any, TypeVar

import msgspec

K = TypeVar("K")
V = TypeVar("V")

BLOCK_ROUNDS = 32


class ByRound(Mapping[K, V]):
    """A mapping whose keys each name a round. As objects, a round would take 20 times as much."""

    def __init__(self, kind: type[tuple[K, V]], round_of: Callable[[K], int]) -> None:
        self._kind: Any = kind
        self._round_of = round_of
        self._open: dict[K, V] = {}
        self._blocks: dict[int, bytes] = {}
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[K]:
        """In the order of insertion, unless some are packed."""
        for number in sorted(self._blocks):
            yield from self._block(number)
        yield from self._open

    def __getitem__(self, key: K) -> V:
        return (self._open if key in self._open else self._block(self._number(key)))[key]

    def __setitem__(self, key: K, value: V) -> None:
        self.setdefault(key, value)
        self._open[key] = value

    def setdefault(self, key: K, value: V) -> V:
        """What it returns may be changed, since its block stays open until the next `pack`."""
        if (number := self._number(key)) in self._blocks:
            self._open.update(_unpack(self._kind, self._blocks[number]))
            del self._blocks[number]
        self._count += key not in self._open
        return self._open.setdefault(key, value)

    def pack(self, rounds: int) -> None:
        """Compress each block that lies within the first so many rounds."""
        due: dict[int, list[tuple[K, V]]] = {}
        for key, value in self._open.items() if rounds >= BLOCK_ROUNDS else ():
            if self._number(key) < rounds // BLOCK_ROUNDS:
                due.setdefault(self._number(key), []).append((key, value))
        for number, items in due.items():
            self._blocks[number] = zlib.compress(msgspec.msgpack.encode(items))
            for key, _ in items:
                del self._open[key]

    def _number(self, key: K) -> int:
        return (self._round_of(key) - 1) // BLOCK_ROUNDS

    def _block(self, number: int) -> dict[K, V]:
        return _shared(self._kind, self._blocks[number]) if number in self._blocks else {}


class Marks(Mapping[K, V]):
    """In place of a mapping whose values nobody reads: a bit for each key, by a number in it."""

    def __init__(self, place: int) -> None:
        """Keys are pairs, with the number at that place."""
        self._place = place
        self._bits: dict[object, int] = {}

    def __len__(self) -> int:
        return sum(bits.bit_count() for bits in self._bits.values())

    def __contains__(self, key: Any) -> bool:
        return bool(self._bits.get(key[1 - self._place], 0) >> key[self._place] & 1)

    def __setitem__(self, key: Any, value: V) -> None:
        rest = key[1 - self._place]
        self._bits[rest] = self._bits.get(rest, 0) | 1 << key[self._place]

    def __iter__(self) -> Iterator[K]:
        raise TypeError("this registry holds only what the rules need of that job")

    def __getitem__(self, key: K) -> V:
        raise TypeError("this registry holds only what the rules need of that job")


def _unpack(kind: Any, block: bytes) -> dict[Any, Any]:
    return dict(msgspec.msgpack.decode(zlib.decompress(block), type=list[kind]))


_shared = lru_cache(maxsize=4)(_unpack)
