"""External ledgers, and daemon processes that meet a ledger that contradicts itself."""

import asyncio
import logging
import shutil
import stat
from base64 import b64encode
from contextlib import asynccontextmanager
from functools import partial

import aiohttp
import pytest
from aiohttp import web

from fedjury.contracts.embedded.host import EmbeddedChain
from fedjury.contracts.embedded.methods import Methods
from fedjury.node.admin.commands import MakeInvitation, ReplaceKeys
from fedjury.node.admin.founding import found, join
from fedjury.node.admin.tokens import Invitation
from fedjury.node.cli.status import describe
from fedjury.node.config.endpoints import free_loopback_endpoints
from fedjury.node.config.settings import Access
from fedjury.protocol.codec import encode
from fedjury.protocol.errors import FedjuryError
from fedjury.scripts.drills.sites import DrillSite, supervised, until
from tests.contracts.networks import anvil
from tests.node.admin.homes import eventually

SECRET = "open-sesame"


async def rpc(url, method, *params):
    request = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
    async with aiohttp.ClientSession() as session, session.post(url, json=request) as response:
        return (await response.json())["result"]


@asynccontextmanager
async def guarded(url):
    """The same ledger, for those with the password or the token."""
    accepted = (f"Bearer {SECRET}", "Basic " + b64encode(f"site:{SECRET}".encode()).decode())

    async def forward(request):
        if request.headers.get("Authorization") not in accepted:
            return web.Response(status=401)
        async with session.post(url, json=await request.json()) as response:
            return web.json_response(await response.json())

    runner, (endpoint,) = web.ServerRunner(web.Server(forward)), free_loopback_endpoints(1)
    await runner.setup()
    async with aiohttp.ClientSession() as session:
        await web.TCPSite(runner, *endpoint.split(":")).start()
        try:
            yield endpoint
        finally:
            await runner.cleanup()


async def found_on(homes, url, access):
    """Where gas costs, the first attempt names the account that needs coins."""
    with pytest.raises(FedjuryError, match="send coins to") as refusal:
        await found(homes["a"], "a", homes.config(), access)
    account = "0x" + homes["a"].identity().signer.address.hex()
    assert account in str(refusal.value)
    await rpc(url, "anvil_setBalance", account, hex(10**24))
    await found(homes["a"], "a", homes.config(), access)


async def test_a_job_runs_on_an_external_ledger_whose_credentials_stay_at_home(
    homes, tmp_path, caplog, impatient
):
    caplog.set_level(logging.INFO, "fedjury")
    with anvil(tmp_path, bytes(20)) as url:
        async with guarded(url) as endpoint:
            await found_on(homes, url, Access(1, f"http://site:{SECRET}@{endpoint}"))
            await homes.start("a")
            invitation = await homes.invite()
            assert SECRET.encode() not in encode(invitation)
            for access, complaint in (
                (None, "give its URL with --ledger"),
                (Access(1, f"http://{endpoint}", "wrong"), "refuses this site's credentials"),
            ):
                with pytest.raises(FedjuryError, match=complaint):
                    await join(homes["b"], invitation, "b", homes.config(), access)
            access = Access(1, f"http://{endpoint}", SECRET)
            await join(homes["b"], invitation, "b", homes.config(listens=False), access)
            await homes.start("b")
            await homes.ask("b", ReplaceKeys(), bytes)
            assert homes.trainers(await homes.run(), 1) == {"a", "b"}
        await eventually(lambda: "ledger is unavailable" in " ".join(homes.status("a").troubles))
    assert SECRET not in caplog.text + repr(homes.status("a"))
    for name in "ab":
        files = (file for file in homes[name].folder.rglob("*") if file.is_file())
        assert [f for f in files if SECRET.encode() in f.read_bytes()] == [homes[name].access_file]
        assert stat.S_IMODE(homes[name].access_file.stat().st_mode) == 0o600


def daemon(homes, name):
    homes.edit(name, data={}, dashboard="off")
    return DrillSite(homes[name].folder)


def halt_of(site):
    """The daemon stays up, says why it has halted, and takes no more commands."""
    halted = until(lambda: site.status().halted, "the daemon to halt", 90)
    assert f"Halted: {halted}" in "\n".join(describe(site.status(), ""))
    assert halted in site.log.read_text()
    with pytest.raises(FedjuryError, match=halted[:20]):
        site.ask(MakeInvitation(), str)
    return halted


async def test_a_daemon_notices_a_reorganisation(homes, tmp_path):
    with anvil(tmp_path, bytes(20)) as url:
        await found_on(homes, url, Access(1, url))
        site = daemon(homes, "a")
        with supervised([site]):
            token = await asyncio.to_thread(site.ask, MakeInvitation(), str)
            assert Invitation.from_token(token).ledger == url
            await rpc(url, "anvil_reorg", 1, [])
            await rpc(url, "anvil_mine", hex(200))
            assert "reorganised" in await asyncio.to_thread(halt_of, site)


async def rewind(homes, backup):
    await homes.stop("a")
    shutil.rmtree(homes["a"].folder)
    shutil.copytree(backup, homes["a"].folder)


@pytest.fixture
def rash_host(monkeypatch):
    """An honest host would wait for the members to show what it has lost."""
    monkeypatch.setattr(EmbeddedChain, "open", partial(EmbeddedChain.open, sync_timeout=0))
    monkeypatch.setattr(Methods, "stop_waiting", Methods._confirm)


async def test_a_daemon_notices_that_the_host_has_rewritten_the_chain(homes, tmp_path, rash_host):
    await homes.federate("b")
    await homes.stop("a")
    shutil.copytree(homes["a"].folder, tmp_path / "backup")
    await homes.start("a")
    await homes.invite(name="first")
    await eventually(lambda: homes.node("b").registry.invitations)
    await homes.stop("b")
    await rewind(homes, tmp_path / "backup")
    await homes.start("a")
    await homes.invite(name="second")
    site = daemon(homes, "b")
    with supervised([site]):
        assert "sealed two histories" in await asyncio.to_thread(halt_of, site)


async def test_a_daemon_notices_from_a_peer_that_the_host_has_forked_the_chain(
    homes, tmp_path, rash_host
):
    await homes.federate("b", "c", consents=False)
    job = await homes.submit()
    await eventually(lambda: homes.job_status("b", job) and homes.job_status("c", job))
    await homes.stop("a", "b", "c")
    shutil.copytree(homes["a"].folder, tmp_path / "backup")
    for name in "bc":
        await homes.start("a", name)
        await homes.invite(name=f"shown to {name}")
        await eventually(lambda name=name: homes.node(name).registry.invitations)
        await homes.stop(name)
        await rewind(homes, tmp_path / "backup")
    await homes.start("c")
    site = daemon(homes, "b")
    with supervised([site]):
        assert "sealed two histories" in await asyncio.to_thread(halt_of, site)
        await eventually(lambda: "sealed two histories" in homes.status("c").halted)
