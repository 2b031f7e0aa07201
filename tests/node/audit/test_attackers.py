"""Sites that sign what is false. Every stored copy is sound, so only recomputing finds them."""

import numpy as np
from msgspec.structs import replace

from fedjury.node.audit.jobs import audit
from fedjury.node.driver.provenance import ProvenanceLog
from fedjury.node.harness import digit_sites, over_sockets
from fedjury.roles.adversary import Adversary
from fedjury.roles.attacks.updates import SizeInflater
from tests.node.audit.runs import OFFLINE, SETTINGS, named, run_to_the_end, with_adversary


class Forger(Adversary):
    """Every witness is one, so the record that they change has its quorum."""

    def record(self, turn, record):
        source = record.sources["site-0"]
        if turn.round == 2:  # The sites themselves stop at this one.
            return replace(record, model=source.model, verdict=bytes(32))
        backdated = replace(source, data=replace(source.data, time=0))
        return replace(record, sources=record.sources | {"site-0": backdated}, keepers=())


async def test_a_quorum_that_signs_false_records_is_named(tmp_path):
    forgers = {f"site-{n}": Forger() for n in range(3)}
    sites = with_adversary(digit_sites(tmp_path / "data", 3), forgers)
    async with over_sockets(sites, folder=tmp_path) as federation:
        job = await federation.submit(rounds=2, privacy="open", settings=SETTINGS)
        await federation.until(lambda: federation.nodes["site-0"].jobs[job.id].halted, 60)
        certificates = federation.nodes["site-0"].registry.jobs[job.id].quorum_certificates
    result = await audit(tmp_path / "site-0", OFFLINE, data=False)
    false = [finding for finding in result.findings if finding.kind == "false"]
    assert [(f.artifact, f.round, f.member) for f in false] == [
        ("record", 1, "site-0"),
        ("record", 1, "site-0"),
        ("verdict", 2, "site-1"),
        ("global model", 2, "site-1"),
    ]
    for finding in false:
        record = certificates[finding.round, "record"]
        assert set(finding.answerable) == {record.entry.author, *record.signers}


async def test_trainers_are_held_to_what_they_signed(tmp_path, monkeypatch):
    trainer_only = {f"site-{n}": {} for n in range(3)} | {"site-3": {"roles": ["trainer"]}}
    add = ProvenanceLog.add

    def enter_another_version(log, round, update, *listed):
        if (log.name, round) == ("site-3", 2):
            update = replace(update, data=replace(update.data, root=bytes(32)))
        add(log, round, update, *listed)

    monkeypatch.setattr(ProvenanceLog, "add", enter_another_version)
    attackers = {"site-2": SizeInflater()}
    sites = with_adversary(digit_sites(tmp_path / "data", 4), attackers)
    async with over_sockets(sites, folder=tmp_path) as federation:
        await run_to_the_end(federation, rounds=2, settings=SETTINGS, sites=trainer_only)
    result = await audit(tmp_path / "site-0", OFFLINE, data=False)
    assert named(result) == [
        ("false", "update letter", 1, "site-2"),
        ("false", "update letter", 2, "site-2"),
        ("false", "provenance", 2, "site-3"),
    ]
    assert [f.answerable for f in result.findings] == [("site-2",), ("site-2",), ("site-3",)]
    assert "data version" in result.findings[-1].detail


class LongWinded(Adversary):
    def update(self, turn, base, trained):
        return trained | {"x" * 150: np.zeros(1)}


async def test_the_audit_agrees_with_the_witnesses_on_a_refusal_that_was_cut_short(tmp_path):
    sites = with_adversary(digit_sites(tmp_path / "data", 4), {"site-3": LongWinded()})
    async with over_sockets(sites, folder=tmp_path) as federation:
        history = await run_to_the_end(federation, rounds=1, settings=SETTINGS)
    assert "x" * 50 in history.rounds[0].verdict.held_out_trainers["site-3"]
    result = await audit(tmp_path / "site-0", OFFLINE, data=False)
    assert (result.exit_code, result.findings, result.unchecked) == (0, (), ())
