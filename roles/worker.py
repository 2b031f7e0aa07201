"""A site's worker: it trains and tests on request, and holds the data but no keys."""

from collections import Counter
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import overload

import numpy as np
from msgspec.structs import replace

from fedjury.protocol.codec import digest, encode
from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.evidence import Tally, Task
from fedjury.protocol.job import WorkloadSpec
from fedjury.protocol.tensors import Array, Layout
from fedjury.protocol.work import (
    Answer,
    Assess,
    Assessed,
    CheckData,
    CountClasses,
    Counted,
    DataChecked,
    DataVersion,
    Epoch,
    Evaluate,
    Evaluated,
    Measurement,
    Prepare,
    Prepared,
    Request,
    Summarise,
    Train,
    Trained,
)
from fedjury.roles.adversary import Adversary, HookContext
from fedjury.roles.data.additions import repeated
from fedjury.roles.data.examples import Dataset
from fedjury.roles.data.folders import stamp
from fedjury.roles.data.versions import split_hashes
from fedjury.roles.pytorch.evaluator import Evaluator, tally_each
from fedjury.roles.pytorch.network import Network
from fedjury.roles.pytorch.published import published
from fedjury.roles.pytorch.task_models import Recipes, TaskCache, held
from fedjury.roles.pytorch.training import train
from fedjury.roles.pytorch.weights import load_weights
from fedjury.roles.runtime.config import WorkerConfig
from fedjury.roles.runtime.workspace import Workspace, seed_from
from fedjury.roles.storage.models import digest_of
from fedjury.roles.workload import Workload
from fedjury.roles.workloads.classifier import summary


@dataclass
class _Loaded:
    """What is costly to make, and is therefore kept while requests name the same workload."""

    spec: WorkloadSpec
    workload: Workload
    network: Network
    stamps: list[bytes]
    data: Dataset
    version: DataVersion | None = None

    def class_counts(self) -> tuple[int, ...]:
        classes = len(self.workload.classes)
        return tuple(np.bincount(self.data.y, minlength=classes).tolist()) if classes else ()

    def evaluator(self, indexes: Array) -> Evaluator:
        # With its own counts: pooled ones cannot be checked, so they must not sway a verdict.
        workload = self.workload.with_class_counts(self.class_counts())
        return Evaluator(workload, self.data, indexes, self.network.device)

    def reportable(self, final: bool = False) -> Array:
        """The examples to test on: none, if they are so few that a report would expose them."""
        settings = self.workload.settings
        indexes = self.data.final if final and settings.final_fraction else self.data.test
        if len(indexes) < settings.min_test_examples:
            return indexes[:0]
        return indexes[: settings.max_test_examples or None]


