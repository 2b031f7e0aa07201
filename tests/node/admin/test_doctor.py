import asyncio
import shutil
import socket
import time
from types import SimpleNamespace

import pytest

from fedjury.node.admin.founding import found
from fedjury.node.config.endpoints import free_loopback_endpoints, parse_endpoint
from fedjury.node.config.home import save
from fedjury.node.config.identity import Identity
from fedjury.node.maintenance.doctor import Doctor, repair
from fedjury.node.store.history import read_registry
from fedjury.protocol.errors import FedjuryError
from tests.node.admin.homes import eventually
from tests.node.audit.runs import fedjury, flipped, model_file, sql


async def ailments(home):
    checks = await Doctor(home).examine()
    return {check.subject: check.detail for check in checks if check.state != "ok"}


def flip(path, at):
    path.write_bytes(flipped(path.read_bytes(), at))


async def test_a_sound_site_is_well_and_each_fault_of_the_network_is_named(homes, monkeypatch):
    await homes.federate("b")
    await homes.join("c", await homes.invite(), listens=False)
    await homes.start("c")
    await homes.linked("a", "b", "c")
    made = homes.node("a").peers.links_made.copy()
    for name in "abc":
        assert await ailments(homes[name]) == {}
    assert homes.node("a").peers.links_made == made

    with monkeypatch.context() as patch:
        late = SimpleNamespace(time=lambda: time.time() - 3600)
        patch.setattr("fedjury.node.maintenance.network.time", late)
        assert "60 minutes behind" in (await ailments(homes["b"]))["clock"]

    await homes.stop("b", "c")
    await eventually(lambda: not homes.status("a").linked)
    found = await ailments(homes["a"])
    assert "nothing accepts connections" in found["member b"] and "not called" in found["member c"]
    with socket.create_server(parse_endpoint(homes["b"].config().listen)):
        assert "already in use" in (await ailments(homes["b"]))["port"]
    homes.edit("c", proxy=f"http://user:secret@{free_loopback_endpoints(1)[0]}")
    found = await ailments(homes["c"])
    assert "cannot reach" in found["proxy"] and "proxy" in found["member a"]
    assert "secret" not in str(found)
    save(homes["b"].identity_file, Identity.from_seed(b"an old backup's"))
    found = await ailments(homes["b"])
    assert "not those that the ledger lists" in found["keys"]
    assert "does not accept this site's certificate" in found["member a"]


async def test_a_lost_host_is_named_with_the_remedy(homes, impatient):
    await homes.federate("b", "c")
    await homes.stop("a", "c")
    await eventually(lambda: homes.status("b").troubles)
    running, stopped = await ailments(homes["b"]), await ailments(homes["c"])
    for said in (homes.status("b").troubles[0], running["daemon"], stopped["member a"]):
        assert "a hosts the ledger" in said and "`fedjury move DIR --to NAME`" in said
    await homes.stop("b")
    assert "fedjury move" not in (await ailments(homes["c"]))["member b"]


async def test_damaged_files_are_named_and_fetched_again(homes):
    await homes.federate("b", "c")
    job = await homes.submit(rounds=2)
    model, home = await homes.finish(job), homes["b"]
    flip(model_file(home.folder, model), 999)
    model_file(home.folder, job.model).unlink()
    failed = [c for c in await Doctor(home).examine() if c.state != "ok"]
    assert [(c.subject, c.state) for c in failed] == [("models", "failed"), ("models", "warning")]
    assert await repair(home) == ["Fetched 2 models again."]
    assert await ailments(home) == {}

    entries = homes.node("a").registry.position
    for name, path, table, column in (
        ("b", home.mirror, "entries", "entry"),
        ("a", homes["a"].chain, "blocks", "block"),
    ):
        ((row,),) = sql(path, f"SELECT {column} FROM {table} WHERE rowid = 9")
        sql(path, f"UPDATE {table} SET {column} = ? WHERE rowid = 9", flipped(row, len(row) - 2))
        with pytest.raises(FedjuryError, match="stop the daemon"):
            await repair(homes[name])
        await homes.stop(name)
        assert f"{path} is damaged" in str(await ailments(homes[name]))
        if table == "entries":
            with pytest.raises(FedjuryError, match=r"ledger\.sqlite is damaged.*doctor --repair"):
                await homes.start(name)
        await repair(homes[name])
        await homes.start(name)
    await eventually(lambda: homes.node("b").registry.position >= entries)
    await homes.run()
    assert await ailments(home) == await ailments(homes["a"]) == {}

    await homes.stop("b")
    home.mirror.write_bytes(b"\xff" * 8192)
    with pytest.raises(FedjuryError, match=r"ledger\.sqlite is damaged.*doctor --repair"):
        read_registry(home)
    home.store.write_bytes(b"\xff" * 8192)
    flip(next((home.folder / "worker/versions").iterdir()), -9)
    assert (await ailments(home)).keys() == {"daemon", "ledger", "store", "data versions"}


def test_faults_of_the_machine_are_all_named_at_once(homes, monkeypatch, capsys, tmp_path):
    home = homes["a"]
    asyncio.run(found(home, "a", homes.config()))
    assert fedjury(capsys, "doctor", home.folder).code == 0
    (tmp_path / "mount").mkdir()
    homes.edit("a", device="cuda:99", data={"gone": "nowhere.csv", "empty": "../mount"})
    mounts = [("/", "ext4"), (str(tmp_path), "nfs4"), (f"{home.folder}-other", "xfs")]
    listed = [SimpleNamespace(mountpoint=place, fstype=kind) for place, kind in mounts]
    monkeypatch.setattr("psutil.disk_partitions", lambda all: listed)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=2**20))
    ran = fedjury(capsys, "doctor", home.folder, "--json")
    states = {check["subject"]: check["state"] for check in ran.json["checks"]}
    failed = {subject for subject, state in states.items() if state == "failed"}
    assert (ran.code, failed) == (3, {"file system", "device", "data gone", "data empty"})
    assert states["disk"] == "warning"
