"""A job's dictionary: what each of a table's columns is. It holds nothing about any patient."""

import math
from typing import Annotated, Literal

from msgspec import Meta

from fedjury.protocol.codec import Value

OTHER = "*"
"""The category of all values that the job does not list."""


class Entry(Value, frozen=True):
    type: Literal["", "number", "category", "flag", "text", "ignore"] = ""
    """By default a category if it has `values`, and else a number."""
    unit: str = ""
    range: tuple[float, float] | None = None
    """The least and the most that is plausible."""
    missing: tuple[str | int | float, ...] = ()
    """Codes for an unknown value."""
    center: float | None = None
    spread: Annotated[float, Meta(gt=0)] | None = None
    values: tuple[str | int, ...] = ()
    size: Annotated[int, Meta(ge=1, le=1 << 16)] = 256
    """Of a text's vector."""
    note: str = ""

    def __post_init__(self) -> None:
        numbers = (*(self.range or ()), self.center or 0, self.spread or 0)
        if not all(map(math.isfinite, numbers)) or (self.range and self.range[0] >= self.range[1]):
            raise ValueError("`range` must rise, and it, `center` and `spread` must be finite")
        if self.values and self.kind not in ("category", "ignore"):
            raise ValueError("only a category has `values`")

    @property
    def kind(self) -> str:
        return self.type or ("category" if self.values else "number")

    @property
    def scaling(self) -> tuple[float, float] | None:
        """A number's center and spread, if the entry gives them or its range suggests them."""
        center, spread = self.center, self.spread
        if self.range:
            center = sum(self.range) / 2 if center is None else center
            spread = spread or (self.range[1] - self.range[0]) / 6
        return None if center is None or spread is None else (center, spread)

    @property
    def is_whole(self) -> bool:
        return bool({"number": self.scaling, "category": self.values}.get(self.kind, True))
