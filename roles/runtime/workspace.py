"""A site's data, workloads and stored models, as its trainer and its tester share them."""

import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch

from fedjury.protocol.codec import decode, digest, encode
from fedjury.protocol.errors import FedjuryError, InvalidError, PermanentError
from fedjury.protocol.job import WorkloadSpec
from fedjury.protocol.tensors import Array, Layout, Model
from fedjury.protocol.work import DataVersion
from fedjury.roles.data import additions
from fedjury.roles.data.census import Census
from fedjury.roles.data.examples import Dataset, gather
from fedjury.roles.data.folders import stamp
from fedjury.roles.data.versions import Versions
from fedjury.roles.privacy.frozen_features import FrozenFeatures
from fedjury.roles.privacy.gate import Gate
from fedjury.roles.privacy.refusals import refuse_own_loop
from fedjury.roles.pytorch.evaluator import Evaluator
from fedjury.roles.pytorch.network import Network, choose_device
from fedjury.roles.runtime.config import WorkerConfig
from fedjury.roles.storage.local import LocalTensors
from fedjury.roles.storage.models import ModelStore
from fedjury.roles.workload import Workload
from fedjury.roles.workloads import catalogue
from fedjury.roles.workloads.classifier import reading
from fedjury.roles.workloads.classifier.workload import Classifier
from fedjury.roles.workloads.inherited import with_settings_of
from fedjury.roles.workloads.outcomes.survival import Survival
from fedjury.roles.workloads.pretrained.workload import WITH_BACKBONE

KEPT_DATASETS = 4


def seed_from(*parts: object) -> int:
    return int.from_bytes(digest("seed", *parts)[:7])


def existing(path: Path) -> Path:
    if not path.exists():
        raise FedjuryError(f"there is nothing at {path}; check the path")
    return path


def _without_data(workload: Workload) -> Any:
    """Settings that are completed at a path where there is nothing can tell of no patient."""
    with tempfile.TemporaryDirectory() as empty:
        try:
            return workload.complete(Path(empty, "nothing"))
        except Exception as error:
            raise PermanentError(
                "every site sees a job's settings, so a private job lets no workload's `complete` "
                "read the submitter's data; write them with `fedjury draft DIR JOB.toml -o "
                "NEW.toml`, read them, and submit that file"
            ) from error


@dataclass
class LoadedWorkload:
    """What is costly to make, and is therefore kept while requests name the same workload."""

    spec: WorkloadSpec
    workload: Workload
    network: Network
    data: Dataset
    min_patients: int
    versions: dict[bool, DataVersion] = field(default_factory=dict)
    """By whether it is for a private job."""

    @cached_property
    def features(self) -> FrozenFeatures:
        return FrozenFeatures(self.data)

    def class_counts(self) -> tuple[int, ...]:
        classes = len(self.workload.classes)
        return tuple(np.bincount(self.data.y, minlength=classes).tolist()) if classes else ()

    def evaluator(self, indexes: Array) -> Evaluator:
        # With its own counts: pooled ones cannot be checked, so they must not sway a verdict.
        workload = self.workload.with_class_counts(self.class_counts())
        return Evaluator(workload, self.data, indexes, self.network.device)

    def if_enough(self, indexes: Array) -> Array:
        """These examples, or none if an exact figure over so few patients would expose them."""
        return indexes if self.data.count_patients(indexes) >= self.min_patients else indexes[:0]

    def reportable(self, final: bool = False) -> Array:
        """The examples for an exact report, with each patient's together; or none."""
        settings = self.workload.settings
        indexes = self.data.final if final and settings.holds_back else self.data.test
        indexes = self.data.unseen(indexes)
        if len(self.if_enough(indexes)) < settings.min_test_examples:
            return indexes[:0]
        return self._whole_patients(indexes, settings.max_test_examples)

    def reportable_training(self, most: int) -> Array:
        """Training examples that may join an exact report's."""
        indexes = self._whole_patients(self.if_enough(self.data.train), most)
        return indexes if len(indexes) <= most else indexes[:0]

    def _whole_patients(self, indexes: Array, wanted: int) -> Array:
        _, firsts, owners = np.unique(self.data.patients[indexes], True, True)
        indexes = indexes[np.argsort(firsts[owners], kind="stable")]
        return indexes[: self.reportable_size(indexes, wanted)]

    def reportable_size(self, indexes: Array, wanted: int) -> int:
        """How many of these, from the first on, a figure is over if `wanted` are asked; 0 asks all.

        It ends after a multiple of `min_patients` and leaves as many, so that the difference
        between two figures is over that many patients too.
        """
        firsts, least = np.sort(np.unique(self.data.patients[indexes], True)[1]), self.min_patients
        ends = np.append(firsts[least : max(0, len(firsts) - least + 1) : least], len(indexes))
        fewest = min(self.workload.settings.min_test_examples, len(indexes))
        ends = ends[ends >= fewest]
        return int(ends[ends <= (wanted or len(indexes))].max(initial=ends[0]))


