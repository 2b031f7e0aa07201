"""The tester: it measures models on a site's own examples.

In a round these are the tasks' models, such as the average and each leave-one-out average. The
daemon signs the tallies as the site's report.
"""

from collections import Counter
from collections.abc import Callable
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from fedjury.protocol import work
from fedjury.protocol.codec import digest
from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.evidence import Task
from fedjury.protocol.job import WorkloadSpec
from fedjury.protocol.tensors import Array, Model
from fedjury.roles.adversary import Adversary, HookContext
from fedjury.roles.data.additions import repeated
from fedjury.roles.data.versions import split_hashes
from fedjury.roles.deployment.headline import is_classifier
from fedjury.roles.deployment.tuning import metric_values, restore
from fedjury.roles.deployment.yardstick import yardstick
from fedjury.roles.privacy.counts import class_counts, figures
from fedjury.roles.privacy.reports import PrivateReporter, judges
from fedjury.roles.pytorch.evaluator import Evaluator
from fedjury.roles.pytorch.network import Network
from fedjury.roles.pytorch.task_models import TaskModels, read_whole
from fedjury.roles.reports import exact_report
from fedjury.roles.runtime.workspace import LoadedWorkload, Workspace
from fedjury.roles.workloads.classifier import summary
from fedjury.roles.workloads.outcomes import concordance
from fedjury.roles.workloads.outcomes.survival import Survival


