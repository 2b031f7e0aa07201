"""Fashion-MNIST (Xiao, Rasul and Vollgraf, Zalando Research), as its four .gz files."""

import gzip
from pathlib import Path
from typing import Literal

import numpy as np

from fedjury.protocol.tensors import Array

FOLDER = Path("/usr/share/datasets/fashion-mnist")


def read(folder: Path, part: Literal["train", "t10k"]) -> tuple[Array, Array]:
    """The 28 x 28 images and their labels. Raises OSError."""

    def values(name: str, header: int) -> Array:
        content = gzip.decompress((folder / f"{part}-{name}-ubyte.gz").read_bytes())
        return np.frombuffer(content, np.uint8, offset=header)

    return values("images-idx3", 16).reshape(-1, 28, 28), values("labels-idx1", 8)
