import json
import shlex

import pytest
import torch
from msgspec.structs import replace
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from fedjury.node.audit.trace import trace
from fedjury.node.store.database import Outcome
from fedjury.protocol.codec import decode, encode
from fedjury.protocol.errors import FedjuryError
from tests.node.audit.runs import OFFLINE, POISONER, fedjury, flipped, model_file, named, sql


@pytest.fixture
def exported(home, tmp_path, capsys):
    assert fedjury(capsys, "export", home.folder, "-o", tmp_path / "model.safetensors").code == 0
    return tmp_path / "model.safetensors"


def test_two_commands_lead_from_an_exported_model_to_the_poisoner(finished, home, exported, capsys):
    first = fedjury(capsys, "trace", home.folder, exported, "--offline")
    accused = [line.split("'s")[0] for line in first.out.splitlines() if "was held out" in line]
    assert (first.code, accused) == (0, [POISONER])

    suggested = first.out.splitlines()[-1].split(": fedjury ")[1].replace("NAME", accused[0])
    second = fedjury(capsys, *shlex.split(suggested))
    caught = next(r for r in finished.history.rounds if POISONER in r.verdict.held_out_trainers)
    assert caught.verdict.held_out_trainers[POISONER] in second.out
    assert caught.record.sources[POISONER].model.hex() in second.out
    assert (
        finished.history.job_entry.provenance[POISONER, caught.round].transaction.hex()
        in second.out
    )

    update = fedjury(capsys, *shlex.split(suggested), "--json").json["dossier"]["updates"][-1]
    assert update["alone"]["accuracy"] < 0.3 < 0.7 < update["others_alone"]["accuracy"]
    assert {t["tester"]: bytes.fromhex(t["report"]) for t in update["testimony"]} == (
        finished.record(4).reports
    )


async def test_a_hash_a_prefix_and_a_stored_file_give_the_round(finished, home):
    round = finished.history.rounds[1]
    name = round.record.model.hex()
    for model in (name, f"0x{name[:8].upper()}", model_file(home.folder, round.record.model)):
        found = await trace(home.folder, OFFLINE, str(model))
        assert (found.round, found.model, found.trainer) == (2, round.record.model, None)
    assert found.base == finished.record(1).model
    assert found.quality == round.quality
    assert {u.trainer: (u.model, u.weight, u.data) for u in found.updates} == {
        trainer: (s.model, s.weight, s.data) for trainer, s in round.record.sources.items()
    }
    assert sum(update.share for update in found.updates) == pytest.approx(1)
    assert [len(update.epochs) for update in found.updates] == [3] * 5
    assert found.updates[0].epochs[-1].metrics["accuracy"] > 0.5
    assert {t.tester: t.report for t in found.testers} == round.record.reports
    assert found.transactions["record"].hash == round.commit.entry.transaction
    assert found.transactions["close"].witnesses == round.close.signers


async def test_each_member_has_its_registry_list_and_count(finished, home):
    for member in (await trace(home.folder, OFFLINE)).members:
        sources = [finished.record(n).sources[member.member] for n in range(1, 5)]
        assert member.count == 4
        assert [(item.index, item.data, item.model) for item in member.registry] == [
            (index, source.data, source.model) for index, source in enumerate(sources)
        ]
        assert member.used == tuple(n for n, source in enumerate(sources, 1) if source.weight)


async def test_an_update_leads_to_its_trainer_and_the_start_to_round_0(finished, home):
    found = await trace(home.folder, OFFLINE, finished.record(3).sources["site-2"].model.hex())
    assert (found.round, found.trainer, found.evidence.member) == (3, "site-2", "site-2")
    found = await trace(home.folder, OFFLINE, finished.history.job.model.hex())
    assert (found.round, found.updates, found.members[0].used) == (0, (), ())


async def test_a_store_cannot_hide_that_a_poisoner_was_held_out(finished, home):
    ((stored,),) = sql(home.store, "SELECT body FROM outcomes WHERE round = 4")
    outcome = decode(Outcome, stored)
    clean = replace(outcome, verdict=replace(outcome.verdict, held_out_trainers={}))
    sql(home.store, "UPDATE outcomes SET body = ? WHERE round = 4", encode(clean))
    found = await trace(home.folder, OFFLINE)
    assert 4 in found.members[4].held_out
    assert (named(found), found.exit_code) == ([("altered", "verdict", 4, "site-3")], 3)


def nudge(tensors, metadata, run):
    next(iter(tensors.values())).view(-1)[0] += 1e-4


def add_tensor(tensors, metadata, run):
    tensors["backdoor"] = torch.zeros(1)


def swap_classes(tensors, metadata, run):
    metadata["classes"] = json.dumps(json.loads(metadata["classes"])[::-1])


def claim(**origin):
    def forge(tensors, metadata, run):
        claims = {key: value(run) for key, value in origin.items()}
        metadata["origin"] = json.dumps(json.loads(metadata["origin"]) | claims)

    return forge


def resaved(path, change, run):
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    change(tensors, metadata, run)
    save_file(tensors, path, metadata or None)


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (nudge, "differs; do not use it"),
        (add_tensor, "backdoor"),
        (swap_classes, "misstates the model's classes"),
        (claim(model=lambda run: run.record(1).model.hex()), "differs; do not use it"),
        (claim(model=lambda run: "ab" * 32), "does not show"),
        (claim(chain_id=lambda run: 1), "another federation"),
    ],
)
def test_an_exported_file_must_be_the_model_that_it_claims_to_be(
    finished, home, exported, capsys, change, said
):
    resaved(exported, change, finished)
    ran = fedjury(capsys, "trace", home.folder, exported, "--offline")
    assert (ran.code, ran.out) == (1, "")
    assert said in ran.err


def test_an_export_without_its_metadata_is_known_by_its_tensors(finished, home, exported, capsys):
    resaved(exported, lambda tensors, metadata, run: metadata.clear(), finished)
    ran = fedjury(capsys, "trace", home.folder, exported, "--offline", "--json")
    assert ran.json["model"] == finished.history.model.hex()


def test_an_export_is_not_compared_with_an_altered_stored_model(finished, home, exported, capsys):
    stored = model_file(home.folder, finished.history.model)
    stored.write_bytes(flipped(stored.read_bytes(), -4))
    assert "lost or altered" in fedjury(capsys, "trace", home.folder, exported, "--offline").err


@pytest.mark.parametrize(
    ("model", "member", "said"),
    [
        ("f" * 16, "", "no model of the jobs here"),
        ("model.pt", "", "neither a file nor"),
        (__file__, "", "no whole safetensors file"),
        ("", "nobody", "not in this job"),
    ],
)
async def test_a_mistake_is_told_plainly(finished, model, member, said):
    with pytest.raises(FedjuryError, match=said):
        await trace(finished.folder / "site-0", OFFLINE, model, member=member)
