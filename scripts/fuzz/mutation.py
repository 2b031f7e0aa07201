"""Damage that keeps enough of an input's form to get past its outer checks."""

import json
from contextlib import suppress
from random import Random
from typing import Any

import msgpack

NUMBERS = (0, 1, -1, 2, 255, 2**16, 2**31, 2**32, 2**53, 2**53 + 1, 2**63 - 1, -(2**63), 2**64 - 1)
ODDITIES: tuple[Any, ...] = (
    *(None, True, 0.5, -0.0, 1e308, 5e-324, float("nan"), float("inf")),
    *("", "\0", "é" * 65, "\x1b[2J", "../..", "site-0", "site-1", "0x", "9" * 5000),
    *(b"", bytes(20), bytes(32), b"\xff" * 32, bytes(65), [], {}, [[]], {"": {}}),
)


def mutate_bytes(data: bytes, chance: Random) -> bytes:
    at, span = chance.randint(0, len(data)), chance.choice((1, 1, 2, 4, 32, 500))
    match chance.randrange(8):
        case 0 if at < len(data):
            return data[:at] + bytes([data[at] ^ 1 << chance.randrange(8)]) + data[at + 1 :]
        case 1:
            return data[:at]
        case 2:
            return data[:at] + data[at + span :]
        case 3:
            return data[:at] + data[at : at + span] * chance.choice((2, 50)) + data[at + span :]
        case 4:  # The ABI's lengths and offsets are words, counted from the start or a selector.
            at = at // 32 * 32 + chance.choice((0, 4))
            word = chance.choice((*NUMBERS, 32, 64, len(data))) % 2**256
            return data[:at] + word.to_bytes(32) + data[at + 32 :]
        case 5:  # What opens a list or a long string in msgpack, JSON and RLP.
            opening = chance.choice((b"\x91", b"\xdd\xff", b"\xc6\xff", b"[", b'{"a":', b"\xc1"))
            return data[:at] + opening * chance.choice((1, 40, 20_000)) + data[at:]
        case 6:
            return data[:at] + chance.choice((b"\0", b"\xff")) * span + data[at + span :]
    return data[:at] + chance.randbytes(span) + data[at + span :]


def mutate(data: bytes, chance: Random) -> bytes:
    """Mostly change one value, if the bytes are msgpack or JSON."""
    if chance.random() < 0.85:
        with suppress(ValueError, TypeError, OverflowError, msgpack.UnpackException):
            if isinstance(plain := msgpack.unpackb(data), dict | list):
                return bytes(msgpack.packb(mutate_value(plain, chance)))
        with suppress(ValueError, TypeError, RecursionError):
            return json.dumps(mutate_value(json.loads(data), chance), default=bytes.hex).encode()
    return mutate_bytes(data, chance)


def mutate_value(value: Any, chance: Random) -> Any:
    if chance.random() < 0.06:
        return chance.choice(ODDITIES + NUMBERS)
    match value:
        case dict() if value:
            key, other = chance.choice(list(value)), chance.choice(list(value))
            rest = {k: v for k, v in value.items() if k != key}
            if chance.random() < 0.1:
                return chance.choice((rest, value | {key: value[other]}, rest | {"x": value[key]}))
            return value | {key: mutate_value(value[key], chance)}
        case list() if value:
            at = chance.randrange(len(value))
            if chance.random() < 0.25:
                return chance.choice(([], value[:at], value[::-1], value * 2, value + value[at:]))
            return [*value[:at], mutate_value(value[at], chance), *value[at + 1 :]]
        case bytes():
            return mutate(value, chance)
        case str() if value.startswith("0x") and chance.random() < 0.8:
            with suppress(ValueError):
                return "0x" + mutate(bytes.fromhex(value[2:]), chance).hex()
        case str():
            return chance.choice((mutate_text(value, chance), f"site-{chance.randrange(5)}"))
        case bool():
            return not value
        case int():
            return chance.choice((*NUMBERS, value + 1, value - 1, -value))
        case float():
            return chance.choice((0.0, -value, 1e308, -1e308, 5e-324, float("nan"), float("inf")))
    return chance.choice(ODDITIES)


def mutate_text(text: str, chance: Random) -> str:
    return mutate_bytes(text.encode(), chance).decode(errors="replace")
