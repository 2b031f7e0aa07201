import json
import shutil

import pytest

from fedjury.contracts.blocks import Header
from fedjury.node.audit import access
from fedjury.node.audit.bundle import MANIFEST
from fedjury.node.audit.collect import collect_as_member
from fedjury.node.audit.jobs import audit
from fedjury.node.audit.session import Options
from fedjury.protocol.errors import FedjuryError
from tests.node.audit.runs import OFFLINE, fedjury, flipped, model_file, named, sql


def block_hash(run, number=10**9):
    """From another site's copy than the one that the bundle is made of."""
    query = "SELECT header FROM blocks WHERE number <= ? ORDER BY number DESC LIMIT 1"
    return Header.decode(sql(run.folder / "site-3" / "ledger.sqlite", query, number)[0][0]).hash


@pytest.fixture
async def bundle(home, tmp_path):
    assert (await collect_as_member(home.folder, tmp_path / "bundle", OFFLINE)).passed
    shutil.rmtree(home.folder)
    return tmp_path / "bundle"


def test_a_members_bundle_is_audited_and_traced_by_the_commands(finished, home, tmp_path, capsys):
    out, last = tmp_path / "bundle", finished.history.final_test.commit.entry.block
    printed = fedjury(capsys, "block", finished.folder / "site-3", last).out.strip()
    anchor = fedjury(capsys, "block", finished.folder / "site-3").out.strip()
    assert (printed, anchor) == (block_hash(finished, last).hex(), block_hash(finished).hex())
    assert fedjury(capsys, "collect", home.folder, out, "--offline", "--json").json["passed"]
    assert {path.name for path in out.iterdir()} == {
        MANIFEST,
        "ledger.sqlite",
        "store.sqlite",
        "models",
    }
    assert out.stat().st_mode & 0o077 == 0
    ran = fedjury(capsys, "audit", out, "--block", f"0x{anchor.upper()}", "--json")
    assert (ran.code, ran.json["jobs"][0]["updates"]) == (0, 20)
    assert fedjury(capsys, "trace", out, "--block", anchor, "--json").json["round"] == 4
    assert "already exists" in fedjury(capsys, "collect", home.folder, out, "--offline").err


async def test_a_bundle_holds_none_of_its_collectors_secrets(finished, home, tmp_path):
    identity = home.identity()
    await collect_as_member(home.folder, tmp_path / "bundle", OFFLINE)
    files = (path for path in (tmp_path / "bundle").rglob("*") if path.is_file())
    content = b"".join(path.read_bytes() for path in files)
    for secret in (identity.signing, identity.tls, identity.sealing, home.worker_setup().salt):
        assert secret not in content


async def test_a_bundle_is_not_believed_without_an_anchor(bundle):
    with pytest.raises(FedjuryError, match="--block"):
        await audit(bundle, Options())


async def test_a_bundle_of_another_history_fails(bundle):
    result = await audit(bundle, Options(block=bytes(32)))
    assert named(result) == [("missing", "chain block", None, "")]


async def test_an_anchor_from_before_the_jobs_end_does_not_vouch_for_the_rest(finished, bundle):
    early = finished.history.rounds[0].commit.entry.block
    result = await audit(bundle, Options(block=block_hash(finished, early)))
    assert not result.passed
    assert f"after block {early}" in result.unchecked[0].what


async def test_a_bundle_whose_last_rounds_were_cut_off_fails(finished, bundle):
    certificate = finished.history.rounds[2].close
    sql(bundle / "ledger.sqlite", "DELETE FROM blocks WHERE number >= ?", certificate.entry.block)
    sql(bundle / "ledger.sqlite", "DELETE FROM entries WHERE position >= ?", certificate.position)
    sql(bundle / "store.sqlite", "DELETE FROM outcomes WHERE round >= 3")
    assert (await audit(bundle, Options(block=block_hash(finished)))).exit_code == 4


async def test_damage_to_a_bundle_is_the_bundles(finished, bundle):
    damaged = model_file(bundle, finished.record(1).sources["site-0"].model)
    damaged.write_bytes(flipped(damaged.read_bytes(), -1))
    model_file(bundle, finished.record(2).sources["site-2"].model).unlink()
    result = await audit(bundle, Options(block=block_hash(finished)))
    assert named(result) == [("altered", "update", 1, "site-0"), ("missing", "update", 2, "site-2")]
    assert {finding.answerable for finding in result.findings} == {("the bundle",)}


async def test_a_store_whose_table_never_ends_is_not_read(finished, bundle):
    endless = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT i AS rowid"
    sql(bundle / "store.sqlite", "DROP TABLE outcomes")
    sql(bundle / "store.sqlite", f"CREATE VIEW outcomes AS {endless}, i AS job, i AS round FROM n")
    result = await audit(bundle, Options(block=block_hash(finished)))
    assert named(result) == [("altered", "store", None, "")]


async def test_a_bundle_from_a_newer_release_is_refused(finished, bundle):
    manifest = json.loads((bundle / MANIFEST).read_text())
    (bundle / MANIFEST).write_text(json.dumps(manifest | {"format": 2, "more": 1}))
    with pytest.raises(FedjuryError, match="newer fedjury"):
        await audit(bundle, Options(block=block_hash(finished)))


def test_an_auditor_keeps_its_keys_and_its_request_survives_mail(tmp_path, capsys):
    token = fedjury(capsys, "auditor", tmp_path / "office", "--name", "board").out.strip()
    assert fedjury(capsys, "auditor", tmp_path / "office").out.strip() == token
    assert (tmp_path / "office" / "auditor.json").stat().st_mode & 0o077 == 0
    assert (
        access.from_token(access.AuditRequest, f" {token[:70]}\r\n{token[70:]}\n").name == "board"
    )
    for broken in (token[:-8], token.replace("request", "pass"), "é"):
        assert "no whole request" in fedjury(capsys, "grant", tmp_path, broken).err


def test_an_auditor_cannot_pose_as_a_member(home, tmp_path, capsys):
    token = fedjury(capsys, "auditor", tmp_path / "office", "--name", "site-2").out
    assert "a member's name" in fedjury(capsys, "grant", home.folder, token).err
