"""A site's worker: it trains and tests on request, and holds the data but no keys."""

from dataclasses import dataclass
from pathlib import Path
from typing import overload

import msgspec
import torch

from fedjury.protocol.codec import digest, encode
from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.evidence import Tally
from fedjury.protocol.job import WorkloadSpec
from fedjury.protocol.tensors import Array, Layout, Model
from fedjury.protocol.work import (
    Answer,
    DataVersion,
    Epoch,
    Evaluate,
    Evaluated,
    Prepare,
    Prepared,
    Request,
    Survey,
    Surveyed,
    Train,
    Trained,
)
from fedjury.roles import catalogue
from fedjury.roles.adversary import Adversary, Turn
from fedjury.roles.data.examples import Dataset, gather
from fedjury.roles.data.stamp import stamp
from fedjury.roles.data.versions import Versions
from fedjury.roles.learning.local import LocalTensors
from fedjury.roles.learning.network import Network, choose_device
from fedjury.roles.learning.published import published
from fedjury.roles.learning.recipes import Recipes, TaskCache
from fedjury.roles.learning.testing import Bench
from fedjury.roles.learning.training import train
from fedjury.roles.models import ModelStore, digest_of
from fedjury.roles.setup import Setup
from fedjury.roles.workload import Workload

__all__ = ["Setup", "TaskCache", "Worker"]


@dataclass
class _Loaded:
    """What is costly to make, and is therefore kept while requests name the same workload."""

    spec: WorkloadSpec
    workload: Workload
    network: Network
    stamp: bytes
    data: Dataset
    version: DataVersion | None = None


def _seed(*parts: object) -> int:
    return int.from_bytes(digest("seed", *parts)[:7])


