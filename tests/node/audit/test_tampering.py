"""Each kind of artifact is altered or removed in turn, in a copy of one site's home."""

import random
import shutil
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace

from fedjury.contracts.blocks import Block, Header
from fedjury.contracts.history import FraudProof
from fedjury.contracts.mirror import read_entries
from fedjury.node.audit.jobs import audit
from fedjury.node.config.home import Home, Secret, load
from fedjury.node.store.database import Fault, Outcome, Store
from fedjury.protocol.codec import decode, encode
from fedjury.protocol.crypto.keys import Signer
from fedjury.protocol.crypto.sealing import key_needed
from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.ledger import Entry
from fedjury.protocol.messages import Commitment, Envelope, Report, sign
from tests.node.audit.runs import OFFLINE, fedjury, flipped, model_file, named, sql

ME = "site-1"


def flip_file(path):
    path.write_bytes(flipped(path.read_bytes(), -1))


def rewrite(path, table, column, key, value, change):
    """Change one stored value, or with no `change` delete its row."""
    ((old,),) = sql(path, f"SELECT {column} FROM {table} WHERE {key} = ?", value)
    if change:
        sql(path, f"UPDATE {table} SET {column} = ? WHERE {key} = ?", change(old), value)
    else:
        sql(path, f"DELETE FROM {table} WHERE {key} = ?", value)


def as_value(kind, change):
    return lambda stored: encode(change(decode(kind, stored)))


def update(change):
    return lambda home, run: change(model_file(home.folder, run.record(2).sources["site-3"].model))


def global_model(change):
    return lambda home, run: change(model_file(home.folder, run.record(3).model))


def starting_model(change):
    return lambda home, run: change(model_file(home.folder, run.history.job.model))


def report(change):
    def tamper(home, run):
        rewrite(home.store, "letters", "envelope", "id", run.record(2).reports["site-2"], change)

    return tamper


def one_more_correct(envelope):
    said = decode(Report, envelope.body)
    first = replace(said.tallies[0], sums=(said.tallies[0].sums[0] + 1, *said.tallies[0].sums[1:]))
    return replace(envelope, body=encode(replace(said, tallies=(first, *said.tallies[1:]))))


def other_signature(envelope):
    return replace(envelope, signature=flipped(envelope.signature, 40))


def outcome(change):
    return lambda home, run: rewrite(home.store, "outcomes", "body", "round", 3, change)


def other_model(outcome):
    return replace(outcome, record=replace(outcome.record, model=bytes(32)))


def more_credit(outcome):
    return replace(outcome, verdict=replace(outcome.verdict, credits={ME: 10**6}))


def key(change):
    """That of site-2, which led round 3."""

    def tamper(home, run):
        wanted = key_needed(run.history.rounds[2].commit.settle.sealed)
        rewrite(home.store, "keys", "key", "fingerprint", wanted, change)

    return tamper


def block(change):
    def tamper(home, run):
        number = run.history.rounds[2].commit.entry.block
        rewrite(home.mirror, "blocks", "block", "number", number, change)

    return tamper


def other_transaction(block):
    return replace(block, transaction=flipped(block.transaction, 200))


def other_seal(block):
    return replace(block, header=flipped(block.header, -60))


def sealed_record(home, run):
    certificate = run.history.rounds[2].commit
    event = replace(certificate.settle, sealed=flipped(certificate.settle.sealed, 50))
    change = as_value(Entry, lambda entry: replace(entry, event=event))
    rewrite(home.mirror, "entries", "entry", "position", certificate.position, change)


def job(home, run):
    body = encode(replace(run.history.job, rounds=9))
    sql(home.store, "UPDATE jobs SET body = ?", body)


def data(change):
    def tamper(home, run):
        path = home.config().data["main"]
        with np.load(path) as arrays:
            x, y = arrays["x"], arrays["y"]
        np.savez(path, **dict(zip("xy", change(x, y), strict=True)))

    return tamper


def relabel(x, y):
    y[7] = (y[7] + 1) % 10
    return x, y


def version(change):
    root = lambda run: run.record(1).sources[ME].data.root.hex()  # noqa: E731
    return lambda home, run: change(home.folder / "worker" / "versions" / root(run))


