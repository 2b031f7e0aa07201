"""`.npz` files with `x` and `y`, and perhaps `x_test` and `y_test`, read a block at a time."""

import math
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.tensors import Array
from fedjury.roles.data.examples import Example
from fedjury.roles.data.problems import Problem

BLOCK = 4 << 20
MAX_EXAMPLE = 1 << 30


def _rows(archive: zipfile.ZipFile, name: str) -> Iterator[Array]:
    with archive.open(f"{name}.npy") as file:
        old = np.lib.format.read_magic(file) == (1, 0)
        read_header = (
            np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
        )
        shape, fortran, dtype = read_header(file)
        if dtype.kind not in ("biuf" if name[0] == "x" else "biufUS") or not shape:
            raise ValueError(f"{name} is not an array of numbers{' or text' * (name[0] == 'y')}")
        row_bytes = math.prod(shape[1:]) * dtype.itemsize
        if not 0 < row_bytes <= MAX_EXAMPLE:
            raise ValueError(f"each example in {name} is empty or larger than 1 GiB")
        if fortran:
            yield from np.frombuffer(file.read(), dtype).reshape(shape, order="F")
            return
        step = max(1, BLOCK // row_bytes)
        for start in range(0, shape[0], step):
            count = min(step, shape[0] - start)
            yield from np.frombuffer(file.read(count * row_bytes), dtype).reshape(count, *shape[1:])


def _channels_first(x: Array) -> Array:
    if x.ndim == 3 and x.shape[2] in (1, 3, 4) and x.shape[0] > 4:
        return x.transpose(2, 0, 1)
    return x[None] if x.ndim in (0, 2) else x


def _example(x: Array, y: Array, where: str, test: bool | None) -> Example | Problem:
    if y.size != 1:
        return Problem(where, "its label is several numbers; give one class for each example")
    if x.dtype != np.uint8:
        with np.errstate(over="ignore"):
            x = x.astype(np.float32)
        if np.isinf(x).any():
            return Problem(where, "it holds an infinite value; mend or remove it")
    label = y.item()
    text = label.decode() if isinstance(label, bytes) else str(label)
    return Example(_channels_first(x), text, where=where, test=test)


def read_arrays(path: Path, labelled: bool = True) -> Iterator[Example | Problem]:
    """Labels come as text, and images with their channels first. Raises FedjuryError."""
    try:
        with zipfile.ZipFile(path) as archive:
            names = {name.removesuffix(".npy") for name in archive.namelist()}
            if not labelled and "x" in names:
                for index, x in enumerate(_rows(archive, "x")):
                    yield _example(x, np.array(""), f"{path}, x[{index}]", None)
                return
            own_split = bool(names & {"x_test", "y_test"})
            parts = [("x", "y"), ("x_test", "y_test")] if own_split else [("x", "y")]
            for x_name, y_name in parts:
                if not {x_name, y_name} <= names:
                    raise ValueError(f"it has {sorted(names)[:8]}, not {x_name} and {y_name}")
                test = x_name == "x_test" if own_split else None
                labels = _rows(archive, y_name)
                for index, x in enumerate(_rows(archive, x_name)):
                    if (y := next(labels, None)) is None:
                        raise ValueError(f"{y_name} is shorter than {x_name}")
                    yield _example(x, y, f"{path}, {x_name}[{index}]", test)
                if next(labels, None) is not None:
                    raise ValueError(f"{y_name} is longer than {x_name}")
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise FedjuryError(
            f"cannot read {path}: {error}; save it with numpy.savez(path, x=inputs, y=labels)"
        ) from error


def write_arrays(path: Path, examples: Iterable[Example], count: int) -> None:
    """Write `count` examples as `x` and `y`, without holding them in memory."""
    labels: list[str] = []
    with zipfile.ZipFile(path, "w") as archive:
        with archive.open("x.npy", "w", force_zip64=True) as file:
            for example in examples:
                if not labels:
                    dtype, shape = example.x.dtype, (count, *example.x.shape)
                    header = {"descr": dtype.str, "fortran_order": False, "shape": shape}
                    np.lib.format.write_array_header_1_0(file, header)
                file.write(example.x.astype(dtype).tobytes())
                labels.append(example.y)
        with archive.open("y.npy", "w", force_zip64=True) as file:
            np.save(file, np.array(labels))