class Worker:
    """Calls must not overlap, even to different workers: torch's random state is the process's."""

    def __init__(
        self, setup: Setup, adversary: Adversary | None = None, cache: TaskCache | None = None
    ) -> None:
        self._setup = setup
        self._adversary = adversary or Adversary()
        self._cache = cache
        self._models = ModelStore(Path(setup.models), setup.durable)
        self._state = Path(setup.state)
        self._device = choose_device(setup.device)
        self._loaded: _Loaded | None = None

    @overload
    def handle(self, request: Prepare) -> Prepared: ...
    @overload
    def handle(self, request: Survey) -> Surveyed: ...
    @overload
    def handle(self, request: Train) -> Trained: ...
    @overload
    def handle(self, request: Evaluate) -> Evaluated: ...
    @overload
    def handle(self, request: Request) -> Answer: ...

    def handle(self, request: Request) -> Answer:
        """Raises FedjuryError for what an operator can mend."""
        if self._setup.threads:
            torch.set_num_threads(self._setup.threads)
        match request:
            case Prepare():
                return self._prepare(request)
            case Survey():
                return self._survey(request)
            case Train():
                return self._train(request)
            case Evaluate():
                return self._evaluate(request)

    def _path(self, alias: str) -> Path:
        if alias not in self._setup.data:
            raise FedjuryError(
                f"this site has no data named {alias!r}; give its path under [data] in node.toml"
            )
        path = Path(self._setup.data[alias])
        if not path.exists():
            raise FedjuryError(f"the data {alias!r} is not at {path}; mend the path in node.toml")
        return path

    def _network(self, workload: Workload) -> Network:
        settings = workload.settings
        return Network(workload.model(), self._device, settings.frozen, settings.local)

    def _load(self, spec: WorkloadSpec, refresh: bool = False) -> _Loaded:
        loaded = self._loaded
        same = loaded is not None and encode(loaded.spec) == encode(spec)
        if loaded and same and (not refresh or loaded.stamp == stamp(self._path(spec.data))):
            return loaded
        self._loaded = loaded = None
        workload = catalogue.for_job(self._setup.workloads, spec)
        path, settings = self._path(spec.data), workload.settings
        before = stamp(path)
        data = gather(
            workload.read(path), path, self._state, settings.test_fraction, settings.final_fraction
        )
        torch.manual_seed(0)
        self._loaded = _Loaded(spec, workload, self._network(workload), before, data)
        return self._loaded

    def _prepare(self, request: Prepare) -> Prepared:
        spec = request.workload
        kind, fingerprint = catalogue.find(self._setup.workloads, spec.name)
        completed = catalogue.configure(kind, spec.settings).complete(self._path(spec.data))
        settings = msgspec.to_builtins(msgspec.structs.asdict(completed))
        workload = catalogue.configure(kind, settings)
        torch.manual_seed(_seed(request.seed))
        network = self._network(workload)
        model = self._models.put(network.view(network.layout))
        spec = WorkloadSpec(spec.name, spec.data, settings, tuple(workload.metrics), fingerprint)
        return Prepared(spec, model, network.layout.file_bytes)

    def _survey(self, request: Survey) -> Surveyed:
        data = self._load(request.workload, refresh=True).data
        return Surveyed(len(data.train), len(data.test))

    def _local(self, job: bytes) -> LocalTensors:
        return LocalTensors(self._state, job, self._setup.durable)

    def _restore(self, network: Network, base: bytes, local: Model | None) -> Layout:
        """Load the tensors that are not shared, and return the layout of those that are."""
        layout = self._models.open(base).layout.of_update(base)
        if layout.rest:
            start = self._models.open(layout.rest)
            network.load(start, network.of_kind("frozen"))
            network.load(local or start, network.of_kind("local"))
        return layout

    def _bench(self, loaded: _Loaded, indexes: Array) -> Bench | None:
        settings = loaded.workload.settings
        if len(indexes) < settings.min_test_examples:
            return None
        chosen = indexes[: settings.max_test_examples or None]
        return Bench(loaded.workload, loaded.data, chosen, self._device)

    def _train(self, request: Train) -> Trained:
        loaded = self._load(request.workload, refresh=True)
        workload, network, data = loaded.workload, loaded.network, loaded.data
        turn = Turn(self._setup.member, request.round)
        local = self._local(request.job)
        layout = self._restore(network, request.base, local.latest(request.round - 1))
        base = self._models.open(request.base)
        network.load(base, network.of_kind("parameter", "buffer"))

        labels = self._adversary.training_labels(turn, data.y[data.train], len(workload.classes))
        bench = self._bench(loaded, data.test)
        epochs = []
        for _ in train(
            workload, network, data, labels, _seed(request.seed, turn.member, turn.round)
        ):
            tally = bench.tally(network.module) if bench else None
            epochs.append(Epoch(digest_of(network.view(layout)), tally))
        if own := network.of_kind("local"):
            local.save(request.round, network.view(Layout(own)))
        update = self._models.put(published(self._adversary, turn, base, network.view(layout)))

        if loaded.version is None:
            versions = Versions(self._state, self._setup.salt, self._setup.durable)
            loaded.version = versions.record(loaded.spec, data.contents.tobytes())
        examples = self._adversary.claimed_size(turn, len(data.train))
        return Trained(update, examples, loaded.version, tuple(epochs))

    def _evaluate(self, request: Evaluate) -> Evaluated:
        loaded = self._load(request.workload)
        network, data = loaded.network, loaded.data
        unseen = request.final and loaded.workload.settings.final_fraction > 0
        indexes = data.final if unseen else data.test
        bench = self._bench(loaded, indexes)
        if not bench:
            return Evaluated(())
        subset = self._adversary.test_subset(Turn(self._setup.member, request.round), len(bench))
        if subset is not None:
            bench = Bench(loaded.workload, data, indexes[subset], self._device)

        layout = self._restore(
            network, request.base, self._local(request.job).latest(request.round)
        )
        base = self._models.open(request.base)
        recipes = Recipes(layout, base, request.updates, self._models.open, request.tasks)
        shared = network.of_kind("parameter", "buffer")
        tallies: dict[bytes, Tally] = {}
        keys = []
        for task in request.tasks:
            parts = [(request.updates[trainer], w) for trainer, w in task.weights.items()]
            key = digest("task", request.base, parts, task.noise, task.noise_key)
            keys.append(key)
            if key not in tallies:
                model = recipes.model(task)
                network.load(self._cache.hold(key, model) if self._cache else model, shared)
                tallies[key] = bench.tally(network.module)
        return Evaluated(tuple(tallies[key] for key in keys))
