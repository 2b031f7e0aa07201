"""Merkle trees over salted examples, shaped as in RFC 6962, with inclusion proofs."""

import hashlib
import hmac
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Annotated

from msgspec import Meta

from fedjury.protocol.codec import Count, Digest, Value


class Proof(Value, frozen=True):
    """Shows that one example is in a tree. The other leaves stay hidden behind their salts."""

    salt: Digest
    index: Count
    path: Annotated[tuple[Digest, ...], Meta(max_length=64)]


def _leaf(salt: bytes, content: bytes) -> bytes:
    return hashlib.sha256(b"\0" + salt + content).digest()


def _node(left: bytes, right: bytes) -> bytes:
    return hashlib.sha256(b"\1" + left + right).digest()


def _parents(level: Sequence[bytes]) -> list[bytes]:
    paired = [_node(level[i], level[i + 1]) for i in range(0, len(level) - 1, 2)]
    return [*paired, level[-1]] if len(level) % 2 else paired


class Tree:
    """The root depends on the secret and on the examples' contents, but not on their order."""

    def __init__(self, secret: bytes, contents: Iterable[bytes]) -> None:
        self._secret = secret
        # Copies get different salts, or a proof's sibling would show that there is a copy.
        self._leaves = sorted(
            _leaf(self._salt(content, copy), content)
            for content, copies in Counter(contents).items()
            for copy in range(copies)
        )

    def _salt(self, content: bytes, copy: int) -> bytes:
        return hmac.digest(self._secret, copy.to_bytes(8) + content, "sha256")

    def root(self) -> bytes:
        level = self._leaves or [hashlib.sha256().digest()]
        while len(level) > 1:
            level = _parents(level)
        return level[0]

    def prove(self, content: bytes) -> Proof | None:
        """None if the example is not in the tree."""
        salt, level = self._salt(content, 0), self._leaves
        if _leaf(salt, content) not in level:
            return None
        index = position = level.index(_leaf(salt, content))
        path = []
        while len(level) > 1:
            if position ^ 1 < len(level):
                path.append(level[position ^ 1])
            level, position = _parents(level), position // 2
        return Proof(salt, index, tuple(path))


def verify(root: bytes, examples: int, content: bytes, proof: Proof) -> bool:
    """Whether the proof puts this content in the tree that has this root and size."""
    node, position, width = _leaf(proof.salt, content), proof.index, examples
    path = list(reversed(proof.path))
    while width > 1:
        if position ^ 1 < width:
            if not path:
                return False
            node = _node(path.pop(), node) if position % 2 else _node(node, path.pop())
        position, width = position // 2, (width + 1) // 2
    return proof.index < examples and not path and node == root