ALTERED = {
    "an update": (update(flip_file), "update", 2, "site-3"),
    "a global model": (global_model(flip_file), "global model", 3, "site-2"),
    "the starting model": (starting_model(flip_file), "global model", 0, "site-0"),
    "a report": (report(as_value(Envelope, one_more_correct)), "report", 2, "site-2"),
    "a report's signature": (report(as_value(Envelope, other_signature)), "report", 2, "site-2"),
    "a report, to text": (report(lambda old: "text"), "report", 2, "site-2"),
    "a round's record": (outcome(as_value(Outcome, other_model)), "record", 3, "site-2"),
    "a round's record on the ledger": (sealed_record, "chain block", 3, "site-2"),
    "a verdict": (outcome(as_value(Outcome, more_credit)), "verdict", 3, "site-2"),
    "a key": (key(lambda old: flipped(old, 5)), "key", 3, "site-2"),
    "a chain block": (block(as_value(Block, other_transaction)), "chain block", 3, "site-2"),
    "a block's seal": (block(as_value(Block, other_seal)), "chain block", 3, "site-2"),
    "the job": (job, "job", 0, "site-0"),
    "an example": (data(relabel), "example", 4, ME),
    "a data version": (version(flip_file), "data version", 1, ME),
}
MISSING = {
    "an update": (update(Path.unlink), "update", 2, "site-3"),
    "a global model": (global_model(Path.unlink), "global model", 3, "site-2"),
    "a report": (report(None), "report", 2, "site-2"),
    "a round's record": (outcome(None), "record", 3, "site-2"),
    "a key": (key(None), "key", 3, "site-2"),
    "a chain block": (block(None), "chain block", 3, "site-2"),
    "an example": (data(lambda x, y: (x[1:], y[1:])), "example", 4, ME),
    "a data version": (version(Path.unlink), "data version", 1, ME),
}


@pytest.mark.parametrize("site", ["site-0", "site-4"])
async def test_an_untouched_run_passes(finished, site):
    result = await audit(finished.folder / site, OFFLINE)
    assert (result.findings, result.unchecked, result.exit_code) == ((), (), 0)
    (job,) = result.jobs
    assert (job.verdicts, job.global_models, job.updates, job.provenance) == (5, 5, 20, 20)
    assert job.model == finished.history.model


@pytest.mark.parametrize("what", ALTERED)
async def test_what_is_altered_is_named_and_nothing_else(finished, home, what):
    tamper, *name = ALTERED[what]
    tamper(home, finished)
    result = await audit(home.folder, OFFLINE)
    assert named(result) == [("altered", *name)]
    assert result.findings[0].answerable == (ME,)
    assert result.exit_code == 3


@pytest.mark.parametrize("what", MISSING)
async def test_what_is_removed_is_missing_and_not_altered(finished, home, what):
    tamper, *name = MISSING[what]
    tamper(home, finished)
    result = await audit(home.folder, OFFLINE)
    assert named(result) == [("missing", *name)]
    duty = finished.record(2).keepers_of("site-3") if what == "an update" else [ME]
    assert result.findings[0].answerable == ((ME,) if ME in duty else (*duty, "site-3"))
    assert result.exit_code == 4


async def test_no_damage_hides_another(finished, home):
    chosen = ["an update", "a global model", "a report", "a key", "a chain block", "an example"]
    for what in chosen:
        ALTERED[what][0](home, finished)
    result = await audit(home.folder, OFFLINE)
    assert sorted(named(result)) == sorted(("altered", *ALTERED[what][1:]) for what in chosen)


@pytest.mark.parametrize(
    ("what", "unchecked"), [("a report", {2}), ("an update", {2}), ("a global model", set())]
)
async def test_the_rounds_behind_damage_are_still_recomputed(finished, home, what, unchecked):
    ALTERED[what][0](home, finished)
    result = await audit(home.folder, OFFLINE, data=False)
    assert {step.round for step in result.unchecked} == unchecked
    assert result.jobs[0].verdicts + result.jobs[0].global_models == 10 - len(unchecked)