class Worker:
    """Calls must not overlap, even to different workers: torch's random state is the process's."""

    def __init__(
        self,
        setup: WorkerConfig,
        adversary: Adversary | None = None,
        cache: TaskCache | None = None,
    ) -> None:
        self._site = Workspace(setup)
        self._adversary = adversary or Adversary()
        self._cache = cache
        self._loaded: _Loaded | None = None

    @overload
    def handle(self, request: Prepare) -> Prepared: ...
    @overload
    def handle(self, request: CheckData) -> DataChecked: ...
    @overload
    def handle(self, request: Train) -> Trained: ...
    @overload
    def handle(self, request: Evaluate) -> Evaluated: ...
    @overload
    def handle(self, request: CountClasses | Summarise) -> Counted: ...
    @overload
    def handle(self, request: Assess) -> Assessed: ...
    @overload
    def handle(self, request: Request) -> Answer: ...

    def handle(self, request: Request) -> Answer:
        """Raises FedjuryError for what an operator can mend."""
        match request:
            case Prepare():
                return self._prepare(request)
            case CheckData():
                return self._survey(request)
            case Train():
                return self._train(request)
            case Evaluate():
                return self._evaluate(request)
            case CountClasses():
                return self._count_classes(request)
            case Summarise():
                return self._summarise(request)
            case Assess():
                return self._assess(request)

    def _load(self, spec: WorkloadSpec, refresh: bool = False) -> _Loaded:
        site, loaded = self._site, self._loaded
        if loaded and encode(loaded.spec) != encode(spec):
            loaded = None
        if loaded and not refresh:
            return loaded
        paths = site.paths(spec)
        stamps = [stamp(path) for path in paths]
        if loaded and loaded.stamps == stamps:
            return loaded
        # Let go of the old data before the new is read.
        self._loaded = loaded = None
        workload = site.workload(spec)
        network, data = site.network(workload), site.read(workload, *paths)
        self._loaded = _Loaded(spec, workload, network, stamps, data)
        return self._loaded

    def _prepare(self, request: Prepare) -> Prepared:
        site = self._site
        spec = site.complete(request.workload)
        workload = site.workload(spec)
        network = site.network(workload, request.seed)
        if request.start:
            # Not the submitter's own local tensors: the starting model goes to every site.
            site.restore(network, request.start, None)
        if request.weights:
            load_weights(network, Path(request.weights), workload)
        network.check_finite()
        model = site.models.put(network.view(network.layout))
        return Prepared(spec, model, network.layout.file_bytes)

    def _survey(self, request: CheckData) -> DataChecked:
        loaded = self._load(request.workload, refresh=True)
        workload, data = loaded.workload, loaded.data
        own = self._site.local(request.job)
        inherited = self._site.local(request.parent).latest() if request.parent else None
        if inherited and not own.latest():
            own.save(0, inherited)
        classes = tuple(workload.classes)
        return DataChecked(len(data.train), len(data.test), classes, workload.wants_class_counts)

    def _train(self, request: Train) -> Trained:
        site, loaded = self._site, self._load(request.workload, refresh=True)
        workload = loaded.workload.with_class_counts(request.class_counts)
        network, data = loaded.network, loaded.data
        turn, local = HookContext(site.setup.member, request.round), site.local(request.job)
        layout = site.restore(network, request.base, local.latest(request.round - 1))

        labels = self._adversary.training_labels(turn, data.y[data.train], len(workload.classes))
        evaluator = loaded.evaluator(loaded.reportable())
        seed = seed_from(request.seed, turn.member, turn.round)
        epochs = tuple(
            Epoch(
                digest_of(network.view(layout)),
                evaluator.tally(network.module) if evaluator else None,
            )
            for _ in train(workload, network, data, labels, seed)
        )
        if own := network.of_kind("local"):
            local.save(request.round, network.view(Layout(own)))
        base = site.models.open(request.base)
        update = site.models.put(published(self._adversary, turn, base, network.view(layout)))

        if loaded.version is None:
            loaded.version = site.versions.record(loaded.spec, data.contents.tobytes())
        examples = self._adversary.claimed_size(turn, len(data.train))
        return Trained(update, examples, loaded.version, epochs)

    def _evaluate(self, request: Evaluate) -> Evaluated:
        site, loaded = self._site, self._load(request.workload)
        network, indexes = loaded.network, loaded.reportable(request.final)
        if not len(indexes):
            return Evaluated(())
        subset = self._adversary.test_subset(
            HookContext(site.setup.member, request.round), len(indexes)
        )
        indexes = indexes if subset is None else indexes[subset]

        local = site.local(request.job).latest(request.round)
        layout = site.restore_unshared(network, request.base, local)
        base = site.models.open(request.base)
        recipes = Recipes(layout, base, request.updates, site.models.open, request.tasks)
        # A probe that spared the site's own layers would favour the site's commonest class.
        own = network.local_parameters
        own_recipes = Recipes(own, held(network.view(own), own), {}, site.models.open, ())
        shared = network.of_kind("parameter", "buffer")

        def recipe_key(task: Task) -> bytes:
            parts = [(request.updates[trainer], weight) for trainer, weight in task.weights.items()]
            return digest("task", request.base, parts, task.noise, task.noise_key)

        def load(key: bytes, task: Task) -> None:
            model = recipes.model(task)
            network.load(self._cache.hold(key, model) if self._cache else model, shared)
            if own.tensors:
                network.load(own_recipes.model(replace(task, weights={})), own)

        def size(task: Task) -> int:
            least = loaded.workload.settings.min_test_examples
            return min(len(indexes), max(task.examples, least)) if task.examples else len(indexes)

        keys = [(size(task), recipe_key(task)) for task in request.tasks]
        distinct = dict(zip(keys, request.tasks, strict=True))
        tallies: dict[tuple[int, bytes], Tally] = {}
        for count in sorted({count for count, _ in distinct}):
            alike = [key for key in distinct if key[0] == count]
            loads = [partial(load, key[1], distinct[key]) for key in alike]
            found = tally_each(loaded.evaluator(indexes[:count]), network, loads)
            tallies.update(zip(alike, found, strict=True))
        mark = digest("tested", site.setup.salt, request.job, loaded.data.contents.tobytes())
        return Evaluated(tuple(tallies[key] for key in keys), mark[:16])

    def _classifier(self, spec: WorkloadSpec) -> _Loaded:
        loaded = self._load(spec)
        if not loaded.workload.classes:
            raise FedjuryError(f"the workload {spec.name!r} has no classes to count")
        return loaded

    def _count_classes(self, request: CountClasses) -> Counted:
        return Counted(self._classifier(request.workload).class_counts())

    def _summarise(self, request: Summarise) -> Counted:
        site, loaded = self._site, self._classifier(request.workload)
        site.restore(loaded.network, request.model, site.local(request.job).latest())
        evaluator = loaded.evaluator(loaded.reportable(final=True))
        counts = np.zeros(summary.length(len(loaded.workload.classes)), np.int64)
        for outputs, y in evaluator.outputs(loaded.network.module):
            counts += summary.count(outputs.float().softmax(1).cpu().numpy(), y.cpu().numpy())
        return Counted(tuple(counts.tolist()))

    def _assess(self, request: Assess) -> Assessed:
        # Read afresh, so that a running job's data stays loaded.
        site, spec = self._site, request.workload
        workload = site.workload(spec)
        data = site.read(workload, *([Path(request.path)] if request.path else site.paths(spec)))
        contents = data.contents.tobytes()
        indexes = (
            np.arange(len(data.y)) if request.path else np.concatenate([data.test, data.final])
        )
        if request.since:
            hashes = split_hashes(contents)
            earlier = (Counter(site.versions.kept(root).hashes()) for root in request.since)
            to_skip, fresh = repeated(Counter(hashes), earlier), np.ones(len(hashes), bool)
            for index, content in enumerate(hashes):
                fresh[index] = to_skip[content] <= 0
                to_skip[content] -= 1
            indexes = indexes[fresh[indexes]]
        group_sizes = np.unique_counts(data.groups[indexes]).counts
        independent = len(indexes) ** 2 / max(1, int(np.square(group_sizes).sum()))

        network, evaluator = site.network(workload), Evaluator(workload, data, indexes, site.device)
        measurements = []
        jobs = request.jobs or (request.job,) * len(request.models)
        for model, job in zip(request.models, jobs, strict=True):
            site.restore(network, model, site.local(job).latest())
            scores = evaluator.scores(network.module)
            sums, squares = (tuple(rows.sum(axis=1).tolist()) for rows in (scores, scores**2))
            measurements.append(Measurement(len(indexes), sums, squares, independent))
        return Assessed(tuple(measurements), site.versions.record(spec, contents).root)
