"""What is wrong with a piece of data, and where."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from fedjury.protocol.errors import FedjuryError


class Problem(NamedTuple):
    """What a reader yields in place of an example that it cannot read."""

    where: str
    text: str

    def __str__(self) -> str:
        return f"{self.where}: {self.text}"


class DataError(FedjuryError):
    def __init__(self, *problems: Problem) -> None:
        more = " (`fedjury check` lists more problems)" if len(problems) > 1 else ""
        super().__init__(f"{problems[0]}{more}")
        self.problems = problems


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