async def test_an_altered_example_is_named_by_its_place(finished, home):
    data(relabel)(home, finished)
    assert (await audit(home.folder, OFFLINE)).findings[0].name.endswith("site-1.npz, x[7]")


async def test_data_that_was_only_added_to_and_shuffled_passes(finished, home):
    data(lambda x, y: (np.vstack([x[::-1], x[:1] / 2]), np.append(y[::-1], 0)))(home, finished)
    result = await audit(home.folder, OFFLINE)
    assert result.passed
    assert "and 1 more" in result.notes[0]


async def test_a_ledger_cut_short_is_missing(finished, home):
    certificate = finished.history.rounds[2].close
    sql(home.mirror, "DELETE FROM blocks WHERE number >= ?", certificate.entry.block)
    sql(home.mirror, "DELETE FROM entries WHERE position >= ?", certificate.position)
    result = await audit(home.folder, OFFLINE, data=False)
    assert named(result) == [("missing", "chain block", 3, "")]


async def test_a_block_that_is_gone_whole_blames_no_trainer_and_hides_no_round(finished, home):
    number = finished.history.job_entry.provenance["site-3", 1].block
    (position,) = [n for n, e in enumerate(read_entries(home.mirror), 1) if e.block == number]
    sql(home.mirror, "DELETE FROM blocks WHERE number = ?", number)
    sql(home.mirror, "DELETE FROM entries WHERE position = ?", position)
    result = await audit(home.folder, OFFLINE, data=False)
    assert [(f.kind, f.name, f.answerable) for f in result.findings] == [
        ("missing", str(number), (ME,))
    ]
    assert result.jobs[0].verdicts == 5


async def test_a_record_forged_in_block_and_entry_alike_blames_no_witness(finished, home):
    sealed_record(home, finished)
    ALTERED["a chain block"][0](home, finished)
    result = await audit(home.folder, OFFLINE, data=False)
    assert named(result) == [("altered", "chain block", 3, "site-2")]
    assert result.jobs[0].rounds == 2
    assert result.unchecked


async def test_without_the_keys_the_ledger_yields_nothing(finished, home):
    sql(home.store, "DELETE FROM keys")
    sql(home.store, "DELETE FROM jobs")
    result = await audit(home.folder, OFFLINE)
    assert named(result) == [("missing", "key", 0, "site-0")]
    assert (result.jobs[0].model, result.jobs[0].verdicts, result.jobs[0].name) == (None, 0, "")

    records = [round.record for round in finished.history.rounds]
    sources = [source for record in records for source in record.sources.values()]
    secrets = [finished.history.job.model, *(s.data.root for s in sources)]
    secrets += [x.model for x in (*records, *sources)] + [record.verdict for record in records]
    secrets += [
        key for (key,) in sql(finished.folder / ME / "store.sqlite", "SELECT key FROM keys")
    ]
    ledger = b"".join(block for (block,) in sql(home.mirror, "SELECT block FROM blocks"))
    assert finished.history.job.id in ledger
    assert not [s for s in secrets if s[:8] in ledger or s.hex()[:16].encode() in ledger]
    assert b"accuracy" not in ledger


