"""Figures, their targets, and the tables that show them."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from fedjury.protocol.errors import FedjuryError


class AbsentError(FedjuryError):
    """Something that a measure needs is not on this machine."""


@dataclass(frozen=True)
class Target:
    sense: Literal["at most", "under", "at least"]
    bound: float

    def is_met(self, value: float) -> bool:
        if value == self.bound:
            return self.sense != "under"
        return (value > self.bound) == (self.sense == "at least")


@dataclass(frozen=True)
class Figure:
    value: float
    note: str = ""


@dataclass(frozen=True)
class Measure:
    name: str
    unit: str
    target: Target | None
    """None for a figure that only informs."""
    take: Callable[[], Figure]


@dataclass(frozen=True)
class Row:
    measure: Measure
    value: float | None
    note: str
    failed: bool = False
    """Whether there is no value because something broke, rather than because it is absent."""

    @property
    def met(self) -> bool | None:
        if self.failed:
            return False
        if self.value is None or self.measure.target is None:
            return None
        return self.measure.target.is_met(self.value)

    @property
    def target(self) -> str | None:
        target = self.measure.target
        return f"{target.sense} {target.bound:g} {self.measure.unit}" if target else None

    def document(self) -> dict[str, Any]:
        return {
            "measure": self.measure.name,
            "value": self.value,
            "unit": self.measure.unit,
            "target": self.target,
            "met": self.met,
            "note": self.note,
        }

    def cells(self) -> tuple[str, ...]:
        value = "unmeasured" if self.value is None else f"{short(self.value)} {self.measure.unit}"
        met = {True: "yes", False: "**no**", None: ""}[self.met]
        return self.measure.name, value, self.target or "", met, self.note


def take(measure: Measure) -> Row:
    try:
        figure = measure.take()
    except AbsentError as error:
        return Row(measure, None, str(error))
    except FedjuryError as error:
        return Row(measure, None, f"failed: {error}", failed=True)
    return Row(measure, figure.value, figure.note)


def short(number: float) -> str:
    return f"{number:,.0f}" if abs(number) >= 100 else f"{number:.3g}"


def markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def line(cells: Sequence[str]) -> str:
        return "| " + " | ".join(" ".join(c.split()).replace("|", r"\|") for c in cells) + " |"

    return "\n".join(map(line, [header, ["---"] * len(header), *rows]))
