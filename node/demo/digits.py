"""Real handwritten digits, dealt unevenly to sites.

They are the UCI optical recognition set, by E. Alpaydin and C. Kaynak, as scikit-learn ships it.
"""

from pathlib import Path
from typing import Any

import numpy as np

from fedjury.roles.workloads.classifier.demo_split import Partition

DIGITS: dict[str, Any] = {"classes": 10, "optimizer": "sgd", "learning_rate": 0.1}
"""Settings for the built-in classifier that suit them."""

HOLDOUT = 300


def deal_digits(folder: Path, sites: int, seed: int) -> Partition:
    """Sites differ in size and in their mix of digits. Nobody gets the hold-out."""
    from sklearn.datasets import load_digits

    x, y = load_digits(return_X_y=True)
    random = np.random.default_rng(seed)
    holdout, rest = np.split(random.permutation(len(y)), [HOLDOUT])
    sizes = random.permutation(np.linspace(1, 2, sites))
    tastes = random.dirichlet(np.full(10, 2.0), sites) * sizes[:, None]
    owners = np.array([random.choice(sites, p=t / t.sum()) for t in tastes.T[y[rest]]])
    folder.mkdir(parents=True, exist_ok=True)
    paths = tuple(folder / f"site-{n}.npz" for n in range(sites))
    deal = Partition(paths, folder / "holdout.npz", DIGITS)
    shares = [*(rest[owners == site] for site in range(sites)), holdout]
    for path, share in zip([*deal.sites, deal.holdout], shares, strict=True):
        np.savez(path, x=(x[share] / 16).astype(np.float32), y=y[share])
    return deal
