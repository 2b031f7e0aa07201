"""JSON-RPC requests over any transport, bounded and typed, and signing."""

import re
from types import UnionType
from typing import TypeVar, cast

import msgspec

from fedjury.contracts.ethereum import Transaction, keccak, pack
from fedjury.contracts.wire import Quantity, RpcError, Transport, from_hex
from fedjury.protocol.crypto.keys import Signer

T = TypeVar("T")

MAX_REPLY = 32 * 2**20
_REVERT_DATA = re.compile(rb"0x08c379a0(?:[0-9a-f]{2}){64,400}")


class MalformedError(ConnectionError):
    """An answer came, but not one that a ledger with the registry gives."""


class TooLongError(MalformedError):
    """The reply is over MAX_REPLY."""


def sign_transaction(transaction: Transaction, signer: Signer, chain_id: int) -> bytes:
    """The bytes that eth-account gives, in a fifth of its time."""
    signature = signer.sign(keccak(pack(*transaction, chain_id, 0, 0)))
    r, s = int.from_bytes(signature[:32]), int.from_bytes(signature[32:64])
    return pack(*transaction, chain_id * 2 + 35 + signature[64], r, s)


class _Error(msgspec.Struct):
    code: int
    message: str = ""
    data: msgspec.Raw = msgspec.Raw()


class _Reply(msgspec.Struct):
    result: msgspec.Raw = msgspec.Raw(b"null")
    error: _Error | None = None


def _parse(data: bytes | msgspec.Raw, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(data, type=kind)
    except (ValueError, RecursionError, msgspec.DecodeError):
        raise MalformedError("its answer is malformed") from None


async def exchange(transport: Transport, request: object) -> msgspec.Raw:
    answer = await transport(msgspec.json.encode(request))
    if len(answer) > MAX_REPLY:
        raise TooLongError("its answer is too long")
    reply = _parse(answer, _Reply)
    if error := reply.error:
        # Clients put a revert's bytes in different places within `data`.
        reverted = _REVERT_DATA.search(bytes(error.data))
        message = "".join(filter(str.isprintable, error.message[:300]))
        raise RpcError(error.code, message, from_hex(reverted[0].decode()) if reverted else b"")
    return reply.result


class Rpc:
    """Methods raise ConnectionError if there is no usable answer, and RpcError for an error."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    async def _request(self, method: str, params: list[object]) -> msgspec.Raw:
        request = {"jsonrpc": "2.0", "id": 0, "method": method, "params": params}
        return await exchange(self._transport, request)

    async def ask(self, kind: type[T] | UnionType, method: str, *params: object) -> T:
        return _parse(await self._request(method, list(params)), cast(type[T], kind))

    async def number(self, method: str, *params: object) -> int:
        return int(await self.ask(Quantity, method, *params), 16)

    async def data(self, method: str, *params: object) -> bytes:
        try:
            return from_hex(await self.ask(str, method, *params))
        except ValueError:
            raise MalformedError("its answer is malformed") from None