class Tester:
    def __init__(self, workspace: Workspace, adversary: Adversary) -> None:
        self._workspace, self._adversary = workspace, adversary

    def evaluate(self, request: work.Evaluate) -> work.Evaluated:
        workspace = self._workspace
        loaded = workspace.load(request.workload, request.job)
        if not request.tasks:
            return work.Evaluated(())
        tasks, load = request.tasks, self._task_loader(request, loaded.network)
        examples = judges(loaded.data) if request.costs else loaded.reportable(request.final)
        context = HookContext(workspace.config.member, request.round)
        subset = self._adversary.test_subset(context, len(examples)) if len(examples) else None
        examples = examples if subset is None else examples[subset]
        if request.costs:
            rest = loaded.features.skip(loaded.workload, loaded.network)
            reporter = PrivateReporter(workspace.gate, request.costs, *rest, load)
            return work.Evaluated(reporter.report(request, context.member, examples))
        keys = [_task_key(request, task) for task in tasks]
        return work.Evaluated(exact_report(loaded, examples, tasks, keys, load))

    def _task_loader(self, request: work.Evaluate, network: Network) -> Callable[[Task], None]:
        """A function that puts a task's model into the network."""
        workspace = self._workspace
        # After a crash a round is trained again, and only one of the two results is paid for.
        local = workspace.local(request.job).latest(request.round - bool(request.costs))
        layout = workspace.restore_unshared(network, request.base, local)
        base = workspace.models.open(request.base)
        models = TaskModels(layout, base, request.updates, workspace.models.open, request.tasks)
        # A probe that spared the site's own layers would favour the site's commonest class.
        own = network.local_parameters
        own_base = read_whole(network.view(own), own)
        own_models = TaskModels(own, own_base, {}, workspace.models.open, ())
        shared = network.of_kind("parameter", "buffer")

        def load(task: Task) -> None:
            network.load(self.task_model(models, _task_key(request, task), task), shared)
            if own.tensors:
                network.load(own_models.model(replace(task, weights={})), own)

        return load

    def task_model(self, models: TaskModels, key: bytes, task: Task) -> Model:
        """Tasks with equal keys have equal models, at any site."""
        return models.model(task)

    def count_classes(self, request: work.CountClasses) -> work.Counted:
        loaded = self._classifier(request.workload, request.job)
        if cost := request.privacy_cost:
            classes = len(loaded.workload.classes)
            return work.Counted(class_counts(self._workspace.gate, cost, classes, loaded.data))
        labels = loaded.data.y[loaded.if_enough(np.arange(len(loaded.data.y)))]
        counts = np.bincount(labels, minlength=len(loaded.workload.classes))
        return work.Counted(tuple(counts.tolist()))

    def summarise(self, request: work.Summarise) -> work.Counted:
        """The final model's confusion matrix and histograms, for the secure sum."""
        workspace, spec, job = self._workspace, request.workload, request.job
        loaded = workspace.load(spec, job) if spec.survival else self._classifier(spec, job)
        workspace.restore(loaded.network, request.model, workspace.local(request.job).latest())
        if cost := request.privacy_cost:
            rest = loaded.features.skip(loaded.workload, loaded.network)
            return work.Counted(figures(workspace.gate, cost, *rest))
        evaluator = loaded.evaluator(loaded.reportable(final=True))
        if isinstance(workload := loaded.workload, Survival):
            counts = np.zeros(concordance.LENGTH, np.int64)
            for outputs, y in evaluator.outputs(loaded.network.module):
                np.add.at(counts, workload.cells(workload.risk(outputs), y.cpu().numpy()), 1)
            return work.Counted(tuple(counts.tolist()))
        counts = np.zeros(summary.length(len(loaded.workload.classes)), np.int64)
        for outputs, y in evaluator.outputs(loaded.network.module):
            counts += summary.count(outputs.float().softmax(1).cpu().numpy(), y.cpu().numpy())
        return work.Counted(tuple(counts.tolist()))

    def assess(self, request: work.Assess) -> work.Assessed:
        """Measure stored models for the site's own use: to deploy one, or to monitor it."""
        # Not `load`, so that a running job's data stays loaded.
        workspace, spec = self._workspace, request.workload
        workload = workspace.workload(spec)
        job = request.rival or request.job
        paths = [Path(request.path)] if request.path else workspace.paths(spec, job)
        data = workspace.read(workload, *paths)
        contents = data.contents.tobytes()
        indexes = (
            np.arange(len(data.y))
            if request.path or request.trained_on
            else data.unseen(np.concatenate([data.test, data.final]))
        )
        if request.since:
            hashes = split_hashes(contents)
            earlier = (Counter(workspace.versions.stored(root).hashes()) for root in request.since)
            to_skip, fresh = repeated(Counter(hashes), earlier), np.ones(len(hashes), bool)
            for index, content in enumerate(hashes):
                fresh[index] = to_skip[content] <= 0
                to_skip[content] -= 1
            indexes = indexes[fresh[indexes]]
        group_sizes = np.unique_counts(data.groups[indexes]).counts
        independent = len(indexes) ** 2 / max(1, int(np.square(group_sizes).sum()))

        network = workspace.network(workload)
        evaluator = Evaluator(workload, data, indexes, workspace.device)
        measurements, headlines = [], []

        def by_class(rows: Array) -> tuple[int, ...]:
            if not is_classifier(spec):
                return ()
            return tuple(np.bincount(data.y[rows], minlength=len(spec.classes)).tolist())

        for model in request.models:
            restore(workspace, network, request.job, model, request.tuning)
            module, y = network.module, data.y[indexes]
            scores = metric_values(evaluator, module, request.tuning, spec.classes, y)
            if request.headlines and len(indexes):
                measure = yardstick(workload, spec, data, request.balance)
                headlines.append(measure.headline(evaluator, module, scores[0], indexes))
            sums, squares = (tuple(rows.sum(axis=1).tolist()) for rows in (scores, scores**2))
            counts = by_class(indexes), by_class(indexes[scores[0] > 0])
            measurements.append(work.Measurement(len(indexes), sums, squares, independent, *counts))
        version = workspace.versions.record(spec, contents).root
        every = by_class(np.arange(len(data.y)))
        return work.Assessed(tuple(measurements), version, every, tuple(headlines))

    def _classifier(self, spec: WorkloadSpec, job: bytes) -> LoadedWorkload:
        loaded = self._workspace.load(spec, job)
        if not loaded.workload.classes:
            raise FedjuryError(f"the workload {spec.name!r} has no classes to count")
        return loaded


def _task_key(request: work.Evaluate, task: Task) -> bytes:
    parts = [(request.updates[trainer], weight) for trainer, weight in task.weights.items()]
    return digest("task", request.base, parts, task.noise, task.noise_key)
