"""Workers that share one model folder, and small data for them."""

import csv
from functools import cache

import numpy as np
from PIL import Image
from safetensors.torch import load_file

from fedjury.protocol.evidence import Task
from fedjury.protocol.job import Rule, WorkloadSpec
from fedjury.protocol.work import Evaluate, Prepare, Train
from fedjury.roles.aggregator import aggregate, inspect
from fedjury.roles.runtime.config import WorkerConfig
from fedjury.roles.storage.models import ModelStore
from fedjury.roles.worker import Worker
from tests.roles import awkward

AWKWARD = f"{awkward.__file__}:Awkward"
JOB = bytes(32)
MEAN = Rule("mean", 1)


@cache
def digits():
    from sklearn.datasets import load_digits

    return load_digits(return_X_y=True)


def digit_files(folder, sites, each=200):
    x, y = digits()
    paths = [folder / f"digits-{site}.npz" for site in range(sites)]
    for site, path in enumerate(paths):
        np.savez(path, x=x[site::sites][:each], y=y[site::sites][:each])
    return paths


def save_table(path, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)
    return path


def clinic(folder, seed, patients=400, ill=0.5, effect=2.5):
    """A table in which illness raises one marker by `effect` deviations, and another by less."""
    random = np.random.default_rng(seed)
    y = np.arange(patients) < round(ill * patients)
    strong, weak = random.normal(size=(2, patients)) + np.outer([effect, effect / 3], y)
    age, outcome = random.integers(30, 90, patients), np.where(y, "ill", "well")
    rows = zip(age, strong.round(3), weak.round(3), outcome, strict=True)
    return save_table(folder / f"clinic-{seed}.csv", [("age", "strong", "weak", "outcome"), *rows])


def save_image(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.asarray(pixels)).save(path, **options)
    return path


def config_for(folder, path, member="s0", workloads=None):
    return WorkerConfig(
        member=member,
        models=str(folder / "models"),
        state=str(folder / member),
        data={"data": str(path)},
        salt=member.encode(),
        workloads=workloads or {},
        threads=1,
        device="cpu",
        durable=False,
    )


class Sites:
    def __init__(self, folder, paths, settings=None, workload=None, name="classifier", **prepare):
        own = {"own": workload} if workload else {}
        self.configs = [config_for(folder, path, f"s{n}", own) for n, path in enumerate(paths)]
        self.workers = [Worker(config) for config in self.configs]
        self.models = ModelStore(folder / "models", durable=False)
        draft = WorkloadSpec("own" if workload else name, "data", settings or {})
        prepared = self.workers[0].handle(Prepare(draft, 0, **prepare))
        self.spec, self.model, self.round = prepared.workload, prepared.model, 1

    def training(self, **fields):
        return Train(JOB, self.spec, self.round, self.model, 0, **fields)

    def run(self, rounds=1, rule=MEAN, **fields):
        for _ in range(rounds):
            trained = [worker.handle(self.training(**fields)) for worker in self.workers]
            assert not any(inspect(self.models, self.model, t.model).refusal for t in trained)
            parts = [(t.model, t.examples) for t in trained]
            self.model, self.round = aggregate(self.models, rule, self.model, parts), self.round + 1
        return trained

    def testing(self, tasks=None, updates=None, **fields):
        tasks = tuple(tasks or [Task("base")])
        return Evaluate(JOB, self.spec, self.round, self.model, updates or {}, tasks, **fields)

    def quality(self, metric=0, **fields):
        tallies = [t for w in self.workers for t in w.handle(self.testing(**fields)).tallies]
        total = sum(tally.sums[metric] for tally in tallies) / self.spec.metrics[metric].scale
        return total / sum(tally.examples for tally in tallies)

    def tensors(self, digest=None):
        return load_file(self.models.path(digest or self.model))
