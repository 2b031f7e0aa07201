"""Reading the TOML files that people write."""

import tomllib
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from fedjury.protocol.errors import FedjuryError

T = TypeVar("T")

MAX_BYTES = 2**20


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
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise FedjuryError(f"{path} is not valid TOML; mend it: {error}") from None


def validated(path: Path, plain: object, kind: type[T]) -> T:
    """Raises FedjuryError."""
    try:
        return msgspec.convert(plain, kind)
    except msgspec.ValidationError as error:
        text = str(error).replace("Object contains unknown field", "there is no setting")
        text = text.replace("Object missing required field", "it lacks the setting")
        raise FedjuryError(f"mend {path}: {text.replace(' - at `$.', ', at `')}") from None
