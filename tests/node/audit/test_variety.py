"""Honest jobs that leave the usual path must pass too."""

import asyncio
import shutil

import pytest
from msgspec.structs import replace

from fedjury.node.admin.operator import Operator
from fedjury.node.audit.jobs import audit
from fedjury.node.audit.trace import trace
from fedjury.node.config.home import Home
from fedjury.node.harness import digit_sites, over_sockets
from fedjury.node.store.history import final_figures
from fedjury.protocol.codec import decode, encode
from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.ledger import Remove
from fedjury.protocol.privacy.figures import Figures
from fedjury.roles.adversary import Adversary
from fedjury.roles.deployment.export import export
from tests.node.audit.runs import OFFLINE, SETTINGS, named, run_to_the_end, sql, with_adversary


class Malformed(Adversary):
    def update(self, turn, base, trained):
        return {name: values * float("nan") for name, values in trained.items()}

    def claimed_size(self, turn, examples):
        return examples if turn.round == 1 else 0


@pytest.fixture(scope="module")
def varied(tmp_path_factory):
    folder = tmp_path_factory.mktemp("varied")
    sites = with_adversary(digit_sites(folder / "data", 4), {"site-3": Malformed()})

    async def run():
        async with over_sockets(sites, folder=folder) as federation:
            personal = await run_to_the_end(
                federation,
                name="personal",
                rounds=2,
                settings=SETTINGS | {"local": ["head.*"]},
                rules={"average": "adam"},
                figures=True,
            )
            nodes = list(federation.nodes.values())[:3]
            await federation.until(lambda: final_figures(nodes[1].store, personal.job.id))
            for node in nodes:
                await Operator(node).members.vote(Remove("site-3"))
            await federation.stop("site-3")
            await federation.until(lambda: all(node.registry.removals for node in nodes))
            for _ in range(2):
                untested = await run_to_the_end(
                    federation, rounds=1, settings=SETTINGS, testing=False
                )
            return personal, untested

    return folder, *asyncio.run(run())


async def test_refused_updates_a_removal_and_several_jobs_are_no_discrepancy(varied):
    folder, personal, _ = varied
    assert ["site-3" in r.verdict.unused_updates for r in personal.rounds] == [True, True]
    result = await audit(folder / "site-1", OFFLINE)
    assert (result.findings, result.unchecked) == ((), ())
    assert [(job.verdicts, job.global_models) for job in result.jobs] == [(3, 3), (2, 2), (2, 2)]


async def test_a_trace_says_which_tensors_the_ledger_cannot_vouch_for(varied, tmp_path):
    folder, personal, _ = varied
    home, job, file = Home(folder / "site-2"), personal.job, tmp_path / "model.safetensors"
    domain = home.membership().domain
    origin = {"chain_id": domain.chain_id, "registry": domain.registry.hex()}
    export(home.worker_setup(), job.id, job.workload, personal.model, file, origin)
    found = await trace(folder / "site-1", OFFLINE, str(file))
    assert (found.round, set(found.unverifiable)) == (2, {"head.weight", "head.bias"})
    assert [item.model is not None for item in found.members[0].registry] == [1, 1, 0, 0]


async def test_a_model_that_two_jobs_made_needs_its_job_named(varied):
    folder, _, untested = varied
    with pytest.raises(FedjuryError, match="choose one with --job"):
        await trace(folder / "site-1", OFFLINE, untested.model.hex())
    found = await trace(folder / "site-1", OFFLINE, untested.model.hex(), untested.job.id.hex()[:8])
    assert found.job == untested.job.id


async def test_an_altered_confusion_matrix_is_found(varied, tmp_path):
    store = shutil.copytree(varied[0] / "site-1", tmp_path / "home") / "store.sqlite"
    ((true,),) = sql(store, "SELECT body FROM items WHERE item = 'figures'")
    flattering = encode(replace(decode(Figures, true), balanced_accuracy=1.0))
    sql(store, "UPDATE items SET body = ? WHERE item = 'figures'", flattering)
    result = await audit(store.parent, OFFLINE, "personal", data=False)
    assert named(result) == [("altered", "final figures", 3, "")]
