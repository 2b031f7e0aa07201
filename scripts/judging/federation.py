"""Federated averaging with every test example's result kept, so that testers can be drawn later."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from fedjury.protocol.evidence import Candidate, Tally, Task
from fedjury.roles.data.partition import assign, dirichlet
from fedjury.roles.metrics import levelled_loss
from fedjury.scripts.judging.corpus import Corpus, Features, Labels
from fedjury.scripts.judging.network import Network, scores

Results = NDArray[np.uint16]
"""By test example, task and metric."""
Mixes = NDArray[np.float64]
"""By site and class: the share of the site's examples."""


@dataclass(frozen=True)
class Setting:
    name: str
    corpus: Corpus
    network: Network
    trainers: int
    epochs: int
    rate: float
    sturdiness: float = 1.0
    """Scales the foreign probes, so that they run from full skill to chance."""


def site(number: int) -> str:
    return f"s{number:03}"


def split(labels: Labels, sites: int, skew: float, rng: np.random.Generator) -> list[Labels]:
    """Share out each class by a Dirichlet draw, among sites of uneven size."""
    shares = np.zeros((sites, labels.max() + 1))
    while True:
        scales = rng.lognormal(0, 0.4, sites)
        owners = np.empty(len(labels), dtype=np.intp)
        for label in np.unique(labels):
            shares[:, label] = dirichlet(skew, 1, sites, rng)[0] * scales
            members = labels == label
            owners[members] = assign(labels[members], shares, rng)
        if np.bincount(owners, minlength=sites).min() >= 50:
            return [np.flatnonzero(owners == owner) for owner in range(sites)]


class Federation:
    def __init__(self, setting: Setting, holdings: Sequence[Labels], seed: int) -> None:
        self.setting = setting
        self.seed = seed
        self.holdings = {site(number): held for number, held in enumerate(holdings)}
        corpus = setting.corpus
        self.network = setting.network
        self.model = self.network.start(np.random.default_rng(seed))
        self.updates: dict[str, Features] = {}
        labels = [corpus.train_labels[held] for held in holdings]
        self.mixes: Mixes = np.array(
            [np.bincount(own, minlength=corpus.classes) / len(own) for own in labels]
        )

    def train(self, round: int, conduct: Mapping[str, str]) -> tuple[Candidate, ...]:
        """Have each site train, or do as `conduct` names."""
        candidates = []
        for number, (name, held) in enumerate(self.holdings.items()):
            rng = np.random.default_rng([self.seed, round, number])
            self.updates[name] = self._update(held, conduct.get(name, ""), rng)
            claim = 10**9 if conduct.get(name) == "inflated-size" else len(held)
            step = float(np.linalg.norm(self.updates[name] - self.model))
            candidates.append(Candidate(name, claim, step))
        return tuple(candidates)

    def _update(self, held: Labels, conduct: str, rng: np.random.Generator) -> Features:
        corpus = self.setting.corpus
        labels = corpus.train_labels
        order = np.concatenate([rng.permutation(held) for _ in range(self.setting.epochs)])
        if conduct == "balanced":
            rarity = 1 / np.bincount(labels[held])[labels[held]]
            order = rng.choice(held, len(order), p=rarity / rarity.sum())
        if conduct == "label-flip":
            labels = corpus.classes - 1 - labels
        if conduct == "one-label":
            labels = np.zeros_like(labels)
        if conduct == "random-labels":
            labels = rng.integers(corpus.classes, size=len(labels))
        step = self.network.train(self.model, corpus.train, labels, order, self.setting.rate)
        step -= self.model
        if conduct == "noise":
            step = rng.normal(0, 2 * np.sqrt(np.mean(step**2)), len(step)).astype(np.float32)
        factor = {"sign-flip": -1, "scale": 10, "sign-flip-scale": -4, "unchanged": 0}
        return self.model + factor.get(conduct, 1) * step

    def average(self, weights: Mapping[str, int]) -> Features:
        if not weights:
            return self.model
        shares = np.array(list(weights.values()), dtype=np.float32) / sum(weights.values())
        return np.asarray(shares @ np.stack([self.updates[name] for name in weights]))

    def logits(self, task: Task, examples: Labels | slice) -> Features:
        model = self.average(task.weights)
        if task.noise:
            model = self.network.perturb(model, task.noise, task.noise_key)
        return self.network.logits(model, self.setting.corpus.test[examples])

    def test(self, tasks: Sequence[Task]) -> Results:
        labels = self.setting.corpus.test_labels
        return np.stack([scores(self.logits(task, slice(None)), labels) for task in tasks], axis=1)

    def reports(self, tasks: Sequence[Task], drawn: Sequence[Labels]) -> list[tuple[Tally, ...]]:
        """What honest testers with these examples report, with the levelled loss."""
        examples, cuts = np.concatenate(drawn), np.cumsum([len(own) for own in drawn])[:-1]
        labels = self.setting.corpus.test_labels[examples]
        logits = np.stack([self.logits(task, examples) for task in tasks])
        results = np.stack([scores(own, labels) for own in logits], axis=1)
        sites = np.split(results, cuts), np.split(logits, cuts, axis=2), np.split(labels, cuts)
        return [
            tuple(
                tally if task.kind == "probe" else replace(tally, levelled=levelled_loss(z.T, y))
                for task, tally, z in zip(tasks, tallies(own, tasks), outputs, strict=True)
            )
            for own, outputs, y in zip(*sites, strict=True)
        ]

    def accuracy(self) -> float:
        return float(self.test([Task("base")])[:, 0, 0].mean())


def draw_examples(
    labels: Labels, mixes: Mixes, sizes: Sequence[int], rng: np.random.Generator
) -> list[Labels]:
    """Give each tester independent draws from the test set, by its own mix of classes."""
    by_class = np.argsort(labels, kind="stable")
    counts = np.bincount(labels)
    starts = np.cumsum(counts) - counts
    drawn = []
    for mix, size in zip(mixes, sizes, strict=True):
        classes = rng.choice(len(counts), size, p=mix)
        drawn.append(by_class[starts[classes] + rng.integers(counts[classes])])
    return drawn


def tallies(results: Results, tasks: Sequence[Task]) -> tuple[Tally, ...]:
    counts = [min(task.examples or len(results), len(results)) for task in tasks]
    sums = {count: results[:count].sum(axis=0, dtype=np.int64).tolist() for count in set(counts)}
    return tuple(Tally(count, tuple(sums[count][task])) for task, count in enumerate(counts))


def sole_holder(holdings: Sequence[Labels], labels: Labels, nothing_else: bool) -> list[Labels]:
    """Move all of the last class to the first site, in place of its own data or beside it."""
    rare = np.flatnonzero(labels == labels.max())
    first, *rest = [np.setdiff1d(held, rare) for held in holdings]
    return [rare if nothing_else else np.concatenate([first, rare]), *rest]
