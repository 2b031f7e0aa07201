"""A model's clinical figures on a site's own patients, in all and by group."""

from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from msgspec.structs import replace
from scipy.special import stdtrit
from sklearn.metrics import roc_auc_score, roc_curve

from fedjury.protocol.codec import Value
from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.job import Job
from fedjury.protocol.tensors import Array
from fedjury.protocol.tuning import Tuning
from fedjury.roles.data.additions import repeated
from fedjury.roles.data.examples import Dataset
from fedjury.roles.data.versions import split_hashes
from fedjury.roles.deployment.headline import is_classifier
from fedjury.roles.deployment.rates import Figure, auc_figure, proportion, rates
from fedjury.roles.deployment.subgroups import subgroups
from fedjury.roles.deployment.tuning import answers, logits_of, restore
from fedjury.roles.deployment.yardstick import Concordance
from fedjury.roles.metrics import spreads
from fedjury.roles.pytorch.evaluator import Evaluator
from fedjury.roles.runtime.config import WorkerConfig
from fedjury.roles.runtime.workspace import Workspace
from fedjury.roles.workload import Workload
from fedjury.roles.workloads.outcomes.multilabel import MultiLabel
from fedjury.roles.workloads.outcomes.regressor import Regressor
from fedjury.roles.workloads.outcomes.survival import Survival
from fedjury.roles.workloads.segmenter.workload import Segmenter

CALIBRATION_BINS = 10

Figures = dict[str, Figure | None]


class Group(Value, frozen=True, omit_defaults=False):
    name: str
    patients: int
    figures: Figures
    """None where the group has too few examples to measure it on."""
    roc: tuple[tuple[float, float], ...] = ()
    """Each point's 1 - specificity, and its sensitivity."""
    calibration: tuple[tuple[float, Figure], ...] = ()
    """For each tenth of the range of probabilities: their mean, and the share of positives."""
    trained_on: int = 0
    """How many of its examples the model has trained on at this site."""


def evaluate(
    config: WorkerConfig, job: Job, model: bytes, tuning: Tuning, path: Path | None, by: str = ""
) -> list[Group]:
    """On all the labelled data at a path, or else on the held-out patients. Raises FedjuryError."""
    workspace, spec = Workspace(config), job.workload
    workload = workspace.workload(spec)
    paths = [path] if path else workspace.paths(spec, job.id)
    data = workspace.read(workload, *paths)
    rows = np.arange(len(data.y)) if path else data.unseen(np.concatenate([data.test, data.final]))
    if not len(rows):
        raise FedjuryError("this site has no held-out patients; give labelled data to test on")
    found = subgroups(workload, data, paths, by) if by else {}
    groups = {"all": np.ones(len(rows), bool)}
    groups |= {name: members[rows] for name, members in found.items() if members[rows].any()}
    network = workspace.network(workload)
    restore(workspace, network, job.id, model, tuning)
    evaluator, module = Evaluator(workload, data, rows, workspace.device), network.module
    y, patients, seen = data.y[rows], data.patients[rows], np.zeros(len(rows), bool)
    if path and job.rounds and spec.data in config.data:
        own = workspace.read(workload, *workspace.paths(spec, job.id))
        seen = _among(data.contents, own.contents[own.train])

    def clinical(of: str, ill: Array, called: Array, chances: Array, known: Array) -> list[Group]:
        return [
            replace(
                _clinical(of + name, ill[at], called[at], chances[at], patients[at]),
                trained_on=int(seen[at].sum()),
            )
            for name, members in groups.items()
            if (at := members & known).any()
        ]

    if is_classifier(spec):
        chances, given = answers(logits_of(evaluator, module), tuning, spec.classes)
        k, known = spec.classes.index(tuning.positive), groups["all"]
        return clinical("", y == k, given.numpy() == k, chances[:, k].numpy(), known)
    if isinstance(workload, MultiLabel):
        each = zip(workload.settings.labels, y.T, logits_of(evaluator, module).T, strict=True)
        return [
            group
            for label, truth, z in each
            for group in clinical(
                f"{label}, ", truth > 0, z.numpy() > 0, z.sigmoid().numpy(), truth >= 0
            )
        ]
    figures_of = _figures(workload, data, rows, evaluator, module)
    return [
        Group(name, data.count_patients(rows[at]), figures_of(at), trained_on=int(seen[at].sum()))
        for name, at in groups.items()
    ]


