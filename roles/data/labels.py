"""Names of classes and categories, matched as people mean them."""

import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache

_WHOLE = re.compile(r"(-?\d+)[.,]0{1,2}")


def tidy(label: str) -> str:
    """Without stray spaces, or the ".0" that a spreadsheet or an array of floats adds."""
    label = " ".join(unicodedata.normalize("NFC", label).split())
    return whole[1] if (whole := _WHOLE.fullmatch(label)) else label


@lru_cache(maxsize=4096)
def label_key(label: str) -> str:
    """Equal for labels that name the same thing."""
    return tidy(label).casefold()


def distinct(labels: Iterable[str]) -> tuple[str, ...]:
    """One spelling of each, numbers by value and then words: an order that tells no counts."""
    spellings = {label_key(label): tidy(label) for label in sorted(set(labels), reverse=True)}
    keys = sorted(spellings, key=lambda key: (0, len(key), key) if key.isdecimal() else (1, 0, key))
    return tuple(spellings[key] for key in keys)
