"""A site's own set-up, put to use: its data, its workloads and the models in its store."""

from pathlib import Path

import msgspec
import torch

from fedjury.protocol.codec import decode, digest, encode
from fedjury.protocol.errors import FedjuryError, InvalidError
from fedjury.protocol.job import WorkloadSpec
from fedjury.protocol.tensors import Layout, Model
from fedjury.roles.data import additions
from fedjury.roles.data.examples import Dataset, gather
from fedjury.roles.data.versions import Versions
from fedjury.roles.pytorch.network import Network, choose_device
from fedjury.roles.runtime.config import WorkerConfig
from fedjury.roles.storage.local import LocalTensors
from fedjury.roles.storage.models import ModelStore
from fedjury.roles.workload import Workload
from fedjury.roles.workloads import catalogue


def seed_from(*parts: object) -> int:
    return int.from_bytes(digest("seed", *parts)[:7])


def existing(path: Path) -> Path:
    if not path.exists():
        raise FedjuryError(f"there is nothing at {path}; check the path")
    return path


class Workspace:
    """Its methods raise FedjuryError for what an operator can mend."""

    def __init__(self, setup: WorkerConfig) -> None:
        self.setup = setup
        self.models = ModelStore(Path(setup.models), setup.durable)
        self.versions = Versions(Path(setup.state), setup.salt, setup.durable)
        self.device = choose_device(setup.device)
        if setup.threads:
            torch.set_num_threads(setup.threads)

    def path(self, alias: str) -> Path:
        if alias not in self.setup.data:
            raise FedjuryError(
                f"this site has no data named {alias!r}; give its path under [data] in node.toml"
            )
        path = Path(self.setup.data[alias])
        if not path.exists():
            raise FedjuryError(f"the data {alias!r} is not at {path}; mend the path in node.toml")
        return path

    def complete(self, spec: WorkloadSpec) -> WorkloadSpec:
        """With every setting spelled out, so that a later release's defaults change no job."""
        kind, fingerprint = catalogue.find(self.setup.workloads, spec.name)
        completed = catalogue.configure(kind, spec.settings).complete(self.path(spec.data))
        fields = msgspec.structs.asdict(completed)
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
        )
        try:
            # Checked here, as the other sites will check it.
            return decode(WorkloadSpec, encode(whole))
        except InvalidError as error:
            raise FedjuryError(f"mend the workload's metrics or settings: {error}") from None

    def workload(self, spec: WorkloadSpec) -> Workload:
        return catalogue.for_job(self.setup.workloads, spec)

    def paths(self, spec: WorkloadSpec) -> list[Path]:
        """The alias's path, and what the monitor has added to it."""
        own = self.path(spec.data)
        return [own, *additions.added(Path(self.setup.state), spec, own)]

    def read(self, workload: Workload, *paths: Path) -> Dataset:
        settings, scratch = workload.settings, Path(self.setup.state)
        first, *more = map(existing, paths)
        examples = additions.merged(workload.read, paths) if more else workload.read(first)
        return gather(examples, paths[0], scratch, settings.test_fraction, settings.final_fraction)

    def network(self, workload: Workload, seed: int = 0) -> Network:
        torch.manual_seed(seed_from(seed))
        settings = workload.settings
        return Network(workload.model(), self.device, settings.frozen, settings.local)

    def local(self, job: bytes) -> LocalTensors:
        return LocalTensors(Path(self.setup.state), job, self.setup.durable)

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
