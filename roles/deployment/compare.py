"""Whether a job's model serves a site better than one that the site trains alone."""

import dataclasses
from collections import defaultdict
from typing import Any

import numpy as np

from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.evidence import Estimate
from fedjury.protocol.job import Job
from fedjury.protocol.tensors import Array
from fedjury.roles.deployment.findings import Benefit, Choice, Tuning
from fedjury.roles.deployment.headline import balanced_classes, can_tell, is_classifier
from fedjury.roles.deployment.rates import Z_95
from fedjury.roles.deployment.tuning import adapt, answers, logits_of
from fedjury.roles.loop import Round
from fedjury.roles.pytorch.network import Network
from fedjury.roles.pytorch.training import exact_loop
from fedjury.roles.runtime.config import WorkerConfig
from fedjury.roles.runtime.workspace import LoadedWorkload, Workspace, seed_from

ENOUGH_PATIENTS = 100
"""With fewer held out, a difference of ten points could be chance."""
FOLDS = 5


def compare(config: WorkerConfig, job: Job, model: bytes) -> Benefit:
    """Raises FedjuryError."""
    workspace, spec = Workspace(config), job.workload
    loaded = workspace.load(spec)
    data, classifies = loaded.data, is_classifier(spec)
    if not job.rounds:
        raise FedjuryError("that job only validated a model, so there is no training to repeat")
    if not (spec.metrics and can_tell(data.count_patients(data.train), ())):
        raise FedjuryError("a comparison needs a metric, and ten patients to train on at this site")
    workspace.restore(loaded.network, model, workspace.local(job.id).latest())
    balanced = balanced_classes(spec, loaded.class_counts()) if classifies else []

    def values(network: Network, rows: Array, fitted_on: Array | None = None) -> Array:
        evaluator = loaded.evaluator(rows)
        if fitted_on is None or not classifies:
            return np.asarray(evaluator.results(network.module).values[0] / spec.metrics[0].scale)
        seen = logits_of(loaded.evaluator(fitted_on), network.module)
        tuning = Tuning(adapt(seen, data.y[fitted_on], balanced))
        _, given = answers(logits_of(evaluator, network.module), tuning, spec.classes)
        return np.asarray(given == data.y[rows], float)

    folds, parts = _folds(loaded, classifies), defaultdict[Choice, list[Array]](list)
    for train, test in folds:
        parts["shared"].append(values(loaded.network, test))
        if classifies:
            parts["adapted"].append(values(loaded.network, test, train))
        parts["own"].append(values(_train_alone(workspace, loaded, job, train), test, train))
    rows = np.concatenate([test for _, test in folds])
    results = {name: np.concatenate(own) for name, own in parts.items()}

    # The headline figure is a mean of the strata's means.
    strata = [data.y[rows] == k for k in balanced] or [np.ones(len(rows), bool)]
    strata = [stratum for stratum in strata if stratum.any()]
    sign, patients = 1 if spec.metrics[0].higher_is_better else -1, data.patients[rows]
    gains: dict[Choice, Estimate] = {
        name: _mean(sign * (own - results["own"]), strata, patients)
        for name, own in results.items()
        if name != "own"
    }
    advice: Choice = max(gains, key=lambda name: gains[name].value)
    common, adaptation = None, None
    if classifies:
        common = _mean(data.y[rows] == np.bincount(data.y[rows]).argmax(), strata, patients).value
        seen = logits_of(loaded.evaluator(data.train), loaded.network.module)
        adaptation = adapt(seen, data.y[data.train], balanced)
    return Benefit(
        metric="balanced accuracy" if balanced else spec.metrics[0].name,
        patients=data.count_patients(rows),
        cross_validated=len(folds) > 1,
        figures={name: _mean(own, strata, patients).value for name, own in results.items()},
        gains=gains,
        common_answer=common,
        advice="own" if gains[advice].high < 0 else advice,
        adaptation=adaptation,
    )


def _folds(loaded: LoadedWorkload, classifies: bool) -> list[tuple[Array, Array]]:
    """The examples to train on and to test on, with each patient on one side."""
    data = loaded.data
    held_out = data.unseen(np.concatenate([data.test, data.final]))
    patients = data.count_patients(held_out)
    counts = np.bincount(data.y[held_out]).tolist() if classifies else []
    if patients >= ENOUGH_PATIENTS and can_tell(patients, counts):
        return [(data.train, held_out)]
    rows = np.concatenate([data.train, held_out])
    _, groups = np.unique(data.groups[rows], return_inverse=True)
    if groups.max() < FOLDS:
        raise FedjuryError("this site has too few different patients to compare models on")
    return [(rows[groups % FOLDS != fold], rows[groups % FOLDS == fold]) for fold in range(FOLDS)]


def _train_alone(workspace: Workspace, loaded: LoadedWorkload, job: Job, rows: Array) -> Network:
    """For as long as the job, and without noise. Only frozen weights come from the job."""
    workload = loaded.workload.with_class_counts(loaded.class_counts())
    network = workspace.network(workload, job.seed)
    workspace.restore_unshared(network, job.model, None)
    data = dataclasses.replace(loaded.data, train=rows)
    loop = exact_loop(workload)(workload, network, data, data.y[rows])
    state: dict[str, Any] = {}
    for number in range(1, job.rounds + 1):
        list(
            loop.fit(
                network.module, Round(number, job.rounds, 1, seed_from(job.seed, number), state)
            )
        )
    return network


def _mean(values: Array, strata: list[Array], patients: Array) -> Estimate:
    """The interval takes each patient's examples together."""
    parts = np.zeros(len(values))
    for stratum in strata:
        parts[stratum] = (values[stratum] - values[stratum].mean()) / stratum.sum() / len(strata)
    by_patient = np.bincount(np.unique(patients, return_inverse=True)[1], parts)
    margin = Z_95 * float(np.linalg.norm(by_patient))
    mean = float(np.mean([values[stratum].mean() for stratum in strata]))
    return Estimate(mean, mean - margin, mean + margin)
