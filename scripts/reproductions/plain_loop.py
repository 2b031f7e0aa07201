"""Does a federation learn as well as a plain PyTorch loop that does the same averaging?

python -m fedjury.scripts.reproductions.plain_loop
"""

import asyncio
import tempfile
from collections import OrderedDict
from pathlib import Path
from statistics import mean
from typing import Annotated, Literal

import numpy as np
import torch
import typer
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from fedjury.node.cli.output import say
from fedjury.node.harness import Site, in_memory
from fedjury.protocol.tensors import Array
from fedjury.roles.storage.models import ModelStore
from fedjury.scripts import fashion_mnist

SITES, BATCH, RATE, MOMENTUM, CENTER, SPREAD = 3, 32, 0.01, 0.9, 73.0, 90.0
State = dict[str, torch.Tensor]
Part = tuple[Array, Array]


def read(folder: Path, part: Literal["train", "t10k"]) -> Part:
    images, labels = fashion_mnist.read(folder, part)
    return images[:, None], labels


def lenet(state: State) -> nn.Module:
    layers: OrderedDict[str, nn.Module] = OrderedDict(
        conv1=nn.Conv2d(1, 6, 5),
        after1=nn.Sequential(nn.ReLU(), nn.MaxPool2d(2)),
        conv2=nn.Conv2d(6, 16, 5),
        after2=nn.Sequential(nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()),
        dense1=nn.Linear(256, 120),
        after3=nn.ReLU(),
        dense2=nn.Linear(120, 84),
        after4=nn.ReLU(),
        head=nn.Linear(84, 10),
    )
    model = nn.Sequential(layers)
    model.load_state_dict(state)
    return model


def dataset(part: Part) -> TensorDataset:
    return TensorDataset((torch.tensor(part[0]) - CENTER) / SPREAD, torch.tensor(part[1]).long())


@torch.no_grad()
def accuracy(state: State, test: Part) -> float:
    model, loader = lenet(state), DataLoader(dataset(test), 256)
    return 100 * sum(int((model(x).argmax(1) == y).sum()) for x, y in loader) / len(test[1])


def plain(state: State, shares: list[Part], rounds: int) -> State:
    loaders = [DataLoader(dataset(share), BATCH, shuffle=True) for share in shares]
    total = sum(len(y) for _, y in shares)
    for _ in range(rounds):
        average = {name: torch.zeros_like(values) for name, values in state.items()}
        for loader, (_, labels) in zip(loaders, shares, strict=True):
            model = lenet(state)
            optimizer = torch.optim.SGD(model.parameters(), RATE, MOMENTUM)
            for x, y in loader:
                optimizer.zero_grad()
                torch.autograd.backward(nn.functional.cross_entropy(model(x), y))
                optimizer.step()
            for name, values in model.state_dict().items():
                average[name] += values * len(labels) / total
        state = average
    return state


async def federated(shares: list[Part], test: Part, rounds: int, seed: int) -> tuple[State, State]:
    """The starting model and the last one. All default testing and judging is on."""
    settings = {"epochs": 1, "batch_size": BATCH, "optimizer": "sgd", "learning_rate": RATE}
    settings |= {"momentum": MOMENTUM, "model": "cnn", "center": [CENTER], "spread": [SPREAD]}
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        paths = [folder / f"{site}.npz" for site in range(SITES)]
        for site, (x, y) in enumerate(shares):
            x_test, y_test = (values[site::SITES] for values in test)
            np.savez(paths[site], x=x, y=y, x_test=x_test, y_test=y_test)
        async with in_memory([Site(path) for path in paths], share=True, folder=folder) as sites:
            history = await sites.run(rounds=rounds, privacy="open", settings=settings, seed=seed)
        models = ModelStore(folder / "models")
        first, last = (load_file(models.path(m)) for m in (history.job.model, history.model))
        return first, last


def main(
    folder: Annotated[Path, typer.Option(help="Fashion-MNIST's files.")] = fashion_mnist.FOLDER,
    rounds: Annotated[int, typer.Option(min=1)] = 5,
    seeds: Annotated[int, typer.Option(min=1)] = 3,
) -> None:
    (x, y), test, results = read(folder, "train"), read(folder, "t10k"), []
    for seed in range(seeds):
        order = np.random.default_rng(seed).permutation(len(y))
        # A fifth, three tenths and a half, so that the weights matter.
        shares = [(x[rows], y[rows]) for rows in np.split(order, [len(y) // 5, len(y) // 2])]
        start, ours = asyncio.run(federated(shares, test, rounds, seed))
        torch.manual_seed(seed)
        results.append((accuracy(ours, test), accuracy(plain(start, shares, rounds), test)))
        say("seed {}: fedjury {:.2f}%, plain loop {:.2f}%".format(seed, *results[-1]))
    say("mean: fedjury {:.2f}%, plain loop {:.2f}%".format(*map(mean, zip(*results, strict=True))))


if __name__ == "__main__":
    typer.run(main)
