"""A model's headline figure on a site's examples, and that of the best constant answer."""

from abc import ABC, abstractmethod
from collections import defaultdict
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from fedjury.protocol.evidence import Estimate
from fedjury.protocol.job import WorkloadSpec
from fedjury.protocol.tensors import Array
from fedjury.protocol.work import Headline
from fedjury.roles.data.examples import Dataset
from fedjury.roles.deployment.headline import FEW, balanced_classes, is_classifier
from fedjury.roles.deployment.rates import Z_95
from fedjury.roles.metrics import bounded
from fedjury.roles.pytorch.evaluator import Evaluator
from fedjury.roles.workload import Workload
from fedjury.roles.workloads.outcomes.multilabel import MultiLabel
from fedjury.roles.workloads.outcomes.survival import Survival

Z_ONE_SIDED = 1.6448536269514722
"""A model that knows nothing leads by so many standard errors one time in twenty."""
SURE = 20.0
"""A logit that leaves no doubt."""
MOST_CHANNELS = 32
PAIRS_AT_ONCE = 1 << 22


class Yardstick(ABC):
    """An *observation* is all that the figure needs to know of a model's answer to one example."""

    name: str
    higher_is_better = True

    def __init__(self, workload: Any, data: Dataset) -> None:
        self.workload, self.data = workload, data

    @abstractmethod
    def observe(self, evaluator: Evaluator, module: torch.nn.Module, first: Array) -> Array:
        """`first` holds each example's value of the workload's first metric."""

    @abstractmethod
    def constant(self, evaluator: Evaluator, module: torch.nn.Module, rows: Array) -> Array:
        """The observations of the best answer that is the same for all these examples."""

    @abstractmethod
    def figure(self, observed: Array, rows: Array) -> tuple[float, Array]:
        """With each example's part in its error, its *influence*."""

    def can_tell(self, rows: Array) -> bool:
        """Whether these examples are enough to tell a model from a constant answer."""
        return self.data.count_patients(rows) >= 2 * FEW

    def interval(self, value: float, influence: Array, rows: Array) -> Estimate:
        """It takes each patient's examples together."""
        owners = np.unique(self.data.patients[rows], return_inverse=True)[1]
        margin = Z_95 * float(
            np.linalg.norm([*np.bincount(owners, influence), *self._unseen(rows)])
        )
        return Estimate(value, value - margin, value + margin)

    def _unseen(self, rows: Array) -> list[float]:
        """The influence of patients who could have differed, though none of these did."""
        return []

    def gain(self, observed: Array, rival: Array, rows: Array) -> Estimate:
        """Positive is better."""
        (new, its), (old, theirs) = self.figure(observed, rows), self.figure(rival, rows)
        return self.interval(new - old if self.higher_is_better else old - new, its - theirs, rows)

    def is_clear(self, observed: Array, rival: Array, rows: Array) -> bool:
        """Whether it is better by more than chance."""
        gain = self.gain(observed, rival, rows)
        return self.can_tell(rows) and gain.value > (gain.value - gain.low) / Z_95 * Z_ONE_SIDED

    def headline(
        self, evaluator: Evaluator, module: torch.nn.Module, first: Array, rows: Array
    ) -> Headline:
        observed = self.observe(evaluator, module, first)
        constant = self.constant(evaluator, module, rows)
        return Headline(
            self.name,
            self.higher_is_better,
            self.figure(observed, rows)[0],
            self.figure(constant, rows)[0],
            self.is_clear(observed, constant, rows),
            self.can_tell(rows),
            self.data.count_patients(rows),
        )


def yardstick(workload: Workload, spec: WorkloadSpec, data: Dataset, balance: bool) -> Yardstick:
    """With `balance`, a classifier's classes count alike even if none is rare."""
    if isinstance(workload, Survival):
        return Concordance(workload, data)
    if isinstance(workload, MultiLabel):
        return _Labels(workload, data, balance=True)
    return _Classes(workload, data, balance) if is_classifier(spec) else _Mean(workload, data)


class _Classes(Yardstick):
    """The mean, over strata, of the share of right answers. A stratum is a class, or all."""

    def __init__(self, workload: Workload, data: Dataset, balance: bool) -> None:
        super().__init__(workload, data)
        self._truth = data.y.reshape(len(data.y), -1).astype(np.int64)
        """A column for each question, with -1 where the answer is unknown."""
        counts = (np.bincount(column[column >= 0]).tolist() for column in self._truth.T)
        self._balanced = [balanced_classes(own, balance) for own in counts]
        self.name = "balanced accuracy" if any(self._balanced) else workload.metrics[0].name

    def _strata(self, rows: Array) -> list[tuple[int, Array]]:
        found = []
        for question, classes in enumerate(self._balanced):
            truth = self._truth[rows, question]
            masks = [truth == k for k in classes] if any(self._balanced) else [truth >= 0]
            found += [(question, mask) for mask in masks if mask.any()]
        return found or [(0, np.ones(len(rows), bool))]

    def observe(self, evaluator: Evaluator, module: torch.nn.Module, first: Array) -> Array:
        return first[:, None] > 0

    def constant(self, evaluator: Evaluator, module: torch.nn.Module, rows: Array) -> Array:
        truth = self._truth[rows]
        worth = np.zeros((truth.shape[1], truth.max() + 2))
        for question, mask in self._strata(rows):
            np.add.at(worth[question], truth[mask, question], 1 / mask.sum())
        return np.asarray(truth == worth.argmax(axis=1))

    def figure(self, observed: Array, rows: Array) -> tuple[float, Array]:
        strata, influence, shares = self._strata(rows), np.zeros(len(rows)), []
        for question, mask in strata:
            shares.append((right := observed[mask, question]).mean())
            influence[mask] += (right - shares[-1]) / len(right) / len(strata)
        return float(np.mean(shares)), influence

    def _unseen(self, rows: Array) -> list[float]:
        """One in each stratum."""
        strata = self._strata(rows)
        return [1 / mask.sum() / len(strata) for _, mask in strata]

    def can_tell(self, rows: Array) -> bool:
        counts = (np.bincount(own[own >= 0], minlength=1) for own in self._truth[rows].T)
        return super().can_tell(rows) and any(own.sum() - own.max() >= FEW for own in counts)


