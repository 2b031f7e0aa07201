"""A site's own file, which says how its table's names, spellings and units become the job's."""

import math
from pathlib import Path
from typing import Literal

import msgspec
import tomli_w

from fedjury.protocol.codec import Value
from fedjury.roles.data.labels import column_key
from fedjury.roles.data.problems import DataError, Problem


class Column(Value, frozen=True):
    name: str = ""
    """In the site's table."""
    factor: float | None = None
    offset: float = 0.0
    """The job's value is the site's times `factor`, plus this."""
    missing: tuple[str | int | float, ...] = ()
    values: dict[str, str | int | float] = {}
    """The job's spelling, by the site's."""

    def __post_init__(self) -> None:
        if self.factor == 0 or not math.isfinite((self.factor or 1) + self.offset):
            raise ValueError("`factor` and `offset` must be finite, and `factor` not 0")


class Mapping(Value, frozen=True):
    encoding: str = "utf-8-sig"
    decimal: Literal["", ".", ","] = ""
    sheet: str = ""
    columns: dict[str, str | Column] = {}
    """By the job's names. Text alone is a `name`."""

    def __post_init__(self) -> None:
        if len(set(map(column_key, self.columns))) < len(self.columns):
            raise ValueError("two of its `columns` have the same name")
        if any(isinstance(self.columns.get(key), str) for key in ("encoding", "decimal", "sheet")):
            raise ValueError("`encoding`, `decimal` and `sheet` must stand above [columns]")


def mapping_file(table: Path) -> Path:
    """The table's own, or else the one for all the tables in its folder, if that exists."""
    own, shared = table.parent / f"{table.stem}.mapping.toml", table.parent / "mapping.toml"
    return shared if shared.exists() and not own.exists() else own


def read_mapping(table: Path) -> Mapping:
    """Raises DataError."""
    if not (file := mapping_file(table)).exists():
        for name in (f"{table.name}.mapping.toml", f"{file.name}.txt", "mapping.toml.txt"):
            if (table.parent / name).exists():
                raise DataError(Problem(str(table.parent / name), f"rename it to {file.name}"))
        return Mapping()
    try:
        mapping = msgspec.toml.decode(file.read_text("utf-8-sig"), type=Mapping)
        "".encode(mapping.encoding)
    except (OSError, ValueError, LookupError, msgspec.DecodeError) as error:
        raise DataError(Problem(str(file), f"mend it, as TOML in UTF-8: {error}")) from None
    return mapping


def toml(value: object) -> str:
    """On one line."""
    if isinstance(value, dict):
        pairs = (tomli_w.dumps({key: 0})[:-2] + toml(item) for key, item in value.items())
        return f"{{ {', '.join(pairs)} }}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(toml, value))}]"
    whole = isinstance(value, float) and value.is_integer() and abs(value) < 1e15
    return f"{value:.0f}" if whole else tomli_w.dumps({"x": value})[4:-1]


def advice(table: Path, /, **lines: object) -> str:
    """What to write for these columns."""
    written = " and ".join(f"`{toml({name: line})[2:-2]}`" for name, line in lines.items())
    return f"write {written} under [columns] in {mapping_file(table)}"
