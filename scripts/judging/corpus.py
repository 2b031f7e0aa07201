"""The real data sets that the rig runs on."""

import gzip
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

Features = NDArray[np.float32]
Labels = NDArray[np.intp]


@dataclass(frozen=True)
class Corpus:
    train: Features
    train_labels: Labels
    test: Features
    test_labels: Labels

    @property
    def classes(self) -> int:
        return int(self.train_labels.max()) + 1


def digits() -> Corpus:
    from sklearn.datasets import load_digits

    images, labels = load_digits(return_X_y=True)
    images = (images / 16).astype(np.float32)
    test = np.arange(len(labels)) % 3 == 0
    return Corpus(images[~test], labels[~test], images[test], labels[test])


def fashion_mnist(folder: Path) -> Corpus:
    def read(name: str, header: int) -> NDArray[np.uint8]:
        return np.frombuffer(gzip.decompress((folder / name).read_bytes())[header:], np.uint8)

    def part(prefix: str) -> tuple[Features, Labels]:
        images = read(f"{prefix}-images-idx3-ubyte.gz", 16).reshape(-1, 784)[:12_000]
        labels = read(f"{prefix}-labels-idx1-ubyte.gz", 8)[:12_000]
        return (images / np.float32(128) - 0.6).astype(np.float32), labels.astype(np.intp)

    return Corpus(*part("train"), *part("t10k"))


def cifar_100(folder: Path) -> Corpus:
    from PIL import Image

    def part(name: str) -> tuple[Features, Labels]:
        paths = sorted((folder / name).glob("*/*.png"))
        images = [np.asarray(Image.open(path).convert("RGB").reduce(2)).ravel() for path in paths]
        labels = np.unique([path.parent.name for path in paths], return_inverse=True)[1]
        return np.array(images, dtype=np.float32), labels

    return reduced(Corpus(*part("train"), *part("test")), 64)


def two_classes(corpus: Corpus, first: int, second: int) -> Corpus:
    """With two classes, a site that holds mostly one is the mirror image of the others."""
    train, test = (
        np.isin(own, (first, second)) for own in (corpus.train_labels, corpus.test_labels)
    )
    return Corpus(
        corpus.train[train],
        (corpus.train_labels[train] == second).astype(np.intp),
        corpus.test[test],
        (corpus.test_labels[test] == second).astype(np.intp),
    )


def reduced(corpus: Corpus, components: int) -> Corpus:
    """Keep a few principal components, so that a round takes milliseconds."""
    centre = corpus.train.mean(axis=0)
    sample = corpus.train[::3] - centre
    variances, axes = np.linalg.eigh(sample.T @ sample / len(sample))
    project = (axes[:, -components:] / np.sqrt(variances[-components:])).astype(np.float32)
    train, test = (corpus.train - centre) @ project, (corpus.test - centre) @ project
    return Corpus(train, corpus.train_labels, test, corpus.test_labels)
