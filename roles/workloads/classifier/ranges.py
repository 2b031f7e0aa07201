"""Refusing inputs of another shape or, where that is plain, in other units than the job's."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from fedjury.roles.data.examples import Example
from fedjury.roles.data.problems import DataError, Problem, quoted
from fedjury.roles.data.scaling import LIMIT
from fedjury.roles.workloads.classifier.settings import ClassifierSettings

FAR = 100
"""Spreads from the center: no outlier, but a mistake."""
FLAT = 1 / 32
"""Of a spread. Images whose values all lie this close together would look blank."""
ENOUGH = 5
_REMEDY = "convert them to the submitter's units, or set `center` and `spread` in the job"


def checked(
    settings: ClassifierSettings,
    names: Sequence[str],
    path: Path,
    found: Iterable[Example | Problem],
    singly: bool = False,
) -> Iterator[Example | Problem]:
    """`names` are a table's inputs. With `singly`, each example must be fit to predict from."""
    center, spread = np.array(settings.center), np.array(settings.spread)
    vectors = len(settings.shape) == 1
    clipped, known = np.zeros((2, settings.shape[0] if vectors else 2), np.int64)
    low, high = np.inf, -np.inf

    def name(index: int) -> str:
        return quoted(names[index]) if names else f"x[:, {index}]" if vectors else "x"

    for example in found:
        if isinstance(example, Problem):
            yield example
            continue
        x = example.x
        if x.shape != settings.shape:
            text = f"its shape is {list(x.shape)}, not {list(settings.shape)} as in the job"
            raise DataError(Problem(example.where, f"{text}; save it like the submitter's data"))
        if not vectors:
            x = np.array([np.fmin.reduce(x, None), np.fmax.reduce(x, None)], np.float64)
            low, high = np.fmin(low, x[0]), np.fmax(high, x[1])
        distance = np.abs(x - center) / spread
        if singly and (distance > FAR).any():
            what = name(int((distance > FAR).argmax()))
            yield Problem(
                example.where, f"{what} lies far outside the job's range; check its units"
            )
        elif singly and np.isnan(x).all():
            yield Problem(example.where, "all of its inputs are empty; fill them in")
        else:
            # Arrays may be pixels, of which some are rightly far at a site with other classes.
            clipped += distance > (LIMIT if names else FAR)
            known += ~np.isnan(x)
            yield example

    if (lost := 2 * clipped > np.maximum(known, ENOUGH)).any():
        text = f"most values of {name(int(lost.argmax()))} lie far outside the job's range"
        raise DataError(Problem(str(path), f"{text}; {_REMEDY}"))
    if 0 < high - low < FLAT * spread[0] and known[0] >= ENOUGH:
        text = f"its values run only from {low:g} to {high:g}, far less than the job's"
        raise DataError(Problem(str(path), f"{text}; {_REMEDY}"))