class _Labels(_Classes):
    def observe(self, evaluator: Evaluator, module: torch.nn.Module, first: Array) -> Array:
        right = [((z > 0) == (y > 0)) & z.isfinite() for z, y in evaluator.outputs(module)]
        return torch.cat(right).cpu().numpy()


class Concordance(Yardstick):
    """Harrell's. One who is censored at the time of another's event has outlived that one."""

    name = "concordance"

    def observe(self, evaluator: Evaluator, module: torch.nn.Module, first: Array) -> Array:
        risks = [self.workload.risk(outputs) for outputs, _ in evaluator.outputs(module)]
        return torch.cat(risks).nan_to_num().cpu().numpy()

    def constant(self, evaluator: Evaluator, module: torch.nn.Module, rows: Array) -> Array:
        return np.zeros(len(rows))

    def figure(self, observed: Array, rows: Array) -> tuple[float, Array]:
        times, events = self.data.y[rows].T
        pairs, ordered = np.zeros((2, len(rows)))
        struck, step = np.flatnonzero(events), max(1, PAIRS_AT_ONCE // len(rows))
        for start in range(0, len(struck), step):
            at = struck[start : start + step]
            first = (times[at, None] < times) | ((times[at, None] == times) & (events == 0))
            right = first * (1 + np.sign(observed[at, None] - observed)) / 2
            for totals, each in ((pairs, first), (ordered, right)):
                totals += each.sum(axis=0)
                totals[at] += each.sum(axis=1)
        if not pairs.any():
            return 0.5, pairs
        value = float(ordered.sum() / pairs.sum())
        return value, 2 * (ordered - value * pairs) / pairs.sum()

    def can_tell(self, rows: Array) -> bool:
        return super().can_tell(rows) and bool(self.data.y[rows, 1].sum() >= FEW)


class _Mean(Yardstick):
    """Of the first metric, whatever that measures."""

    def __init__(self, workload: Workload, data: Dataset) -> None:
        super().__init__(workload, data)
        self._metric = workload.metrics[0]
        self.name, self.higher_is_better = self._metric.name, self._metric.higher_is_better

    def observe(self, evaluator: Evaluator, module: torch.nn.Module, first: Array) -> Array:
        return first

    def figure(self, observed: Array, rows: Array) -> tuple[float, Array]:
        values = observed / self._metric.scale
        return float(values.mean()), (values - values.mean()) / len(values)

    def constant(self, evaluator: Evaluator, module: torch.nn.Module, rows: Array) -> Array:
        """Tries each channel at every pixel, and searches if the outputs are plain numbers."""
        tried, plain = defaultdict[int, list[Array]](list), []
        for outputs, y in evaluator.outputs(module):
            leaves = [own for own in tree_leaves(outputs) if isinstance(own, torch.Tensor)]
            channels = max((own.shape[1] for own in leaves if own.ndim > 1), default=1)
            for channel in range(-1, min(channels, MOST_CHANNELS)):
                sure = tree_map_only(torch.Tensor, partial(_sure, channel), outputs)
                tried[channel].append(self._measure(sure, y))
            if isinstance(outputs, torch.Tensor) and outputs.ndim <= 2:
                plain.append((outputs, y))
        found = [*map(np.concatenate, tried.values()), *self._searched(plain)]
        whole = (bounded(own[None], [self._metric])[0] for own in found if len(own) == len(rows))
        return np.asarray((max if self.higher_is_better else min)(whole, key=np.ndarray.sum))

    def _searched(self, batches: list[tuple[torch.Tensor, Any]]) -> list[Array]:
        """From the model's mean answer on."""
        from scipy.optimize import minimize  # Slow, and every worker imports this module.

        if len({outputs.shape[1:] for outputs, _ in batches}) != 1:
            return []
        mean = torch.cat([outputs for outputs, _ in batches]).double().nan_to_num(0, 0, 0).mean(0)

        def values(point: Array) -> Array:
            answer = torch.from_numpy(point).reshape(mean.shape)
            return np.concatenate([self._measure(answer.to(z).expand_as(z), y) for z, y in batches])

        def cost(point: Array) -> float:
            sign = -1 if self.higher_is_better else 1
            return float(np.nan_to_num(sign * values(point).mean(), nan=1e30, posinf=1e30))

        start = mean.cpu().numpy().ravel()
        best = minimize(cost, start, method="Powell", options={"maxfev": 200}).x
        return [values(start), values(best)]

    def _measure(self, outputs: Any, y: Any) -> Array:
        # A workload may refuse what its model could never give, such as a negative probability.
        with suppress(RuntimeError, ValueError):
            return np.asarray(self.workload.measure(outputs, y)[0].double().cpu().numpy())
        return np.full(len(tree_leaves(y)[0]), np.nan)


def _sure(channel: int, outputs: torch.Tensor) -> torch.Tensor:
    """Yes in one channel and no in the others, or with -1 in all."""
    answer = torch.full_like(outputs, -SURE if outputs.is_floating_point() else 0)
    if channel >= 0 and outputs.ndim:
        answer.reshape(len(outputs), *outputs.shape[1:] or (1,))[:, channel : channel + 1] = SURE
    return answer
