"""Real handwritten digits, partitioned unevenly among sites.

They are the UCI optical recognition set, by E. Alpaydin and C. Kaynak, as scikit-learn ships it.
"""

from pathlib import Path
from typing import Any

import numpy as np

from fedjury.protocol.tensors import Array
from fedjury.roles.data.partition import Partition, assign, dirichlet

DIGITS: dict[str, Any] = {"classes": 10, "optimizer": "sgd", "learning_rate": 0.1}
"""Settings for the built-in classifier that suit them."""
IMAGES: dict[str, Any] = {"shape": [1, 8, 8], "center": [0.25], "spread": [0.5]}

HOLDOUT = 300


def read_digits() -> tuple[Array, Array]:
    """The pixels, from 0 to 1, and the labels."""
    from sklearn.datasets import load_digits  # A second of start-up, which few commands need.

    x, y = load_digits(return_X_y=True)
    return (x / 16).astype(np.float32), y


def partition_digits(folder: Path, sites: int, seed: int, images: bool = False) -> Partition:
    """Sites differ in size and in their mix of digits. Nobody gets the hold-out."""
    x, y = read_digits()
    x = x.reshape(-1, 1, 8, 8) if images else x
    random = np.random.default_rng(seed)
    holdout, rest = np.split(random.permutation(len(y)), [HOLDOUT])
    sizes = random.permutation(np.linspace(1, 2, sites))
    owners = assign(y[rest], dirichlet(2.0, sites, 10, random) * sizes[:, None], random)
    parts = {folder / f"site-{site}.npz": rest[owners == site] for site in range(sites)}
    folder.mkdir(parents=True, exist_ok=True)
    for path, rows in (parts | {folder / "holdout.npz": holdout}).items():
        np.savez(path, x=x[rows], y=y[rows])
    return Partition(tuple(parts), folder / "holdout.npz", DIGITS | IMAGES if images else DIGITS)
