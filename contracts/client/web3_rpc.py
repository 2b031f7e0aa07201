"""Where the client meets web3, which carries a member's requests to an external network."""

from typing import Any, cast

import msgspec

from fedjury.contracts.client.rpc import Rpc, exchange
from fedjury.contracts.recursion import recursion_limit_kept
from fedjury.contracts.wire import Transport

with recursion_limit_kept():
    from web3 import AsyncWeb3
    from web3.providers.async_base import AsyncJSONBaseProvider
    from web3.types import RPCEndpoint, RPCResponse


class _Provider(AsyncJSONBaseProvider):
    def __init__(self, transport: Transport) -> None:
        super().__init__()
        self._transport = transport

    async def make_request(self, method: RPCEndpoint, params: Any) -> RPCResponse:
        request = self.form_request(method, params)
        result = await exchange(self._transport, request)
        return cast(RPCResponse, {"jsonrpc": "2.0", "id": request["id"], "result": result})


class Web3Rpc(Rpc):
    """Requests skip web3's middleware and formatters.

    Those cost more than the calls, and would decode a reply before its shape is known.
    """

    def __init__(self, transport: Transport) -> None:
        super().__init__(transport)
        self._web3 = AsyncWeb3(_Provider(transport), middleware=[], modules={})

    async def _request(self, method: str, params: list[object]) -> msgspec.Raw:
        return cast(msgspec.Raw, await self._web3.manager.coro_request(RPCEndpoint(method), params))
