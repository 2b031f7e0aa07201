"""Fashion-MNIST, partitioned evenly among sites, and the settings that train LeNet on it."""

from pathlib import Path
from typing import Any

import numpy as np

from fedjury.scripts import fashion_mnist
from fedjury.scripts.benchmarks.results import AbsentError

LENET: dict[str, Any] = {
    "model": "cnn",
    "classes": 10,
    "shape": [1, 28, 28],
    "center": [73.0],
    "spread": [90.0],
    "epochs": 1,
    "batch_size": 32,
    "optimizer": "sgd",
    "learning_rate": 0.02,
    "momentum": 0.9,
}
PRIVATE_LENET = LENET | {"private_steps": 1}
"""Each private step is a pass over all the examples."""


def partition_fashion(source: Path, out: Path, sites: int, examples: int) -> list[Path]:
    """So many training images in all, and a sixth as many test images. Raises AbsentError."""
    try:
        x, y = fashion_mnist.read(source, "train")
        x_test, y_test = fashion_mnist.read(source, "t10k")
    except (FileNotFoundError, NotADirectoryError) as error:
        remedy = "give Fashion-MNIST's folder with --fashion"
        raise AbsentError(f"there is no {error.filename}; {remedy}") from None
    paths = [out / f"fashion-{site}.npz" for site in range(sites)]
    for site, path in enumerate(paths):
        train, test = slice(site, examples, sites), slice(site, examples // 6, sites)
        np.savez(path, x=x[train], y=y[train], x_test=x_test[test], y_test=y_test[test])
    return paths
