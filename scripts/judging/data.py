"""The data sets, each partitioned among sites, with examples that no site gets."""

import csv
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fedjury.node.demo.digits import read_digits
from fedjury.node.simulation.examples import completed, read_examples
from fedjury.protocol.tensors import Array
from fedjury.roles.data.partition import assign, dirichlet, fit_shares
from fedjury.scripts import fashion_mnist

NATURAL = ("heart", "dialysis")
"""These come with their sites."""
BAG = 8


class Part(NamedTuple):
    x: Array
    y: Array

    def only(self, rows: Array) -> "Part":
        return Part(self.x[rows], self.y[rows])


class Split(NamedTuple):
    sites: list[Part]
    holdouts: list[Part]
    """One for each site, or one for all."""


@dataclass(frozen=True)
class Sources:
    heart: Path | None = None
    """A folder with a table for each hospital, whose last column is the label."""
    dialysis: Path | None = None
    """SurvSet's Dialysis table."""
    fashion: Path = fashion_mnist.FOLDER
    cifar: Path | None = None

    @property
    def names(self) -> list[str]:
        given = [name for name in (*NATURAL, "cifar") if getattr(self, name)]
        return ["digits", *given, *(["fashion", "rare"] if self.fashion.exists() else [])]

    def split(self, name: str, sites: int, skew: float, shape: str, seed: int) -> Split:
        """`shape` may be "tiny sites" or "sole holder"."""
        random = np.random.default_rng(seed)
        if name in NATURAL:
            every = self._centres(name)
            chosen = [every[place] for place in random.permutation(len(every))[:sites]]
            pairs = [_parted(centre, 1 / 3, random) for centre in chosen]
            return Split([rest for _, rest in pairs], [held for held, _ in pairs])
        # With "plenty", the hold-out is so large that its figure can stand for the true one.
        held, rest = _parted(self._pooled(name), 0.96 if name == "plenty" else 0.2, random)
        if name == "rare":
            # The hold-out has as many of each class, so that missing the rare one shows.
            common = np.flatnonzero(held.y == 0)[: held.y.sum()]
            held = held.only(np.append(common, np.flatnonzero(held.y)))
        counts = np.bincount(rest.y)
        sizes = np.maximum(dirichlet(10, 1, sites, random)[0], 0.2 / sites)
        if shape == "tiny sites":
            sizes[-(sites // 2) :] = 25 / len(rest.y)
        shares = fit_shares(dirichlet(skew, sites, len(counts), random), sizes, counts)
        if shape == "sole holder":
            shares[:, -1] = np.arange(sites) == 1
        owners = assign(rest.y, shares, random)
        return Split([rest.only(owners == site) for site in range(sites)], [held])

    @cache  # noqa: B019
    def _pooled(self, name: str) -> Part:
        if name == "digits":
            x, y = read_digits()
        elif name == "cifar":
            assert self.cifar
            images = read_examples(
                completed({"image_size": 8}, self.cifar / "test"), self.cifar / "test"
            )
            x, y = images.x, images.y
        else:
            x, y = fashion_mnist.read(self.fashion, "train")
            x = x.reshape(-1, 7, 4, 7, 4).mean(axis=(2, 4))
            rows = np.arange(len(y) if name == "plenty" else 6000)
            if name == "rare":
                y = (y == BAG).astype(int)
                rows = np.append(np.flatnonzero(y)[:300], np.flatnonzero(y == 0)[:5700])
            x, y = x[rows], y[rows]
        x = x.reshape(len(x), -1).astype(np.float32)
        return Part((x - x.mean(axis=0)) / x.std(), y.astype(int))

    @cache  # noqa: B019
    def _centres(self, name: str) -> list[Part]:
        if name == "heart":
            assert self.heart
            tables = [_rows(path) for path in sorted(self.heart.glob("*.csv"))]
            classes = sorted({row["label"] for table in tables for row in table})
            parts = [
                Part(
                    np.array([[*row.values()][:-1] for row in table], np.float32),
                    np.array([classes.index(row["label"]) for row in table]),
                )
                for table in tables
            ]
        else:
            assert self.dialysis
            parts = _dialysis(_rows(self.dialysis))
        pooled = np.concatenate([part.x for part in parts])
        return [Part((x - pooled.mean(axis=0)) / pooled.std(axis=0), y) for x, y in parts]


def _rows(path: Path) -> list[dict[str, str]]:
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def _dialysis(rows: list[dict[str, str]]) -> list[Part]:
    """Death within two years at the 20 largest centres, among those who were followed so long."""
    diseases = sorted({row["fac_disease"] for row in rows})
    centres: dict[str, list[list[float]]] = {}
    for row in rows:
        died = float(row["event"]) == 1 and float(row["time"]) <= 24
        if died or float(row["time"]) > 24:
            kind = [float(row["fac_disease"] == disease) for disease in diseases]
            centres.setdefault(row["fac_center"], []).append([float(row["num_age"]), *kind, died])
    largest = map(np.array, sorted(centres.values(), key=len)[-20:])
    return [Part(table[:, :-1].astype(np.float32), table[:, -1].astype(int)) for table in largest]


def _parted(part: Part, share: float, random: np.random.Generator) -> tuple[Part, Part]:
    chosen, rest = np.split(random.permutation(len(part.y)), [round(share * len(part.y))])
    return part.only(chosen), part.only(rest)
