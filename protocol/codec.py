"""Frozen, typed values and their one encoding."""

import hashlib
from typing import Annotated, Any, TypeVar, cast

import msgpack
import msgspec

from fedjury.protocol.errors import InvalidError

T = TypeVar("T")

Digest = Annotated[bytes, msgspec.Meta(min_length=32, max_length=32)]
Address = Annotated[bytes, msgspec.Meta(min_length=20, max_length=20)]
Signature = Annotated[bytes, msgspec.Meta(min_length=65, max_length=65)]
Name = Annotated[str, msgspec.Meta(min_length=1, max_length=64)]
Count = Annotated[int, msgspec.Meta(ge=0, le=2**53)]

MAX_NESTING = 32


class Value(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """Base of all that is signed, stored or sent.

    Defaults are left out of the encoding, so adding an optional field keeps old digests valid.
    For the same reason a released default must never change.
    """


def encode(value: object) -> bytes:
    """Encode as msgpack with sorted mappings, so equal values give equal bytes."""
    plain = msgspec.to_builtins(value, builtin_types=(bytes,), order="deterministic")
    return cast(bytes, msgpack.packb(plain))


def decode(kind: type[T], data: bytes) -> T:
    """Decode and validate untrusted bytes. Raises InvalidError."""
    try:
        plain = msgpack.unpackb(data)
        _check_nesting(plain)
        return msgspec.convert(plain, kind, builtin_types=(bytes,))
    except (ValueError, msgpack.UnpackException, msgspec.ValidationError) as error:
        raise InvalidError(f"malformed message: {str(error)[:200] or 'not msgpack'}") from None


def _check_nesting(plain: object) -> None:
    level: list[Any] = [plain]
    for _ in range(MAX_NESTING):
        level = [
            child
            for parent in level
            if type(parent) in (list, dict)
            for child in (parent.values() if type(parent) is dict else parent)
            if type(child) in (list, dict)
        ]
        if not level:
            return
    raise ValueError(f"nested more than {MAX_NESTING} deep")


def digest(purpose: str, *parts: object) -> bytes:
    """SHA-256 over values, kept apart from every other use by `purpose`."""
    return hashlib.sha256(encode(("fedjury", purpose, *parts))).digest()
