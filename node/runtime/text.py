"""Text that others chose, made safe to show."""

import json
from collections.abc import Iterable

import msgspec


def printable(text: str) -> str:
    """Spell out control characters, so that a name cannot drive a terminal or forge a log line."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def listed(names: Iterable[str], most: int = 8) -> str:
    every = list(names)
    more = f" and {len(every) - most} more" if len(every) > most else ""
    return ", ".join(every[:most]) + more


def to_json(document: object) -> str:
    """Of plain data or values; bytes become hex."""
    plain = msgspec.to_builtins(document, builtin_types=(bytes,))
    return json.dumps(plain, indent=2, allow_nan=False, default=bytes.hex)
