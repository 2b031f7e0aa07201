import asyncio
import random
import shutil
import zipfile

import pytest

from fedjury.node.admin.commands import CancelJob
from fedjury.node.admin.founding import found
from fedjury.node.admin.motions import Ballot
from fedjury.node.audit.jobs import audit
from fedjury.node.audit.session import Options
from fedjury.node.config.home import Home
from fedjury.node.maintenance.backup import back_up, restore
from fedjury.protocol.errors import FedjuryError
from tests.node.admin.homes import eventually
from tests.node.audit.runs import fedjury, flipped
from tests.node.privacy.test_policy import JOB


def contents(folder):
    paths = (p for p in folder.rglob("*") if p.is_file() and ".sqlite" not in p.name)
    return {
        p.relative_to(folder): p.read_bytes() for p in paths if p.suffix not in (".lock", ".mark")
    }


@pytest.fixture
async def home(homes):
    await found(homes["a"], "a", homes.config())
    return homes["a"]


async def test_a_home_backed_up_in_mid_job_comes_back_and_passes_its_audit(homes, tmp_path):
    await homes.federate("b", "c")
    job = await homes.submit(rounds=4)
    await eventually(lambda: homes.node("b").store.last_outcome(job.id))
    await asyncio.to_thread(back_up, homes["b"], tmp_path / "b.zip")
    model = await homes.finish(job)
    await homes.stop("b")
    shutil.rmtree(homes["b"].folder)
    restore(tmp_path / "b.zip", homes["b"].folder)
    await homes.start("b")
    assert await homes.finish(job) == model
    result = await audit(homes["b"].folder, Options(), data=False)
    assert (result.jobs[0].verdicts, result.findings, result.unchecked) == (5, (), ())


async def test_cancelling_frees_nothing_of_what_a_restored_home_had_reserved(homes, tmp_path):
    await homes.federate("b")
    await homes.join("c", await homes.invite())
    await homes.linked("a", "b")
    await eventually(lambda: len(homes.node("a").registry.members) == 3)
    job = await homes.submit(**JOB | {"privacy": "private", "epsilon": 3})
    await eventually(lambda: homes.node("b").store.has_consent(job.id))
    await asyncio.to_thread(back_up, homes["b"], tmp_path / "b.zip")
    await homes.ask("a", CancelJob(), Ballot)

    async def spent():
        jobs = homes.node("b").registry.jobs
        await eventually(lambda: job.id in jobs and jobs[job.id].state == "cancelled")
        return homes.node("b").account.statement().epsilon

    assert await spent() == 0
    await homes.stop("b")
    shutil.rmtree(homes["b"].folder)
    restore(tmp_path / "b.zip", homes["b"].folder)
    await homes.start("b")
    assert 2.5 < await spent() <= 3


def test_a_backup_is_private_follows_links_and_leaves_out_the_data(home, homes, tmp_path, capsys):
    (tmp_path / "big disk").mkdir()
    (tmp_path / "big disk" / "model").write_text("weights")
    (tmp_path / "big disk" / "loop").symlink_to(home.folder)
    shutil.rmtree(home.models, ignore_errors=True)
    home.models.symlink_to(tmp_path / "big disk")
    for name in ("patients.csv", "audit-rules.py", "control.json"):
        (home.folder / name).write_text(name)
    homes.edit("a", data={"main": "patients.csv"})
    out, new = tmp_path / "sub" / "a.zip", Home(tmp_path / "new")
    assert fedjury(capsys, "backup", home.folder, out, "--json").json["member"] == "a"
    assert fedjury(capsys, "restore", new.folder, out).code == 0
    assert new.identity() == home.identity()
    extra = {str(path) for path in contents(new.folder) if path.parts[0] != "keys"}
    assert extra == {"node.toml", "membership.json", "audit-rules.py", "models/model"}
    assert not any(path.stat().st_mode & 0o077 for path in (out, new.keys, new.identity_file))
    assert "already exists" in fedjury(capsys, "backup", home.folder, out).err
    assert "not empty" in fedjury(capsys, "restore", new.folder, out).err
    assert "lost with the home" in fedjury(capsys, "backup", home.folder, home.keys / "x").err


def test_a_damaged_backup_gives_the_true_home_or_none(home, tmp_path):
    back_up(home, out := tmp_path / "a.zip")
    sound, chance, refused = out.read_bytes(), random.Random(0), 0
    index = zipfile.ZipFile(out).start_dir
    places = [*chance.sample(range(index), 10), *chance.sample(range(index, len(sound)), 150)]
    for damaged in (b"", sound[:-30], *(flipped(sound, place) for place in places)):
        out.write_bytes(damaged)
        try:
            restore(out, tmp_path / "new")
        except FedjuryError as error:
            assert "is damaged" in str(error)
            refused += 1
        else:
            assert contents(tmp_path / "new") == contents(home.folder)
            shutil.rmtree(tmp_path / "new")
        assert not list(tmp_path.glob("new*"))
    assert refused > 50


def test_a_damaged_database_is_not_passed_off_as_a_backup(home, tmp_path):
    with home.chain.open("r+b") as file:
        file.seek(8192)
        file.write(b"\xff" * 4096)
    with pytest.raises(FedjuryError, match=r"chain\.sqlite.*fedjury doctor"):
        back_up(home, tmp_path / "out" / "a.zip")
    assert not list((tmp_path / "out").iterdir())
