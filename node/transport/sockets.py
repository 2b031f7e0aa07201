"""Websockets under mutual TLS 1.3, pinned to the certificates in the registry."""

import asyncio
import ssl
from collections.abc import AsyncIterator, Collection
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import cached_property
from pathlib import Path

import aiohttp
from aiohttp.helpers import parse_http_date
from yarl import URL

from fedjury.contracts.client import connections
from fedjury.node.config.endpoints import MAX_ENDPOINTS, parse_endpoint
from fedjury.node.config.identity import Identity
from fedjury.node.runtime.diagnostics import explain
from fedjury.node.transport.link import Accept, Link
from fedjury.node.transport.listener import HANDSHAKE_SECONDS, PATH, Listener, bind
from fedjury.node.transport.resolver import Resolver
from fedjury.node.transport.tls import Credential, peer_certificate
from fedjury.node.transport.websocket_link import PROCESS_HEADER, WebSocketLink
from fedjury.node.transport.wire import MAX_FRAME_BYTES
from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.ledger import Profile

UNTRUSTED = "it does not accept this site's certificate"
_IMPOSTOR = "its certificate is not the one that this site knows"


class _ProxyConnector(aiohttp.TCPConnector):
    """aiohttp would expect the peer's certificate of an https:// proxy, and show it this site's."""

    @cached_property
    def _for_proxy(self) -> ssl.SSLContext:
        return ssl.create_default_context()

    def _get_ssl_context(self, req: aiohttp.ClientRequest) -> ssl.SSLContext | None:
        if req.is_ssl() and req.proxy is None:
            return self._for_proxy
        return super()._get_ssl_context(req)


class Sockets:
    def __init__(
        self,
        identity: Identity,
        private: Path,
        listen: str = "",
        proxy: str = "",
        process: str = "",
    ) -> None:
        """`private` is a folder that only this user can read. `process` is the id to go by."""
        self._process = process
        self._private = private
        self._listen = listen
        self._proxy = URL(proxy) if proxy else None
        self._trusted: Collection[bytes] = ()
        self._credentials: list[Credential] = []
        self.present(identity)

    def present(self, identity: Identity, spare: Identity | None = None) -> None:
        """Show this identity from now on. A peer that refuses it is shown the spare.

        While the ledger is replacing one by the other, this site cannot know which is in force.
        """
        former = self._credentials
        self._credentials = [Credential(i, self._private) for i in (identity, spare) if i]
        self.trust(self._trusted)
        for file in {c.file for c in former} - {c.file for c in self._credentials}:
            file.unlink(missing_ok=True)

    def trust(self, certificates: Collection[bytes]) -> None:
        self._trusted = tuple(certificates)
        self._for_callers = self._credentials[0].for_callers(certificates)

    @asynccontextmanager
    async def open(self, accept: Accept) -> AsyncIterator[None]:
        async with AsyncExitStack() as stack:
            resolver = Resolver()
            stack.push_async_callback(resolver.close)
            connector = _ProxyConnector if self._proxy else aiohttp.TCPConnector
            self._session = await stack.enter_async_context(
                aiohttp.ClientSession(
                    connector=connector(limit=0, resolver=resolver),
                    cookie_jar=aiohttp.DummyCookieJar(),
                    middlewares=[_only_upgrade],
                )
            )
            if self._listen:
                door = stack.enter_context(bind(self._listen))
                listener = Listener(lambda: self._for_callers, accept, self._process)
                owner = await stack.enter_async_context(asyncio.TaskGroup())
                stack.callback(owner.create_task(listener.serve(door)).cancel)
            yield

    @asynccontextmanager
    async def dial(self, profile: Profile) -> AsyncIterator[Link]:
        websocket, link = await self._connect(profile)
        try:
            if peer_certificate(websocket.get_extra_info("ssl_object")) != profile.certificate:
                raise ConnectionError(_IMPOSTOR)
            yield link
        finally:
            # A peer that has gone silent would never answer the closing handshake.
            with suppress(TimeoutError):
                async with asyncio.timeout(0.2):
                    await websocket.close()

    async def greet(self, profile: Profile) -> float | None:
        """Shake hands and make no link. Return the peer's time. Raises ConnectionError."""
        reasons = []
        for endpoint in profile.endpoints[:MAX_ENDPOINTS]:
            try:
                parse_endpoint(endpoint)
                async with (
                    asyncio.timeout(HANDSHAKE_SECONDS),
                    self._session.head(
                        f"https://{endpoint}/",
                        ssl=self._credentials[0].for_calling(profile.certificate),
                        proxy=self._proxy,
                        allow_redirects=False,
                        middlewares=(),
                    ) as response,
                ):
                    date = parse_http_date(response.headers.get("Date"))
                    return date.timestamp() if date else None
            except (aiohttp.ClientError, OSError, ValueError, FedjuryError) as error:
                reasons.append(f"{endpoint}: {_reason(error, self._proxy)}")
        raise ConnectionError("; ".join(reasons))

    async def _connect(self, profile: Profile) -> tuple[aiohttp.ClientWebSocketResponse, Link]:
        reasons: dict[str, str] = {}
        for endpoint in profile.endpoints[:MAX_ENDPOINTS]:
            for credential in self._credentials:
                try:
                    parse_endpoint(endpoint)
                    async with asyncio.timeout(HANDSHAKE_SECONDS):
                        websocket = await self._session.ws_connect(
                            f"wss://{endpoint}{PATH}",
                            ssl=credential.for_calling(profile.certificate),
                            proxy=self._proxy,
                            max_msg_size=MAX_FRAME_BYTES,
                            autoping=False,
                            autoclose=False,
                            headers={PROCESS_HEADER: self._process},
                        )
                    response = websocket._response  # aiohttp has no public way to either.
                    if not (response.connection and (transport := response.connection.transport)):
                        raise ConnectionError("the connection broke off")
                    return websocket, WebSocketLink(websocket, transport, response.headers)
                except (aiohttp.ClientError, OSError, ValueError, FedjuryError) as error:
                    reasons[endpoint] = _reason(error, self._proxy)
                if reasons[endpoint] != UNTRUSTED:
                    break
        told = "; ".join(f"{endpoint}: {reason}" for endpoint, reason in reasons.items())
        raise ConnectionError(told or "it lists no endpoint")


async def _only_upgrade(
    request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
) -> aiohttp.ClientResponse:
    """aiohttp would follow a redirect, by which a peer could aim this site at any other server."""
    response = await send(request)
    if response.status != 101:
        response.close()
        raise FedjuryError("it speaks another version of fedjury's protocol")
    return response


def _reason(error: Exception, proxy: URL | None) -> str:
    if fault := connections.connection_fault(error, proxy):
        return fault
    # Some proxies copy a self-signed certificate's form, so it looks like another member's.
    or_proxy = ", or the proxy inspects TLS" if proxy else ""
    match error:
        case aiohttp.ClientConnectorCertificateError() if connections.has_unknown_issuer(error):
            return f"{connections.INSPECTED}; have it pass this address through untouched"
        case aiohttp.ClientConnectorCertificateError():
            return _IMPOSTOR + or_proxy
        case aiohttp.ClientConnectorSSLError():
            return "what answers there does not speak TLS 1.3" + or_proxy
        case aiohttp.ServerDisconnectedError() | aiohttp.ClientOSError():
            return UNTRUSTED
        case TimeoutError():
            return f"no answer in {HANDSHAKE_SECONDS} s"
        case aiohttp.ClientError():
            return f"its answer is malformed ({type(error).__name__})"
    return explain(error)
