"""Whether a job's model serves a site better than one that the site trains alone."""

import dataclasses
from collections import defaultdict
from typing import Any

import numpy as np

from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.job import Job
from fedjury.protocol.tensors import Array
from fedjury.protocol.tuning import Adaptation, Tuning
from fedjury.roles.data.examples import Dataset
from fedjury.roles.deployment.findings import Benefit, Choice
from fedjury.roles.deployment.headline import FEW, balanced_classes, is_classifier
from fedjury.roles.deployment.tuning import adapt, logits_of, metric_values
from fedjury.roles.deployment.yardstick import Yardstick, yardstick
from fedjury.roles.loop import Round
from fedjury.roles.pytorch.network import Network
from fedjury.roles.pytorch.training import exact_loop
from fedjury.roles.runtime.config import WorkerConfig
from fedjury.roles.runtime.workspace import LoadedWorkload, Workspace, seed_from

ENOUGH_PATIENTS = 100
"""With fewer held out, a difference of ten points could be chance."""
FOLDS = 5


def compare(config: WorkerConfig, job: Job, model: bytes) -> Benefit:
    """It keeps the site's own model. Raises FedjuryError."""
    workspace, spec = Workspace(config), job.workload
    loaded = workspace.load(spec, job.id)
    data, local = loaded.data, workspace.local(job.id)
    if not job.rounds:
        raise FedjuryError("that job only validated a model, so there is no training to repeat")
    if not spec.metrics or data.count_patients(data.train) < 2 * FEW:
        raise FedjuryError("a comparison needs a metric, and ten patients to train on at this site")
    workspace.restore(shared := loaded.network, model, local.latest())
    balance = bool(spec.settings.get("balance"))
    measure = yardstick(loaded.workload, spec, data, balance)

    def adapted(network: Network, rows: Array) -> Adaptation | None:
        if not is_classifier(spec):
            return None
        seen = logits_of(loaded.evaluator(rows), network.module).numpy()
        return adapt(seen, data.y[rows], balanced_classes(loaded.class_counts(), balance))

    def observed(network: Network, rows: Array, adaptation: Adaptation | None = None) -> Array:
        evaluator, module = loaded.evaluator(rows), network.module
        values = metric_values(evaluator, module, Tuning(adaptation), spec.classes, data.y[rows])
        return measure.observe(evaluator, module, values[0])

    folds, parts = _folds(data, measure), defaultdict[Choice, list[Array]](list)
    for train, test in folds:
        parts["shared"].append(observed(shared, test))
        if adaptation := adapted(shared, train):
            parts["adapted"].append(observed(shared, test, adaptation))
        own = _train_alone(workspace, loaded, job, train)
        parts["own"].append(observed(own, test, adapted(own, train)))
    if len(folds) > 1:
        own = _train_alone(workspace, loaded, job, data.train)
    rows = np.concatenate([test for _, test in folds])
    results = {name: np.concatenate(each) for name, each in parts.items()}
    gains = {n: measure.gain(results[n], results["own"], rows) for n in results if n != "own"}
    best = max(gains, key=lambda name: gains[name].value)
    advice: Choice = "own" if gains[best].high < 0 else best
    constant = measure.constant(loaded.evaluator(rows), shared.module, rows)
    return Benefit(
        metric=measure.name,
        patients=data.count_patients(rows),
        cross_validated=len(folds) > 1,
        figures={name: measure.figure(each, rows)[0] for name, each in results.items()},
        gains=dict(gains.items()),
        common_answer=measure.figure(constant, rows)[0],
        beats_constant=measure.is_clear(results[advice], constant, rows),
        advice=advice,
        adaptation=adapted(shared, data.train),
        own=Tuning(adapted(own, data.train), own=local.save_own(own.module)),
    )


def _folds(data: Dataset, measure: Yardstick) -> list[tuple[Array, Array]]:
    """The examples to train on and to test on, with each patient on one side."""
    held_out = data.unseen(np.concatenate([data.test, data.final]))
    if data.count_patients(held_out) >= ENOUGH_PATIENTS and measure.can_tell(held_out):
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
