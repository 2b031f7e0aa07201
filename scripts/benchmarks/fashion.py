"""Fashion-MNIST (Xiao, Rasul and Vollgraf, Zalando Research), partitioned evenly among sites."""

import gzip
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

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


def partition_fashion(source: Path, out: Path, sites: int, examples: int) -> list[Path]:
    """So many training images in all, and a sixth as many test images. Raises AbsentError."""

    def read(name: str, header: int, *shape: int) -> NDArray[np.uint8]:
        path = source / f"{name}-ubyte.gz"
        if not path.is_file():
            raise AbsentError(f"there is no {path}; give Fashion-MNIST's folder with --fashion")
        content = gzip.decompress(path.read_bytes())[header:]
        return np.frombuffer(content, np.uint8).reshape(-1, *shape)

    arrays = {
        "x": read("train-images-idx3", 16, 28, 28)[:examples],
        "y": read("train-labels-idx1", 8)[:examples],
        "x_test": read("t10k-images-idx3", 16, 28, 28)[: examples // 6],
        "y_test": read("t10k-labels-idx1", 8)[: examples // 6],
    }
    paths = [out / f"fashion-{site}.npz" for site in range(sites)]
    for site, path in enumerate(paths):
        share: dict[str, Any] = {name: values[site::sites] for name, values in arrays.items()}
        np.savez(path, **share)
    return paths
