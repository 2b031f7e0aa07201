"""Evaluating a round's tasks, against a plain loop of `load_state_dict` and a `DataLoader`."""

import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from torch.utils.data import DataLoader, TensorDataset

from fedjury.protocol import rules
from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.evidence import Candidate, Standing, Task
from fedjury.protocol.job import Participant, WorkloadSpec
from fedjury.protocol.work import Evaluate, Prepare, Train
from fedjury.roles.runtime.config import WorkerConfig
from fedjury.roles.storage.models import ModelStore
from fedjury.roles.worker import Worker
from fedjury.roles.workloads.classifier.networks import cnn
from fedjury.scripts.benchmarks.context import BenchContext
from fedjury.scripts.benchmarks.fashion import LENET, partition_fashion
from fedjury.scripts.benchmarks.portable.lenet import TEST_BATCH, evaluate, lenet
from fedjury.scripts.benchmarks.results import AbsentError, Figure, Measure, Target, short

State = dict[str, torch.Tensor]
TRAINERS = 10
JOB = bytes(32)
Loops = dict[str, Callable[[], list[int]]]
"""Each returns the correct answers on every task."""


def tasks(bench: BenchContext) -> Iterator[Measure]:
    timed = cache(partial(_time, bench))

    def speed(device: str, plain: str) -> Figure:
        seconds, what = timed(device)
        note = f"{short(seconds['ours'])} against {short(seconds[plain])} s; {what}"
        return Figure(seconds[plain] / seconds["ours"], note)

    for name, target, device, plain in (
        ("on the CPU, against a plain loop", Target("at least", 2), "cpu", "same"),
        ("on the CPU, against a plain loop with torch's own pooling", None, "cpu", "stock"),
        ("on a GPU, against a plain loop", Target("at least", 5), "cuda", "same"),
    ):
        yield Measure(f"a round's tasks {name}", "× as fast", target, partial(speed, device, plain))


def _time(bench: BenchContext, device: str) -> tuple[dict[str, float], str]:
    if device == "cuda" and not torch.cuda.is_available():
        raise AbsentError("this machine has no GPU")
    with bench.folder() as name:
        data = partition_fashion(bench.fashion, Path(name), 3, bench.sizes.examples)[0]
        planned, examples, loops = prepare_loops(Path(name), data, device)
        check_agreement(planned, examples, {name: loop() for name, loop in loops.items()})
        times: dict[str, list[float]] = {name: [] for name in loops}
        for _ in range(bench.sizes.repeats):
            for way, loop in loops.items():
                start = time.perf_counter()
                loop()
                times[way].append(time.perf_counter() - start)
    medians = {way: statistics.median(seconds) for way, seconds in times.items()}
    return medians, f"{len(planned)} tasks, {examples:,} images, one thread"


def prepare_loops(folder: Path, data: Path, device: str) -> tuple[tuple[Task, ...], int, Loops]:
    """A round's tasks, the number of test examples, and the ways to evaluate them."""
    with np.load(data) as arrays:
        x, y = arrays["x_test"], arrays["y_test"]
        few = folder / "few.npz"  # Only testing is timed, so a little training will do.
        np.savez(few, x=arrays["x"][:1000], y=arrays["y"][:1000], x_test=x, y_test=y)
    store = ModelStore(folder / "models")
    setup = WorkerConfig(
        member="site",
        models=str(store.folder),
        state=str(folder),
        data={"main": str(few)},
        salt=JOB,
        threads=1,
        device=device,
    )
    worker = Worker(setup)
    prepared = worker.trainer.prepare(Prepare(WorkloadSpec("classifier", "main", LENET), 0))
    spec, base = prepared.workload, prepared.model
    updates = {
        f"site-{number}": worker.trainer.train(Train(JOB, spec, 1, base, number)).model
        for number in range(TRAINERS)
    }
    planned: tuple[Task, ...] = rules.resolve("plan", rules.newest("plan", "jury")).plan(
        Standing(),
        [Candidate(name, 1000, 1.0) for name in updates],
        [Participant(name, ("trainer",)) for name in updates],
        JOB,
    )

    def ours() -> list[int]:
        tallies = worker.tester.evaluate(Evaluate(JOB, spec, 1, base, updates, planned)).tallies
        return [tally.sums[0] for tally in tallies]

    trained = {name: load_file(store.path(model)) for name, model in updates.items()}
    states = [_state(task, load_file(store.path(base)), trained) for task in planned]
    inputs = (torch.from_numpy(x).float()[:, None] - LENET["center"][0]) / LENET["spread"][0]
    loader = DataLoader(TensorDataset(inputs, torch.from_numpy(y).long()), TEST_BATCH)
    same = cnn(LENET["shape"], 10)

    def plain(module: torch.nn.Module) -> list[int]:
        names = dict(zip(same.state_dict(), module.state_dict(), strict=True))
        correct = []
        for state in states:
            module.load_state_dict({names[name]: values for name, values in state.items()})
            correct.append(evaluate(module, loader, device)[0])
        return correct

    modules = {"same": same.to(device), "stock": lenet().to(device)}
    return planned, len(y), {"ours": ours, **{n: partial(plain, m) for n, m in modules.items()}}


def _state(task: Task, base: State, updates: Mapping[str, State]) -> State:
    """Built before the clock starts, whereas the worker builds its own against the clock."""
    state, total = {}, sum(task.weights.values())
    for name, values in base.items():
        terms = [updates[trainer][name] * (n / total) for trainer, n in task.weights.items()]
        mean = torch.stack(terms).sum(0) if terms else values
        state[name] = mean + torch.randn_like(mean) * task.noise * mean.square().mean().sqrt()
    return state


def check_agreement(planned: tuple[Task, ...], examples: int, found: dict[str, list[int]]) -> None:
    """Raises FedjuryError unless all loops did the same work. Probes differ in their noise."""
    for task, *correct in zip(planned, *found.values(), strict=True):
        if task.kind != "probe" and max(correct) - min(correct) > 1 + examples // 200:
            raise FedjuryError(f"the loops disagree on a {task.kind} task: {correct} are right")
