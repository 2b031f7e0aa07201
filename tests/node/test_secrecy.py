"""What the ledger and the peers give away, on real sockets and the durable chain."""

import asyncio

import pytest
from blake3 import blake3

from fedjury.contracts.embedded.host import EmbeddedChain
from fedjury.node.config.home import Secret, load
from fedjury.node.harness import in_memory, over_sockets
from fedjury.node.runtime.diagnostics import PeerError
from fedjury.node.store.history import job_history, open_records
from fedjury.node.transport.wire import GetChunk, GetKey, GetMessages
from fedjury.protocol.codec import digest
from fedjury.protocol.crypto.keys import Signer
from fedjury.protocol.crypto.sealing import AssociatedData, key_needed, unseal
from fedjury.protocol.messages import EpochLog, Record
from fedjury.protocol.round.cutoff import entry_body
from fedjury.protocol.work import DataVersion
from tests.node.sites import QUICK


@pytest.fixture(scope="module")
def finished(five_sites, tmp_path_factory):
    async def run():
        async with over_sockets(five_sites[:3], folder=tmp_path_factory.mktemp("homes")) as sites:
            history = await sites.run(rounds=2, privacy="open", settings=QUICK)
            await sites.until(lambda: all(map(has_every_key, sites.nodes.values())))
            return list(sites.homes.values()), history.job

    def has_every_key(node):
        [driver] = node.jobs.values()
        return len(driver.job_entry.provenance) == 6 and len(driver.fetcher.keys) == 3

    return asyncio.run(run())


def opened(store, registry, entry, field, kind, sealed):
    job, round = entry.event.job, entry.event.round
    place = AssociatedData(registry.domain, job, round, entry.author, field)
    return unseal(store.keys(job)[key_needed(sealed)], place, kind, sealed)


def test_every_node_holds_the_model_and_verdict_that_the_registry_seals(finished):
    homes, job = finished
    views = []
    for home in homes:
        with open_records(home) as (store, registry):
            for number, outcome in enumerate(store.outcomes(job.id), start=1):
                settled = registry.jobs[job.id].quorum_certificates[number, "record"]
                sealed = settled.settle.sealed
                record = opened(store, registry, settled.entry, "record", Record, sealed)
                held = (home.models / f"{record.model.hex()}.safetensors").read_bytes()
                assert blake3(held).digest() == record.model == outcome.record.model
                standing = outcome.next_start.standing
                assert record.verdict == digest("verdict", outcome.verdict, standing)
            views.append(store.outcomes(job.id))
    assert len(views[0]) == 3
    assert views[0] == views[1] == views[2]


async def test_the_chain_holds_no_plaintext_model_hash_or_data_version(finished):
    homes, job = finished
    secrets = {job.model}
    with open_records(homes[1]) as (store, registry):
        history = job_history(store, registry.jobs[job.id])
        for entry in history.job_entry.provenance.values():
            epoch_log = opened(
                store, registry, entry, "model", EpochLog, entry_body(entry.event).epoch_log
            )
            version = opened(store, registry, entry, "data", DataVersion, entry.event.data)
            source = history.rounds[entry.event.round - 1].record.sources[entry.author]
            assert version == source.data
            assert source.model not in (epoch_log.model, *(e.model for e in epoch_log.epochs))
            secrets.add(source.model)
            assert [epoch.tally.examples > 0 for epoch in epoch_log.epochs] == [True, True]
            secrets |= {epoch_log.model, version.root, *(epoch.model for epoch in epoch_log.epochs)}
        secrets |= {round.record.model for round in history.rounds}
        secrets |= set(store.keys(job.id).values())
    authority = Signer(load(homes[0].authority_file, Secret).secret)
    async with EmbeddedChain.open(homes[0].chain, authority) as chain:
        everything = await chain.dump() + homes[0].chain.read_bytes()
    assert len(secrets) >= 1 + 12 + 3 + 2 + 3
    assert history.rounds[0].commit.settle.sealed in everything, "the scan reaches the records"
    for secret in secrets:
        for form in (secret[:12], secret[-12:], secret.hex().encode()):
            assert form not in everything


def test_only_its_owner_can_read_a_home(finished):
    home = finished[0][1]
    for path in (home.folder, home.store, *home.keys.iterdir()):
        assert path.stat().st_mode & 0o077 == 0


async def test_updates_go_only_to_those_who_test_or_witness_and_nothing_to_outsiders(five_sites):
    roles = {"site-0": {}, "site-1": {}, "site-2": {"roles": ["trainer"]}}
    async with in_memory(five_sites[:4]) as federation:
        await federation.run(rounds=1, privacy="open", settings=QUICK)  # So that site-3 has links.
        history = await federation.run(rounds=1, privacy="open", settings=QUICK, sites=roles)
        job, record = history.job.id, history.rounds[0].record

        def ask(site, request):
            return federation.nodes[site].peers.ask("site-0", request)

        update = GetChunk(job, record.sources["site-0"].model, 0, 100)
        model = GetChunk(job, record.model, 0, 100)
        assert len(await ask("site-1", update)) == len(await ask("site-2", model)) == 100
        with pytest.raises(PeerError, match="no such model for this caller"):
            await ask("site-2", update)
        key = GetKey(job, key_needed(history.job_entry.submit.sealed))
        for request in (update, model, key, GetMessages(job, tuple(record.reports.values()))):
            with pytest.raises(PeerError, match="only the job's sites"):
                await ask("site-3", request)