class Workspace:
    """Its methods raise FedjuryError for what an operator can mend."""

    def __init__(self, config: WorkerConfig) -> None:
        self.config = config
        self.gate = Gate()
        self.models = ModelStore(Path(config.models), config.durable)
        self.versions = Versions(Path(config.state), config.salt, config.durable)
        self.device = choose_device(config.device)
        if config.threads:
            torch.set_num_threads(config.threads)
        self.reading: Callable[[], AbstractContextManager[None]] = nullcontext
        """Is entered while data is decoded."""
        self._loaded: LoadedWorkload | None = None
        self._job = b""
        """The one whose data that holds."""
        self._decoded: dict[object, tuple[bytes, Dataset]] = {}

    def path(self, alias: str) -> Path:
        if alias not in self.config.data:
            raise PermanentError(
                f"this site has no data named {alias!r}; give its path under [data] in node.toml "
                "and restart the daemon"
            )
        path = Path(self.config.data[alias])
        if not path.exists():
            raise FedjuryError(f"the data {alias!r} is not at {path}; mend the path in node.toml")
        return path

    def starting_from(
        self, weights: Path | None, spec: WorkloadSpec, validates: bool = False
    ) -> WorkloadSpec:
        """A draft, with the settings that these weights bring if they are an export."""
        return with_settings_of(weights, spec, spec.name not in self.config.workloads, validates)

    def complete(
        self,
        spec: WorkloadSpec,
        private: bool = False,
        trial: bool = False,
        census: Census | None = None,
    ) -> WorkloadSpec:
        """With every setting spelled out, so that a later release's defaults change no job.

        A `trial` is for this site alone, so even a private one may be completed from the data.
        Otherwise only a `census` may ask about the patients, and its cost must be charged.
        """
        kind, fingerprint = catalogue.find(self.config.workloads, spec.name)
        drafted = catalogue.configure(kind, spec.settings)
        guarded = private and not trial
        if private:
            refuse_own_loop(drafted)
        built_in = isinstance(drafted, Classifier) and type(drafted).complete is Classifier.complete
        if built_in and (census or not guarded):
            assert isinstance(drafted, Classifier)
            drafted.device = self.device
            path = self.path(spec.data) if spec.data in self.config.data else None
            completed = drafted.filled_in(path, census).compact()
        else:
            completed = (
                _without_data(drafted) if guarded else drafted.complete(self.path(spec.data))
            )
        fields = msgspec.structs.asdict(completed) | drafted.defaults(
            completed, spec.settings, private
        )
        settings = msgspec.to_builtins({k: v for k, v in fields.items() if v is not None})
        workload = catalogue.configure(kind, settings)
        whole = WorkloadSpec(
            spec.name,
            spec.data,
            settings,
            tuple(workload.metrics),
            fingerprint,
            classes=tuple(workload.classes),
            wants_class_counts=workload.wants_class_counts,
            survival=isinstance(workload, Survival),
        )
        try:
            # Checked here, as the other sites will check it.
            return decode(WorkloadSpec, encode(whole))
        except InvalidError as error:
            raise FedjuryError(f"mend the workload's metrics or settings: {error}") from None

    def workload(self, spec: WorkloadSpec) -> Workload:
        workload = catalogue.for_job(self.config.workloads, spec)
        if isinstance(workload, Classifier):
            workload.device = self.device
        return workload

    def paths(self, spec: WorkloadSpec, job: bytes) -> list[Path]:
        """The alias's path, and what the monitor has added to it for this job."""
        return additions.all_paths(Path(self.config.state), spec, job, self.path(spec.data))

    def read(self, workload: Workload, *paths: Path) -> Dataset:
        """Jobs that read alike share what was decoded, until a file changes."""
        settings, scratch = workload.settings, Path(self.config.state)
        first, *_ = map(existing, paths)
        plain = type(workload) in (*WITH_BACKBONE, *WITH_BACKBONE.values())
        key = type(workload), repr(reading.terms(settings, first) if plain else settings), paths
        now = stamp(*paths, *(reading.listed_files(settings, first) if plain else ()))
        then, data = self._decoded.pop(key, (b"", None))
        if data is None or then != now:
            self._decoded = dict(list(self._decoded.items())[1 - KEPT_DATASETS :])
            with self.reading():
                examples = additions.merged(workload.read, paths)
                split = settings.test_fraction, settings.final_fraction
                data = gather(
                    examples, first, scratch, *split, getattr(settings, "lookalikes", False)
                )
        self._decoded[key] = now, data
        return data.all_tested if settings.test_all else data

    def load(self, spec: WorkloadSpec, job: bytes, refresh: bool = False) -> LoadedWorkload:
        """With `refresh`, the data is read again if its files have changed."""
        loaded = self._loaded
        if loaded and encode(loaded.spec) != encode(spec):
            loaded = None
        if loaded and job == self._job and not refresh:
            return loaded
        workload = loaded.workload if loaded else self.workload(spec)
        data = self.read(workload, *self.paths(spec, job))
        self._job = job
        if loaded and loaded.data is data:
            return loaded
        self._loaded = loaded = None
        network = self.network(workload)
        self._loaded = LoadedWorkload(spec, workload, network, data, self.config.min_patients)
        return self._loaded

    def network(self, workload: Workload, seed: int = 0) -> Network:
        torch.manual_seed(seed_from(seed))
        settings = workload.settings
        return Network(workload.model(), self.device, settings.frozen, settings.local)

    def local(self, job: bytes) -> LocalTensors:
        return LocalTensors(Path(self.config.state), job, self.config.durable)

    def restore_unshared(self, network: Network, model: bytes, local: Model | None) -> Layout:
        """Load a model's frozen and local tensors, and return the layout of its shared ones."""
        layout = self.models.open(model).layout.of_update(model)
        if layout.rest:
            start = self.models.open(layout.rest)
            network.load(start, network.of_kind("frozen"))
            network.load(local or start, network.of_kind("local"))
        return layout

    def restore(self, network: Network, model: bytes, local: Model | None) -> Layout:
        """The same, with the shared tensors too."""
        network.load(self.models.open(model), network.of_kind("parameter", "buffer"))
        return self.restore_unshared(network, model, local)
