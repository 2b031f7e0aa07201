"""Reading the TOML files that people write."""

import difflib
import re
import tomllib
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from fedjury.protocol.codec import decode, encode
from fedjury.protocol.errors import FedjuryError, InvalidError

T = TypeVar("T", bound=msgspec.Struct)

MAX_BYTES = 2**20

_WORDS = {
    "Object contains unknown field": "there is no setting",
    "Object missing required field": "it lacks the setting",
    "Invalid enum value": "there is no choice",
    " - at `key` in `$.": ", in `",
    " - at `$.": ", at `",
    "Expected": "expected",
    "`object`": "a table",
    "`array`": "a list in square brackets",
    "`str`": "text in quotes",
    "`int`": "a whole number",
    "`float`": "a number",
    "`bool`": "true or false",
    "`array | null`": "a list in square brackets",
}


def read_toml(path: Path) -> dict[str, Any]:
    """Raises FedjuryError."""
    with path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise FedjuryError(f"{path} is larger than {MAX_BYTES >> 20} MiB; is it the right file?")
    try:
        return tomllib.loads(data.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise FedjuryError(f"{path} is not UTF-8 text; save it as that") from None
    except (ValueError, RecursionError) as error:
        raise FedjuryError(f"{path} is not valid TOML; mend it: {error}") from None


def validated(path: Path, plain: dict[str, Any], kind: type[T]) -> T:
    """Raises FedjuryError."""
    if type(version := plain.get("format")) is int and version > 1:
        raise FedjuryError(f"{path} has format {version}, from a newer fedjury; upgrade to read it")
    try:
        value = msgspec.convert(plain, kind)
    except msgspec.ValidationError as error:
        raise FedjuryError(f"mend {path}: {_in_plain_words(str(error), plain, kind)}") from None
    try:
        # Free-form tables must survive the way to other sites. A date would turn into text.
        return decode(kind, encode(value))
    except (InvalidError, OverflowError, ValueError, RecursionError):
        raise FedjuryError(f"mend {path}: a number is too large or a table too deep") from None


def _in_plain_words(error: str, plain: dict[str, Any], kind: type[msgspec.Struct]) -> str:
    fields = kind.__struct_fields__
    if found := re.search(r"(?:unknown|required) field `([^`]*)`", error):
        name = found[1]
        nested = "- at" in error or any(name in v for v in plain.values() if isinstance(v, dict))
        if name in fields and nested:
            return f"`{name}` stands below a [table] heading; move it above the first one"
        if name not in fields and (close := difflib.get_close_matches(name.lower(), fields, 1)):
            error += f"; is it `{close[0]}`?" * ("- at" not in error)
    for jargon, words in _WORDS.items():
        error = error.replace(jargon, words)
    return error
