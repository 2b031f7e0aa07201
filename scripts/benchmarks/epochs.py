"""A private pass over a site's examples, against Opacus and against one without privacy."""

import importlib
import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import product
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader, TensorDataset

from fedjury.protocol.codec import decode, encode
from fedjury.roles.data.examples import Dataset
from fedjury.roles.loop import Round
from fedjury.roles.privacy.gate import Gate
from fedjury.roles.privacy.training import PrivateLoop
from fedjury.roles.pytorch.network import Network
from fedjury.roles.pytorch.training import BatchLoop
from fedjury.roles.workloads.classifier.settings import ClassifierSettings
from fedjury.roles.workloads.classifier.workload import Classifier
from fedjury.scripts.benchmarks.context import BenchContext
from fedjury.scripts.benchmarks.fashion import PRIVATE_LENET, partition_fashion
from fedjury.scripts.benchmarks.results import AbsentError, Figure, Measure, Target, short

MODES, BATCHES = ("hooks", "ghost", "ew"), (128, 1024)
TRIAL = 1024
"""The examples on which Opacus's fastest mode and batch size are found."""


def epochs(bench: BenchContext) -> Iterator[Measure]:
    timed = cache(partial(_time, bench))

    def ratio(model: str, other: str) -> Figure:
        (ours, _), (theirs, how) = timed(model, "private"), timed(model, other)
        return Figure(ours / theirs, f"{short(ours)} against {short(theirs)} CPU s; {how}")

    for model, name in (("mlp", "the MLP"), ("cnn", "LeNet")):
        for other, most in (("Opacus, fastest", 0.5), ("one without privacy", 2)):
            take, target = partial(ratio, model, other), Target("at most", most)
            yield Measure(f"a private epoch: {name}; against {other}", "×", target, take)


def _time(bench: BenchContext, model: str, way: str) -> tuple[float, str]:
    with bench.folder() as name:
        path = partition_fashion(bench.fashion, Path(name), 3, bench.sizes.examples)[0]
        with np.load(path) as arrays:
            x, y = arrays["x"][:, None], arrays["y"].astype(np.int64)
    torch.set_num_threads(1)
    workload = Classifier(decode(ClassifierSettings, encode(PRIVATE_LENET | {"model": model})))
    network, how = Network(workload.model(), torch.device("cpu"), ()), f"{len(y):,} images"
    if way.startswith("Opacus"):
        inputs, labels = workload.inputs(torch.from_numpy(x)), torch.from_numpy(y)
        trial = partial(_opacus, workload, inputs[:TRIAL], labels[:TRIAL])
        mode, batch = min(product(MODES, BATCHES), key=lambda each: _seconds(trial(*each), 2))
        epoch = _opacus(workload, inputs, labels, mode, batch)
        return _seconds(epoch, 3), f'{how}, mode "{mode}", batches of {batch}'
    parts = workload, network, Dataset(x, y, *[np.arange(len(y))] * 7), y
    loop = PrivateLoop(Gate(), 0.1, *parts) if way == "private" else BatchLoop(*parts)
    return _seconds(lambda: [*loop.fit(network.module, Round(1, 1, 3, 0, {}))], 3), how


def _opacus(
    workload: Classifier, x: torch.Tensor, y: torch.Tensor, mode: str, batch: int
) -> Callable[[], None]:
    """It gets the same module, inputs that are ready made, and no Poisson sampling to pay for."""
    try:
        opacus = importlib.import_module("opacus")
    except ImportError:
        raise AbsentError("Opacus is absent; run: pip install opacus") from None
    module, loss = workload.model(), torch.nn.CrossEntropyLoss()
    with warnings.catch_warnings(action="ignore"):
        module, optimizer, *rest, _ = opacus.PrivacyEngine().make_private(
            module=module,
            optimizer=torch.optim.SGD(module.parameters(), 0.02, 0.9),
            data_loader=DataLoader(TensorDataset(x, y), batch),
            criterion=loss,
            noise_multiplier=1.0,
            max_grad_norm=1.0,
            poisson_sampling=False,
            grad_sample_mode=mode,
        )
    loss = rest[0] if rest else loss

    def epoch() -> None:
        with warnings.catch_warnings(action="ignore"):
            for inputs, labels in zip(torch.split(x, batch), torch.split(y, batch), strict=True):
                optimizer.zero_grad()
                loss(module(inputs.clone(memory_format=torch.channels_last)), labels).backward()
                optimizer.step()

    return epoch


def _seconds(work: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(repeats):
        start = time.process_time()
        work()
        times.append(time.process_time() - start)
    return statistics.median_low(times)
