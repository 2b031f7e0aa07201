"""The model file: safetensors in one canonical form, read and written a chunk at a time.

We write the header ourselves because a model is named by its hash, which must not depend on a
library's version. Any safetensors reader opens these files; we open only canonical ones, so
that every witness accepts exactly the same bytes.
"""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property, lru_cache
from typing import Annotated, Any, Literal, Protocol, get_args

import msgspec
import numpy as np
from numpy.typing import NDArray

from fedjury.protocol.codec import Count, Value
from fedjury.protocol.errors import InvalidError

MODEL_FORMAT = 1
MAX_HEADER = 16 << 20
CHUNK = 1 << 16
"""Elements. Distances and probe noise are defined in terms of it, so it must never change."""

Array = NDArray[Any]
Kind = Literal["parameter", "buffer", "frozen", "local", "state"]
"""Parameters and buffers are shared. State is the averaging rule's own."""

# numpy has no bfloat16, so those tensors travel as their bits.
STORAGE: dict[str, np.dtype[Any]] = {
    "F64": np.dtype("<f8"),
    "F32": np.dtype("<f4"),
    "F16": np.dtype("<f2"),
    "BF16": np.dtype("<u2"),
    "I64": np.dtype("<i8"),
    "I32": np.dtype("<i4"),
    "I16": np.dtype("<i2"),
    "I8": np.dtype("i1"),
    "U8": np.dtype("u1"),
    "BOOL": np.dtype("u1"),
}
LARGEST = {
    "F64": float(np.finfo(np.float64).max),
    "F32": float(np.finfo(np.float32).max),
    "F16": 65504.0,
    "BF16": float(255 << 120),
}


class Tensor(Value, frozen=True):
    name: str
    dtype: str
    shape: tuple[int, ...]
    kind: Kind = "parameter"

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def floating(self) -> bool:
        return self.dtype in LARGEST

    @property
    def shared(self) -> bool:
        return self.kind in ("parameter", "buffer")

    def chunks(self) -> Iterator[tuple[int, int]]:
        size = self.size
        return ((start, min(start + CHUNK, size)) for start in range(0, size, CHUNK))


