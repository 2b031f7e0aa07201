"""What is wrong with a piece of data, and where."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, TypeVar

from fedjury.protocol.errors import FedjuryError

T = TypeVar("T")

MAX_PROBLEMS = 200
MAX_COUNTED = 1_000_000
"""A bad cell takes ten times as long as a good one, so reading ends after so many."""


class Problem(NamedTuple):
    """What a reader yields in place of an example that it cannot read."""

    where: str
    text: str
    kind: str = ""
    """Shared by repeats of one problem whose texts differ, as by quoting a cell."""

    def __str__(self) -> str:
        return f"{self.where}: {self.text}"


class DataError(FedjuryError):
    def __init__(self, *problems: Problem) -> None:
        more = " (`fedjury check` lists more problems)" if len(problems) > 1 else ""
        super().__init__(f"{problems[0]}{more}")
        self.problems = problems


class Problems:
    """Collects them so that the repeats of one kind crowd out no other kind."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._found: list[tuple[int, Problem]] = []
        """Each with its place among those of its kind."""

    def add(self, problem: Problem) -> None:
        kind = problem.kind or problem.text
        self._counts[kind] += 1
        if self._counts[kind] <= MAX_PROBLEMS:
            self._found.append((self._counts[kind], problem))

    def reading(self, items: Iterable[T]) -> Iterator[T]:
        """The items, until there are enough problems. A reader's DataError is added."""
        try:
            for item in items:
                yield item
                if len(self._counts) >= MAX_PROBLEMS or self._counts.total() >= MAX_COUNTED:
                    return
        except DataError as error:
            for problem in error.problems:
                self.add(problem)

    def check(self, source: object, is_empty: bool) -> None:
        """Raise DataError with the first few of each kind, or else if the source is empty."""
        if found := self._found:
            listed = sorted(range(len(found)), key=lambda at: found[at][0])[:MAX_PROBLEMS]
            raise DataError(*(found[at][1] for at in sorted(listed)))
        if is_empty:
            raise DataError(Problem(str(source), "it holds no examples; check the path"))


def quoted(text: str) -> str:
    """A user's text, short and with its control characters spelled out."""
    return repr(text if len(text) <= 60 else text[:60] + "...")


@contextmanager
def reading(path: Path, remedy: str) -> Iterator[None]:
    """Libraries raise many kinds of error for a damaged file. Raises DataError in their place."""
    try:
        yield
    except FedjuryError:
        raise
    except Exception as error:
        cause = " ".join(str(error).split())[:200].rstrip(".")
        raise DataError(Problem(str(path), f"it cannot be read ({cause}); {remedy}")) from None
