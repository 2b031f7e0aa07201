"""Write three sites' shares of the diabetes data of Efron, Hastie, Johnstone and Tibshirani."""

import sys
from pathlib import Path

import numpy as np
from sklearn.datasets import load_diabetes


def make_data(folder: Path) -> list[Path]:
    x, y = load_diabetes(return_X_y=True)
    folder.mkdir(parents=True, exist_ok=True)
    paths = [folder / f"site-{number}.npz" for number in range(3)]
    for number, path in enumerate(paths):
        np.savez(path, x=(x / x.std(axis=0))[number::3], y=y[number::3] / 100)
    return paths


if __name__ == "__main__":
    print(*make_data(Path(sys.argv[1])), sep="\n")
