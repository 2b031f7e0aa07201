"""Names of classes, categories and patients, matched as people mean them."""

import difflib
import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache

UNSTATED = ("", "na", "n/a", "#n/a", "nan", "null", "\\n", "?")
# Three zeros may be thousands, as in "1.000".
_WHOLE = re.compile(r"(-?\d+)[.,](?:0{1,2}|0{4,})")


def tidy(label: str) -> str:
    """Without stray spaces, or the ".0" that a spreadsheet or an array of floats adds."""
    label = " ".join(unicodedata.normalize("NFKC", label).replace("\0", "").split())
    return whole[1] if (whole := _WHOLE.fullmatch(label)) else label


@lru_cache(maxsize=4096)
def label_key(label: str) -> str:
    """Equal for labels that name the same thing."""
    return tidy(label).casefold().removesuffix(".")


@lru_cache(maxsize=1 << 16)
def column_key(name: str) -> str:
    """Equal for "Patient ID" and "patient_id"."""
    return label_key(name.replace("_", " "))


def near_miss(name: str, others: Iterable[str]) -> str:
    """The one of the others that the name may be a slip for."""
    keys = {column_key(other): other for other in others}
    return next(
        map(keys.__getitem__, difflib.get_close_matches(column_key(name), keys, 1, 0.8)), ""
    )


def is_unstated(label: str) -> bool:
    """Unlike in a column of numbers, "none" and "-" are answers here."""
    return label_key(label) in UNSTATED


def distinct(labels: Iterable[str]) -> tuple[str, ...]:
    """One spelling of each, numbers by value and then words: an order that tells no counts."""
    spellings: dict[str, str] = {}
    for label in sorted({tidy(label) for label in labels}, key=lambda text: (len(text), text)):
        spellings.setdefault(label_key(label), label)
    keys = sorted(spellings, key=lambda key: (0, len(key), key) if key.isdecimal() else (1, 0, key))
    return tuple(spellings[key] for key in keys)
