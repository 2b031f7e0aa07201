"""Text that others chose, made safe to show."""

from collections.abc import Iterable


def printable(text: str) -> str:
    """Spell out control characters, so that a name cannot drive a terminal or forge a log line."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def listed(names: Iterable[str], most: int = 8) -> str:
    every = list(names)
    more = f" and {len(every) - most} more" if len(every) > most else ""
    return ", ".join(every[:most]) + more
