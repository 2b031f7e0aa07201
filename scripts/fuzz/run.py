"""Running a target's cases. Each case follows from its number."""

import asyncio
import time
import traceback
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from random import Random

from fedjury.protocol.errors import FedjuryError
from fedjury.scripts.fuzz.targets import Case

HANG_SECONDS = 60


@dataclass
class Result:
    endings: Counter[str] = field(default_factory=Counter)
    """How many cases were taken, refused, or crashed."""
    crashes: dict[str, str] = field(default_factory=dict)
    """The first case and its traceback, by the line that raised."""
    slowest: float = 0
    """The most CPU seconds that a case took."""


async def run(case: Case, numbers: Iterable[int]) -> Result:
    result = Result()
    for number in numbers:
        began, ending = time.process_time(), "taken"
        try:
            async with asyncio.timeout(HANG_SECONDS):
                await case(Random(number))
        except FedjuryError:
            ending = "refused"
        except Exception as error:
            ending, place = "crashed", traceback.extract_tb(error.__traceback__)[-1]
            told = f"case {number}:\n{''.join(traceback.format_exception(error))}"
            result.crashes.setdefault(f"{place.filename}:{place.lineno}", told)
        result.endings[ending] += 1
        result.slowest = max(result.slowest, time.process_time() - began)
    return result
