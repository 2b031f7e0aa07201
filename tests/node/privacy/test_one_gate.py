"""In a private job, a site's patients reach its peers through the gate or not at all."""

import numpy as np
from msgspec.structs import replace

from fedjury.node.harness import Site, in_memory
from fedjury.protocol.messages import Report, Update, read
from fedjury.protocol.work import DataVersion
from fedjury.roles.privacy.gate import Gate

SETTINGS = {"classes": 2, "shape": [4], "center": [0], "spread": [1]}


def write_site(path, seed, patients, ill):
    random = np.random.default_rng(seed)
    np.savez(path, x=random.normal(size=(patients, 4)), y=(random.random(patients) < ill) * 1)
    return Site(path)


async def all_that_a_peer_holds(sites):
    """But for the marks that only say whether a site's data has changed."""
    async with in_memory(sites) as federation:
        history = await federation.conclude(await federation.submit(rounds=2, settings=SETTINGS))
        node, job = federation.nodes["site-0"], history.job
        held = {"job": job, "posts": history.job_entry.posts}
        for round in (*history.rounds, history.final_test):
            held[round.round] = round.record.model, round.verdict
            for envelope in node.store.messages(job.id, round.round):
                message, place = read(node.registry.domain, envelope).message, round.round
                if isinstance(message, Update):
                    version = DataVersion(bytes(32), message.data.examples, 0)
                    held[place, envelope.author, "update"] = replace(
                        message, data=version, salt=b""
                    )
                elif isinstance(message, Report):
                    unmarked = replace(message, data=b"", salt=b"", assignment=b"")
                    held[place, envelope.author, "report"] = unmarked
    return held


async def test_with_no_patient_let_through_the_gate_all_data_looks_alike(tmp_path, monkeypatch):
    """Sites of roughly one size, with no patient in common and opposite mixes of classes."""
    other = write_site(tmp_path / "other.npz", 0, 100, 0.5)
    one, two = (
        write_site(tmp_path / "1.npz", 1, 130, 0.1),
        write_site(tmp_path / "2.npz", 2, 192, 0.9),
    )
    through = Gate.noisy_sum

    def noise_alone(gate, per_example, patients, width, cost, *_, **__):
        return through(gate, per_example, patients[:0], width, cost)

    assert await all_that_a_peer_holds([other, one]) != await all_that_a_peer_holds([other, two])
    monkeypatch.setattr(Gate, "noisy_sum", noise_alone)
    held = await all_that_a_peer_holds([other, one])
    assert {(1, "site-1", "update"), (3, "site-1", "report")} <= held.keys()
    assert held == await all_that_a_peer_holds([other, two])