class Layout:
    """Which tensors a file holds, and where.

    `rest` is the hash of the starting model, if that holds frozen or local tensors which this
    file leaves out.
    """

    def __init__(self, tensors: Iterable[Tensor], rest: bytes = b"") -> None:
        # Widest first keeps every tensor aligned without gaps.
        ordered = sorted(tensors, key=lambda t: (-STORAGE[t.dtype].itemsize, t.name))
        self.tensors = {tensor.name: tensor for tensor in ordered}
        self.rest = rest
        self.spans: dict[str, tuple[int, int]] = {}
        self.data_bytes = 0
        for tensor in self.tensors.values():
            start = self.data_bytes
            self.data_bytes += tensor.size * STORAGE[tensor.dtype].itemsize
            self.spans[tensor.name] = (start, self.data_bytes)

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self.tensors.values())

    @cached_property
    def header(self) -> bytes:
        """With its length in front."""
        kinds = "".join(tensor.kind[0] for tensor in self)
        entries: dict[str, object] = {
            "__metadata__": {"fedjury": str(MODEL_FORMAT), "kinds": kinds, "rest": self.rest.hex()}
        }
        for tensor in self:
            span = self.spans[tensor.name]
            entries[tensor.name] = dict(dtype=tensor.dtype, shape=tensor.shape, data_offsets=span)  # noqa: C408
        text = json.dumps(entries, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        return len(text).to_bytes(8, "little") + text

    @property
    def file_bytes(self) -> int:
        return len(self.header) + self.data_bytes

    def of_update(self, digest: bytes) -> "Layout":
        """The layout of an update to the model that has this layout and this hash."""
        holds_rest = any(tensor.kind in ("frozen", "local") for tensor in self)
        return Layout((t for t in self if t.shared), digest if holds_rest else self.rest)


class _Entry(Value, frozen=True):
    """A tensor's entry or the metadata. Fully typed, so the decoder never recurses."""

    dtype: str = ""
    shape: Annotated[tuple[Count, ...], msgspec.Meta(max_length=32)] = ()
    data_offsets: tuple[int, int] = (0, 0)
    fedjury: str = ""
    kinds: str = ""
    rest: str = ""


_KINDS: dict[str, Kind] = {kind[0]: kind for kind in get_args(Kind)}
# One text for every malformed header: witnesses compare it, and parsers differ in where they stop.
_BAD_HEADER = (
    f"its header is not that of a fedjury model of format {MODEL_FORMAT}; "
    "it is damaged or from a newer release"
)


@lru_cache(maxsize=8)
def parse_header(header: bytes) -> Layout:
    """Read an untrusted header, with its length in front. Raises InvalidError."""
    try:
        entries = msgspec.json.decode(header[8:], type=dict[str, _Entry])
        metadata = entries.pop("__metadata__")
        layout = Layout(
            (
                Tensor(name, entry.dtype, entry.shape, _KINDS[kind])
                for (name, entry), kind in zip(entries.items(), metadata.kinds, strict=True)
            ),
            bytes.fromhex(metadata.rest),
        )
    except (msgspec.DecodeError, KeyError, ValueError):
        raise InvalidError(_BAD_HEADER) from None
    if layout.header != header or layout.data_bytes >= 2**53 or len(layout.rest) not in (0, 32):
        raise InvalidError(_BAD_HEADER)
    return layout


def header_bytes(prefix: bytes) -> int:
    """The length of the header that starts with these eight bytes. Raises InvalidError."""
    length = int.from_bytes(prefix, "little")
    if length > MAX_HEADER:
        raise InvalidError(_BAD_HEADER)
    return 8 + length


class Model(Protocol):
    """Tensors that can be read piecewise: from a file, from memory, or computed on demand."""

    @property
    def layout(self) -> Layout: ...

    def read(self, tensor: Tensor, start: int, stop: int) -> Array:
        """Elements of the flattened tensor, as stored. The caller must not write to them."""


class Computed:
    """A model whose chunks are made when they are read."""

    def __init__(self, layout: Layout, read: Callable[[Tensor, int, int], Array]) -> None:
        self.layout = layout
        self._read = read

    def read(self, tensor: Tensor, start: int, stop: int) -> Array:
        return self._read(tensor, start, stop)


def in_memory(layout: Layout, arrays: Mapping[str, Array]) -> Model:
    flat = {t.name: np.asarray(arrays[t.name], STORAGE[t.dtype]).reshape(-1) for t in layout}
    return Computed(layout, lambda tensor, start, stop: flat[tensor.name][start:stop])


def whole(model: Model, tensor: Tensor) -> Array:
    """A flat copy of one tensor, as stored."""
    values = np.empty(tensor.size, STORAGE[tensor.dtype])
    for start, stop in tensor.chunks():
        values[start:stop] = model.read(tensor, start, stop)
    return values


def serialise(model: Model) -> Iterator[bytes | memoryview]:
    yield model.layout.header
    for tensor in model.layout:
        for start, stop in tensor.chunks():
            yield np.ascontiguousarray(model.read(tensor, start, stop)).data.cast("B")


def numbers(stored: Array, dtype: str) -> Array:
    """The values that stored elements stand for."""
    return (stored.astype(np.uint32) << 16).view(np.float32) if dtype == "BF16" else stored


def rounded(values: Array, dtype: str) -> Array:
    """Round floats once, to nearest with ties to even, into a floating dtype's storage."""
    if dtype != "BF16":
        return values.astype(STORAGE[dtype], copy=False)
    # Rounding to odd on the way through float32 keeps the second rounding from being a double one.
    single = values.astype(np.float32)
    bits = single.view(np.uint32) - (np.abs(single) > np.abs(values)).astype(np.uint32)
    bits |= (single != values).astype(np.uint32)
    result: Array = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).astype(STORAGE[dtype])
    return result
