"""Counting a site's patients to draft a job: exactly, or through the privacy gate.

Every method takes one row for each patient. What is chosen next depends only on earlier answers,
so a private census costs the sum of its questions, which `spent` adds up.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from fedjury.protocol.errors import PermanentError
from fedjury.protocol.privacy.accounting import rough
from fedjury.protocol.tensors import Array

MIN_HOLDERS = 3
"""Even an exact census names no value that fewer patients have."""
NAME_DEVIATIONS, NAME_DELTA, NAME_COST = 5.62, 1e-8, 0.004
"""Noise lifts a name that one patient has over the threshold with a chance of `NAME_DELTA`.

That adds to δ, and is paid for by `NAME_COST`, which lowers δ by more at any ε up to the largest.
"""
PAIRS = (("0", "1"), ("no", "yes"), ("false", "true"), ("negative", "positive"), ("female", "male"))
KNOWN_NAMES = frozenset(
    spelled(name)
    for name in (*map(str, range(20)), *"ynmf", *(name for pair in PAIRS for name in pair))
    for spelled in (str.lower, str.upper, str.title)
)
"""These get noise whether or not a patient has them, so they need no such threshold."""


class Noise(Protocol):
    def noisy_counts(self, cells: Array, width: int, cost: float) -> Array: ...

    def noisy_rows(self, rows: Array, cost: float) -> Array: ...

    def random(self) -> np.random.Generator: ...


def fine(size: float) -> float:
    """Noise that need be no smaller, since sampling moves a count of so many patients as much."""
    return float(0.75 * size**0.5)


def too_few(what: str) -> PermanentError:
    return PermanentError(
        f"this site has too few patients for a private job to learn {what}; write the "
        "settings with `fedjury draft DIR JOB.toml -o NEW.toml`, read what they disclose, and "
        "submit that file"
    )


class Census:
    def __init__(self, gate: Noise | None = None, job_cost: float = 0.0) -> None:
        self.gate, self._job_cost = gate, job_cost
        self.spent = 0.0
        self.random = gate.random() if gate else np.random.default_rng(0)

    def _charge(self, share: float, enough: float) -> float:
        """At most that share of the job's cost, and less where patients are many."""
        cost = float(min(share * self._job_cost, enough))
        self.spent += cost
        return cost

    def one_each(self, patients: Array) -> Array:
        """A row for each patient, at random."""
        if (patients[1:] > patients[:-1]).all():
            return np.arange(len(patients))
        rows = self.random.permutation(len(patients))
        return np.sort(rows[np.unique(patients[rows], return_index=True)[1]])

    def chosen(self, patients: Array, most: int) -> Array:
        """About `most` rows. In a private census, no two of them are one patient's."""
        if not self.gate:
            return np.sort(self.random.permutation(len(patients))[:most])
        rows = self.one_each(patients)
        # Each by a draw of its own: with a fixed number, one patient would displace another.
        return np.asarray(rows[self.random.random(len(rows)) < most / rough(len(rows))])

    def size(self, patients: int) -> float:
        counts, _ = self.counts(np.zeros((patients, 1), int), 1, 0.015, rough(patients) / 50)
        return max(1.0, float(counts[0, 0]))

    def counts(self, cells: Array, width: int, share: float, error: float) -> tuple[Array, float]:
        """How many patients have each of `width` values, by column, and the noise's deviation.

        A deviation of `error` is small enough.
        """
        columns = cells.shape[1]
        places = cells + width * np.arange(columns)
        if not self.gate:
            return np.bincount(places.ravel(), minlength=columns * width).reshape(-1, width), 0.0
        cost = self._charge(share, columns / error**2)
        counts = self.gate.noisy_counts(places, columns * width, cost)
        return counts.reshape(-1, width), (columns / cost) ** 0.5

    def sums(self, rows: Array, share: float, error: float) -> tuple[Array, float]:
        """The same for an array by patient and column, of vectors no longer than 1."""
        assert self.gate
        columns = rows.shape[1]
        cost = self._charge(share, columns / error**2)
        sums = self.gate.noisy_rows(rows.reshape(len(rows), -1) / columns**0.5, cost)
        return sums.reshape(rows.shape[1:]) * columns**0.5, (columns / cost) ** 0.5

    def names(
        self, columns: Sequence[Sequence[str]], share: float, error: float
    ) -> tuple[list[dict[str, float]], float]:
        """By column, the values that may be named, with their counts; and the count it takes."""
        if not self.gate:
            tallies = (Counter(column).items() for column in columns)
            return [{v: n for v, n in own if n >= MIN_HOLDERS} for own in tallies], MIN_HOLDERS
        domains = [sorted({*column, *KNOWN_NAMES}) for column in columns]
        places = [{name: place for place, name in enumerate(domain)} for domain in domains]
        cells = [[at[name] for name in own] for at, own in zip(places, columns, strict=True)]
        counts, noise = self.counts(np.array(cells).T, max(map(len, domains)), share, error)
        # Each further column gives a patient another chance, and this more than makes up for it.
        deviations = (NAME_DEVIATIONS**2 + 2 * np.log(len(columns))) ** 0.5
        least = max(MIN_HOLDERS, 1 + deviations * noise)
        known = max(MIN_HOLDERS, 4.2 * noise)
        self.spent += NAME_COST
        return [
            {
                name: count
                for name, count in zip(domain, own.tolist(), strict=False)
                if count >= (known if name in KNOWN_NAMES else least)
            }
            for domain, own in zip(domains, counts, strict=True)
        ], least