def _among(contents: Array, earlier: Array) -> Array:
    hashes = split_hashes(contents.tobytes())
    repeats = repeated(Counter(hashes), [Counter(split_hashes(earlier.tobytes()))])
    return np.array([content in repeats for content in hashes])


def _figures(
    workload: Workload, data: Dataset, rows: Array, evaluator: Evaluator, module: torch.nn.Module
) -> Callable[[Array], Figures]:
    """A function from a mask over the rows to their figures, for a task without classes."""
    patients = data.patients[rows]
    if isinstance(workload, Regressor):
        given = np.array(workload.answers(logits_of(evaluator, module))["prediction"])
        return lambda at: _errors(given[at], data.y[rows[at], 0].astype(float), patients[at])
    values = evaluator.results(module).values
    if isinstance(workload, Survival):
        measure = Concordance(workload, data)
        risks = measure.observe(evaluator, module, values[0])
        return lambda at: _concordance(measure, risks[at], rows[at])
    named = {m.name: own / m.scale for m, own in zip(workload.metrics, values, strict=True)}
    tops = {m.name: m.ceiling / m.scale for m in workload.metrics}
    if isinstance(workload, Segmenter):
        named |= _regions(workload, evaluator, module)
    return lambda at: {
        name: _mean(own[at], patients[at], 0, tops.get(name, 1)) for name, own in named.items()
    }


def _mean(values: Array, patients: Array, least: float, most: float) -> Figure | None:
    """Over the values that are not NaN, with Student's interval. It takes two patients."""
    values, patients = values[~np.isnan(values)], patients[~np.isnan(values)]
    if (count := len(np.unique(patients))) < 2:
        return None
    mean, [spread] = float(values.mean()), spreads(values[None], patients)
    margin = float(stdtrit(count - 1, 0.975)) * spread**0.5 / len(values)
    return Figure(mean, max(mean - margin, least), min(mean + margin, most), len(values))


def _errors(given: Array, truth: Array, patients: Array) -> Figures:
    """In the label's unit, and not clipped as the job's metric is."""
    errors = given - truth
    squared, variance = _mean(errors**2, patients, 0, np.inf), float(truth.var())
    root = explained = None
    if squared:
        root = Figure(squared.value**0.5, squared.low**0.5, squared.high**0.5, squared.examples)
    if squared and variance:
        # The delta method: the truth's variance is measured on the same patients.
        ratio = squared.value / variance
        influence = (errors**2 - ratio * (truth - truth.mean()) ** 2) / variance
        explained = _mean(1 - ratio - influence, patients, -np.inf, 1)
    return {
        "error": _mean(np.abs(errors), patients, 0, np.inf),
        "rmse": root,
        "bias": _mean(errors, patients, -np.inf, np.inf),
        "r2": explained,
    }


def _concordance(measure: Concordance, risks: Array, rows: Array) -> Figures:
    events, found = int(measure.data.y[rows, 1].sum()), None
    if measure.can_tell(rows):
        c = measure.interval(*measure.figure(risks, rows), rows)
        found = Figure(c.value, max(c.low, 0), min(c.high, 1), len(rows))
    return {"concordance": found, "events": proportion(events, len(rows) - events)}


def _regions(
    workload: Segmenter, evaluator: Evaluator, module: torch.nn.Module
) -> dict[str, Array]:
    """Each image's figures for each region; NaN where its mask lacks the region."""
    found = defaultdict[str, list[torch.Tensor]](list)
    for outputs, y in evaluator.outputs(module):
        for value, name in enumerate(workload.region_names, 1):
            given, truth = (own.flatten(1).cpu() == value for own in (outputs.argmax(1), y))
            shared, size = (given & truth).sum(1), truth.sum(1)
            dice = 2 * shared / (given.sum(1) + size)
            found[f"dice of {name}"].append(dice.where(size > 0, torch.nan))
            found[f"share found of {name}"].append(shared / size)
    return {name: torch.cat(parts).double().numpy() for name, parts in found.items()}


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
