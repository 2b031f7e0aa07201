"""Serves the dashboard from the daemon.

The event loop only takes a snapshot of the node. One thread, with a connection of its own to the
store, reads the rounds and writes the pages.
"""

import asyncio
import hmac
import ipaddress
import os
import re
import socket
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from typing import TypeVar

from aiohttp import web

from fedjury.node.admin.operator import Operator
from fedjury.node.config.endpoints import parse_endpoint
from fedjury.node.config.home import Home, Secret, load, save
from fedjury.node.dashboard import guard, monitoring
from fedjury.node.dashboard.pages import Pages
from fedjury.node.dashboard.snapshot import JobSnapshot, Snapshot, take_snapshot
from fedjury.node.driver.node import Node
from fedjury.node.runtime.diagnostics import explain
from fedjury.node.store.database import Store
from fedjury.protocol.codec import digest
from fedjury.protocol.errors import FedjuryError

T = TypeVar("T")

VIEWS = ("", "sites", "quality", "lineage", "ledger", "job-ledger", "jobs", "report")
PRIVATE_PORTS = range(49_152, 61_000)


@asynccontextmanager
async def serving_dashboard(home: Home, node: Node, setting: str) -> AsyncIterator[str]:
    """Yield the address to open, or "" if `setting` is "off". Raises FedjuryError."""
    if setting == "off":
        yield ""
        return
    secret, log = _secret(home), node.diagnostics.log
    host, port = ("127.0.0.1", 0) if setting == "auto" else parse_endpoint(setting, any_host=True)
    key = digest("dashboard key", secret)[:16].hex()
    with _listen(host, port) if port else _listen_anywhere(host, secret) as listener:
        bound, port = listener.getsockname()[:2]
        dashboard = _Dashboard(home, node, key, host)
        runner = web.ServerRunner(web.Server(dashboard.answer, access_log=None), shutdown_timeout=1)
        await runner.setup()
        try:
            await web.SockSite(runner, listener).start()
            address = f"http://{_as_in_address(host)}:{port}/{key}/"
            log.info("the dashboard is at %s", address)
            if not ipaddress.ip_address(bound).is_loopback:
                log.warning("the dashboard can be reached from other machines, without TLS")
            yield address
        finally:
            await runner.cleanup()
            await dashboard.close()


def _secret(home: Home) -> bytes:
    """Kept, so that a bookmark or an open page outlives a restart."""
    path = home.keys / "dashboard.json"
    if not path.exists():
        save(path, Secret(1, os.urandom(32)))
    return load(path, Secret).secret


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family)
    except OSError as error:
        raise FedjuryError(
            f"cannot serve the dashboard on {host}:{port} ({explain(error)}); "
            'in node.toml, set `dashboard` to another port, "auto" or "off"'
        ) from None


def _listen_anywhere(host: str, secret: bytes) -> socket.socket:
    """On the home's usual port if that is free, else on any."""
    choice = int.from_bytes(digest("dashboard port", secret)) % len(PRIVATE_PORTS)
    with suppress(FedjuryError):
        return _listen(host, PRIVATE_PORTS[choice])
    return _listen(host, 0)


def _as_in_address(host: str) -> str:
    host = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"[{host}]" if ":" in host else host


class _Dashboard:
    def __init__(self, home: Home, node: Node, key: str, host: str) -> None:
        self._home = home
        self._node = node
        self._key = key
        self._host = host
        self._thread = ThreadPoolExecutor(1, "dashboard")
        self._opened: tuple[Store, Pages] | None = None

    async def close(self) -> None:
        await self._off_loop(lambda: self._opened[0].close() if self._opened else None)
        self._thread.shutdown(wait=False)

    async def answer(self, request: web.BaseRequest) -> web.Response:
        try:
            response = await self._route(request)
        except (FedjuryError, OSError) as error:
            response = web.Response(status=500, text=explain(error))
        except Exception as error:
            self._node.diagnostics.bug("serving the dashboard", error)
            response = web.Response(status=500, text="A fault in fedjury; the log has it.")
        response.headers.update(guard.headers())
        return response

    async def _route(self, request: web.BaseRequest) -> web.Response:
        if refusal := guard.refusal(request.headers, self._host):
            return web.Response(status=403, text=refusal)
        if request.method not in ("GET", "HEAD"):
            allowed = {"Allow": "GET, HEAD"}
            return web.Response(status=405, text="The dashboard is read-only.", headers=allowed)
        first, slash, rest = request.rel_url.raw_path[1:].partition("/")
        has_key = hmac.compare_digest(first.encode(errors="replace"), self._key.encode())
        view = rest if has_key else first + slash + rest
        if view == "health":
            return self._health(has_key)
        if view == "metrics":
            return self._metrics(has_key)
        if not has_key:
            text = "The dashboard's address has a secret part. `fedjury status DIR` gives it whole."
            return web.Response(status=403, text=text)
        if not slash:
            return web.Response(status=308, headers={"Location": f"/{self._key}/"})
        return await self._page(view, request.query.get("job"), request.query.get("at", "0"))

    def _snapshot(self) -> Snapshot:
        return take_snapshot(Operator(self._node).status(), self._node.registry)

    def _health(self, has_key: bool) -> web.Response:
        state, reasons = monitoring.health(self._snapshot())
        document = {"status": state, "reasons": reasons} if has_key else {"status": state}
        return web.json_response(document, status=503 if state == "halted" else 200)

    def _metrics(self, has_key: bool) -> web.Response:
        drivers = self._node.jobs.items() if has_key else ()
        verdicts = {id.hex(): driver.last.verdict for id, driver in drivers if driver.last}
        body = monitoring.metrics(self._snapshot(), verdicts)
        return web.Response(body=body, headers={"Content-Type": monitoring.CONTENT_TYPE})

    async def _page(self, view: str, wanted: str | None, at: str) -> web.Response:
        snapshot = self._snapshot()
        job = snapshot.default_job
        if wanted is not None:
            job = next((job for job in snapshot.jobs if job.id == wanted), None)
        lacks_job = job is None and (wanted is not None or view in ("report", "job-ledger"))
        if view not in VIEWS or lacks_job or not re.fullmatch("[0-9]{1,12}", at):
            return web.Response(status=404, text="The dashboard has no such page.")
        html = await self._off_loop(lambda: self._write(snapshot, job, view, int(at)))
        response = web.Response(body=html, content_type="text/html", charset="utf-8")
        if job and view == "report":
            response.headers["Content-Disposition"] = f"attachment; filename={job.id[:12]}.html"
        return response

    async def _off_loop(self, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, work)

    def _write(self, snapshot: Snapshot, job: JobSnapshot | None, view: str, at: int) -> bytes:
        if self._opened is None:
            store = Store(self._home.store)
            self._opened = store, Pages(self._home, store)
        pages = self._opened[1]
        if job and view == "report":
            return pages.report(snapshot, job).encode()
        return pages.page(snapshot, job, view or "overview", at).encode()