def wrecked(whole, chance):
    page = 4096 * chance.randrange(len(whole) // 4096)
    match chance.randrange(3):
        case 0:
            return whole[: chance.randrange(len(whole))]
        case 1:
            return whole[:page] + chance.randbytes(4096) + whole[page + 4096 :]
    for _ in range(20):
        whole = flipped(whole, chance.randrange(len(whole)))
    return whole


@pytest.mark.parametrize("file", ["store.sqlite", "ledger.sqlite"])
async def test_a_wrecked_database_gives_findings_or_one_sentence(home, file):
    path, noticed = home.folder / file, 0
    sql(path, "PRAGMA journal_mode = DELETE")
    whole = path.read_bytes()
    for seed in range(9):
        path.write_bytes(wrecked(whole, random.Random(seed)))
        try:
            result = await audit(home.folder, OFFLINE, data=False)
        except FedjuryError as error:
            assert file in str(error)
            noticed += 1
            continue
        assert all(finding.kind != "false" for finding in result.findings)
        noticed += not result.passed
    assert noticed >= 6  # A page that the audit has no use for may be hit.


def test_the_command_names_each_finding_and_exits_by_its_kind(finished, home, capsys):
    assert "The audit passed." in fedjury(capsys, "audit", home.folder, "--offline").out
    MISSING["a report"][0](home, finished)
    ran = fedjury(capsys, "audit", home.folder, "--offline", "--json")
    assert (ran.code, ran.json["passed"], ran.json["findings"][0]["kind"]) == (4, False, "missing")
    ALTERED["an update"][0](home, finished)
    ran = fedjury(capsys, "audit", home.folder, "--offline")
    name = finished.record(2).sources["site-3"].model.hex()[:12]
    assert ran.code == 3
    assert (
        f"ALTERED: job {finished.history.job.id.hex()[:12]}, round 2, update {name} by site-3"
        in ran.out
    )
    assert "1 altered, 1 missing" in ran.out


@pytest.mark.parametrize(
    ("spoil", "said"),
    [
        (lambda home: home.store.unlink(), "store.sqlite is missing"),
        (lambda home: home.mirror.write_bytes(b"no database" * 99), "ledger.sqlite cannot be read"),
        (lambda home: sql(home.store, "PRAGMA user_version = 99"), "newer fedjury"),
        (lambda home: home.membership_file.write_text("{"), "membership.json is damaged"),
        (lambda home: shutil.rmtree(home.folder), "no node's home"),
    ],
)
def test_what_cannot_be_audited_at_all_gives_one_sentence(home, capsys, spoil, said):
    spoil(home)
    ran = fedjury(capsys, "audit", home.folder, "--offline")
    assert (ran.code, ran.out, len(ran.err.splitlines())) == (1, "", 1)
    assert said in ran.err


def signed_again(finished, header, **changes):
    authority = Signer(load(Home(finished.folder / "site-0").authority_file, Secret).secret)
    return header._replace(**changes).sealed_by(authority)


async def test_a_host_that_signed_a_block_with_a_false_parent_is_named(finished, home):
    ((number, stored),) = sql(home.mirror, "SELECT max(number), block FROM blocks")
    last = decode(Block, stored)
    header = signed_again(finished, Header.decode(last.header), parent=bytes(32)).encoded
    query = "UPDATE blocks SET header = ?, block = ? WHERE number = ?"
    sql(home.mirror, query, header, encode(replace(last, header=header)), number)
    result = await audit(home.folder, OFFLINE, data=False)
    assert [(f.kind, f.name, f.answerable) for f in result.findings] == [
        ("false", str(number), ("site-0",))
    ]


@pytest.mark.parametrize("by_the_host", [True, False])
async def test_a_kept_proof_of_a_fork_counts_only_if_the_host_signed_it(
    finished, home, by_the_host
):
    header = Header.decode(sql(home.mirror, "SELECT header FROM blocks WHERE number = 9")[0][0])
    twin = signed_again(finished, header, time=1) if by_the_host else header._replace(time=1)
    proof = encode(FraudProof("forked", (header.encoded, twin.encoded)))
    sql(home.mirror, "INSERT INTO facts VALUES ('proof', ?)", proof)
    result = await audit(home.folder, OFFLINE, data=False)
    assert named(result) == [("false", "chain block", None, "site-0")] * by_the_host


@pytest.mark.parametrize("signer", ["site-2", ME])
async def test_a_stored_accusation_counts_only_if_the_accused_signed_it(finished, home, signer):
    identity, job = Home(finished.folder / signer).identity(), finished.history.job.id
    said = (Commitment(bytes(32), bytes([n]) * 32) for n in range(2))
    proof = [sign(home.membership().domain, identity.signer, "site-2", job, 2, m) for m in said]
    with closing(Store(home.store)) as store:
        store.save_fault(job, Fault(2, "site-2", "it lied", tuple(x.envelope for x in proof)))
    result = await audit(home.folder, OFFLINE, data=False)
    if signer == "site-2":
        assert result.notes == ("round 2: site-2 signed two conflicting messages",)
    else:
        assert (result.notes, named(result)) == ((), [("altered", "proof of a fault", 0, "")])
