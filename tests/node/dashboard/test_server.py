"""The dashboard's port, as programs meet it."""

import asyncio
import logging
import socket
import threading
from contextlib import asynccontextmanager

import aiohttp
import pytest
from prometheus_client.parser import text_string_to_metric_families
from yarl import URL

from fedjury.node.dashboard.pages import Pages
from fedjury.node.dashboard.server import serving_dashboard
from fedjury.node.harness import DIGITS, Site, digit_sites, over_sockets
from fedjury.protocol.errors import FedjuryError


@pytest.fixture
async def client():
    async with aiohttp.ClientSession() as session:
        yield session


@asynccontextmanager
async def serve(federation, site="site-0", setting="auto"):
    async with serving_dashboard(
        federation.homes[site], federation.nodes[site], setting
    ) as address:
        yield URL(address)


async def test_only_its_own_address_opens_it_and_only_to_read(client, caplog):
    caplog.set_level(logging.INFO, "fedjury")
    async with over_sockets([Site()]) as federation, serve(federation) as address:
        assert address.host == "127.0.0.1" and str(address) in caplog.text
        root, port = address.origin(), address.port
        cross_site = {"Sec-Fetch-Site": "cross-site"}
        cases = [
            (200, "GET", address, {}),
            (200, "GET", URL(str(address).rstrip("/")), {}),
            (200, "GET", address, {"Host": "LocalHost:8000"}),
            (200, "GET", address, {"Host": "[::1]:8000"}),
            (200, "GET", address, cross_site | {"Sec-Fetch-Dest": "document"}),
            (403, "GET", root, {}),
            (403, "GET", root / "ledger", {}),
            (403, "GET", root / ("0" * 32) / "ledger", {}),
            (403, "GET", root / "é", {}),
            (403, "GET", address, {"Host": f"rebound.test:{port}"}),
            (403, "GET", root / "metrics", {"Host": "127.0.0.1.rebound.test"}),
            (403, "GET", address, {"Origin": "http://127.0.0.1:1"}),
            (403, "GET", address, {"Origin": "null"}),
            (403, "GET", address, cross_site | {"Sec-Fetch-Dest": "iframe"}),
            (403, "GET", root / "health", {"Sec-Fetch-Site": "same-site"}),
            (405, "POST", address, {}),
            (404, "GET", address / "frame.html", {}),
            (404, "GET", address / "report", {}),
            (404, "GET", address % {"job": "<b>"}, {}),
            (404, "GET", address / "ledger" % {"at": "-1"}, {}),
        ]
        for status, method, url, headers in cases:
            async with client.request(method, url, headers=headers) as response:
                assert response.status == status, (method, url, headers)
                assert ("site-0" in await response.text()) == (status == 200)
                policy = response.headers["Content-Security-Policy"]
                assert "default-src 'none'" in policy and "frame-ancestors 'none'" in policy
                assert "unsafe" not in policy
                assert "Access-Control-Allow-Origin" not in response.headers


async def test_it_keeps_its_address_and_gives_way_when_that_is_taken(client):
    async with over_sockets([Site()]) as federation:
        async with serve(federation) as first, serve(federation) as beside:
            assert beside.port != first.port
            async with client.get(beside) as response:
                assert response.status == 200
        async with serve(federation) as again:
            assert again == first
        (federation.homes["site-0"].keys / "dashboard.json").unlink()
        async with serve(federation) as renewed:
            assert renewed.path != first.path


async def test_a_named_port_is_used_or_refused_and_off_is_off():
    async with over_sockets([Site()]) as federation:
        with socket.create_server(("127.0.0.1", 0)) as taken:
            endpoint = f"127.0.0.1:{taken.getsockname()[1]}"
            with pytest.raises(FedjuryError, match="set `dashboard` to another port"):
                async with serve(federation, setting=endpoint):
                    pass
        async with serve(federation, setting=endpoint) as address:
            assert address.authority == endpoint
        async with serve(federation, setting="off") as address:
            assert not address


async def test_the_daemon_answers_while_a_page_is_being_written(client, monkeypatch):
    entered, release = threading.Event(), threading.Event()

    def slow_page(*_):
        entered.set()
        return "released" if release.wait(30) else "it held up the event loop"

    async def fetch(url):
        async with client.get(url) as response:
            return await response.text()

    monkeypatch.setattr(Pages, "page", slow_page)
    async with over_sockets([Site()]) as federation, serve(federation) as address:
        async with asyncio.TaskGroup() as owner:
            page = owner.create_task(fetch(address))
            await federation.until(entered.is_set)
            assert "ok" in await fetch(address / "health")
            release.set()
        assert page.result() == "released"


async def test_health_follows_the_node_and_gives_reasons_only_with_the_secret(client):
    async def health(base):
        async with client.get(base / "health") as response:
            return response.status, await response.json()

    async with over_sockets([Site()]) as federation, serve(federation) as address:
        node = federation.nodes["site-0"]
        await federation.until(lambda: node.registry.position)
        assert await health(address.origin()) == (200, {"status": "ok"})
        node.diagnostics.trouble("key", "no data")
        assert await health(address) == (200, {"status": "degraded", "reasons": ["no data"]})
        node.halted = "a fork"
        assert await health(address) == (503, {"status": "halted", "reasons": ["a fork"]})
        assert await health(address.origin()) == (503, {"status": "halted"})


async def test_metrics_give_what_the_ledger_seals_only_with_the_secret(client, tmp_path):
    async def scrape(base):
        async with client.get(base / "metrics") as response:
            families = text_string_to_metric_families(await response.text())
        return {(s.name, *sorted(s.labels.values())): s.value for f in families for s in f.samples}

    async with over_sockets(digit_sites(tmp_path, 2)) as federation, serve(federation) as address:
        history = await federation.run(rounds=1, privacy="open", settings=DIGITS)
        public, private = await scrape(address.origin()), await scrape(address)
    job = history.job.id.hex()[:12]
    assert public["fedjury_members",] == 2
    assert public["fedjury_job_rounds_committed", job] == 2
    assert public["fedjury_job_state", *sorted((job, "finished"))] == 1
    accuracy = ("fedjury_model_quality", *sorted((job, "accuracy", "value")))
    assert private[accuracy] == history.rounds[-1].accuracy
    assert accuracy not in public
