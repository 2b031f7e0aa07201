"""A model's clinical figures on a site's own patients, in all and by group."""

from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np
from sklearn.metrics import roc_auc_score, roc_curve

from fedjury.protocol.codec import Value
from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.job import Job, Metric
from fedjury.protocol.tensors import Array
from fedjury.roles.data.labels import column_key
from fedjury.roles.deployment.findings import Tuning
from fedjury.roles.deployment.headline import is_classifier
from fedjury.roles.deployment.rates import Z_95, Figure, auc_figure, proportion, rates
from fedjury.roles.deployment.tuning import answers, logits_of
from fedjury.roles.metrics import spreads
from fedjury.roles.pytorch.evaluator import Evaluator
from fedjury.roles.runtime.config import WorkerConfig
from fedjury.roles.runtime.workspace import Workspace

MOST_GROUPS = 20
CALIBRATION_BINS = 10


class Group(Value, frozen=True, omit_defaults=False):
    name: str
    patients: int
    figures: dict[str, Figure | None]
    """None where the group has no example to measure it on."""
    roc: tuple[tuple[float, float], ...] = ()
    """Each point's 1 - specificity, and its sensitivity."""
    calibration: tuple[tuple[float, Figure], ...] = ()
    """For each tenth of the range of probabilities: their mean, and the share of positives."""


def evaluate(
    config: WorkerConfig, job: Job, model: bytes, tuning: Tuning, path: Path | None, by: str = ""
) -> list[Group]:
    """On all the labelled data at a path, or else on the held-out patients. Raises FedjuryError."""
    workspace, spec = Workspace(config), job.workload
    workload = workspace.workload(spec)
    data = workspace.read(workload, *([path] if path else workspace.paths(spec)))
    rows = np.arange(len(data.y)) if path else data.unseen(np.concatenate([data.test, data.final]))
    if not len(rows):
        raise FedjuryError("this site has no held-out patients; give labelled data to test on")
    groups = {"all": np.ones(len(rows), bool)}
    if by:
        groups |= _groups(workload.preprocessing().get("features", ()), data.x[rows], by)
    network = workspace.network(workload)
    workspace.restore(network, model, workspace.local(job.id).latest())
    evaluator, patients = Evaluator(workload, data, rows, workspace.device), data.patients[rows]
    if not is_classifier(spec):
        values = evaluator.results(network.module).values
        return [_means(n, spec.metrics, values[:, at], patients[at]) for n, at in groups.items()]
    chances, given = answers(logits_of(evaluator, network.module), tuning, spec.classes)
    positive = spec.classes.index(tuning.positive)
    ill, called, chances = data.y[rows] == positive, given == positive, chances[:, positive]
    return [
        _clinical(n, ill[at], called[at], chances[at], patients[at]) for n, at in groups.items()
    ]


def _groups(features: Sequence[str], x: Array, by: str) -> dict[str, Array]:
    """`by` is a column, or COLUMN:CUT,CUT for bands of a number."""
    known = {column_key(name): at for at, name in enumerate(features)}
    column, _, cuts = (
        by.rpartition(":") if column_key(by) not in known and ":" in by else (by, "", "")
    )
    groups = {
        name: x[:, at] > 0
        for at, name in enumerate(features)
        if "=" in name and column_key(name.partition("=")[0]) == column_key(column)
    }
    if not groups:
        if column_key(column) not in known:
            raise FedjuryError(f"{column!r} is not among the columns that the model reads")
        values = x[:, known[column_key(column)]]
        groups = _bands(column, values, cuts)
    groups[f"{column} is missing"] = ~np.any([np.zeros(len(x), bool), *groups.values()], axis=0)
    return {name: members for name, members in groups.items() if members.any()}


def _bands(column: str, values: Array, cuts: str) -> dict[str, Array]:
    distinct = np.unique(values[~np.isnan(values)])
    if not cuts and len(distinct) <= MOST_GROUPS:
        return {f"{column}={value:g}": values == value for value in distinct}
    try:
        edges = sorted({float(cut) for cut in cuts.split(",")})
    except ValueError:
        raise FedjuryError(f"give the bands of {column}, as in --by {column}:50,65") from None
    names = [f"{low:g} to under {high:g}" for low, high in pairwise(edges)]
    names = [f"under {edges[0]:g}", *names, f"{edges[-1]:g} or more"]
    bands = np.where(np.isnan(values), -1, np.digitize(values, np.array(edges, values.dtype)))
    return {f"{column} {name}": bands == band for band, name in enumerate(names)}


def _means(name: str, metrics: Sequence[Metric], values: Array, patients: Array) -> Group:
    size, count = len(patients), len(np.unique(patients))
    figures: dict[str, Figure | None] = {}
    for metric, row, spread in zip(metrics, values, spreads(values, patients), strict=True):
        mean = float(row.mean())
        margin = Z_95 * spread**0.5 / size if count > 1 else metric.ceiling
        ends = (mean, max(mean - margin, 0), min(mean + margin, metric.ceiling))
        value, low, high = (end / metric.scale for end in ends)
        figures[metric.name] = Figure(value, low, high, size)
    return Group(name, count, figures)


def _clinical(name: str, ill: Array, called: Array, chances: Array, patients: Array) -> Group:
    sizes = np.unique_counts(patients).counts
    worth = len(patients) / int(np.square(sizes).sum())
    confusion = np.bincount(2 * ill + called, minlength=4).reshape(2, 2).tolist()
    found, auc, roc = rates(confusion, 1, worth), None, tuple[tuple[float, float], ...]()
    if ill.any() and not ill.all():
        area = float(roc_auc_score(ill, chances))
        auc = auc_figure(area, int(ill.sum()), int((~ill).sum()), worth)
        alarms, hits, _ = roc_curve(ill, chances)
        roc = tuple(zip(alarms.tolist(), hits.tolist(), strict=True))
    bins = np.digitize(chances, np.linspace(0, 1, CALIBRATION_BINS + 1)[1:-1], right=True)
    calibration = tuple(
        (float(chances[bins == at].mean()), share)
        for at in range(CALIBRATION_BINS)
        if (share := proportion(int(ill[bins == at].sum()), int((~ill[bins == at]).sum()), worth))
    )
    figures = {field: getattr(found, field) for field in found.__struct_fields__} | {"auc": auc}
    return Group(name, len(sizes), figures, roc, calibration)
