"""Time `fedjury audit` on a long job of the small CNN.

Making the job costs far more than auditing it, so it is made cheaply: in memory, on a few images
a site. An audit neither trains nor tests, so that does not shorten it. The job's calls are then
sealed into a real embedded chain, and one site's evidence is written out as a home. A folder that
already has that home is only audited again.
"""

import argparse
import asyncio
import json
import os
import subprocess
import sys
import time
from collections import Counter
from contextlib import closing
from pathlib import Path

import numpy as np

from fedjury.contracts import abi
from fedjury.contracts.blocks import CALL_GAS
from fedjury.contracts.client.ledger import deploy
from fedjury.contracts.client.rpc import Rpc, sign_transaction
from fedjury.contracts.embedded.host import EmbeddedChain
from fedjury.contracts.ethereum import Transaction
from fedjury.contracts.wire import to_hex
from fedjury.node.audit.chain import read_ledger
from fedjury.node.config.home import Home, Secret, save
from fedjury.node.config.identity import Identity
from fedjury.node.config.settings import Config, Host, Membership
from fedjury.node.driver.node import Node
from fedjury.node.harness import Site, in_memory
from fedjury.node.store.database import Store
from fedjury.protocol import ledger
from fedjury.protocol.codec import digest
from fedjury.protocol.crypto.keys import Signer
from fedjury.protocol.job import Job
from fedjury.protocol.messages import read

EXAMPLES = 20
SETTINGS = {"model": "cnn", "classes": 10, "epochs": 1, "test_fraction": 0.5}
SETTINGS |= {"min_test_examples": 4, "max_test_examples": 4}
AUDITED = "site-1"


def make_sites(folder: Path, count: int) -> list[Site]:
    """32 x 32 colour images whose class is the place of a bright stripe."""
    random, sites = np.random.default_rng(0), []
    folder.mkdir(parents=True)
    for number in range(count):
        y = np.arange(EXAMPLES) % 10
        x = random.integers(0, 128, (EXAMPLES, 3, 32, 32), np.uint8)
        for image, label in zip(x, y, strict=True):
            image[:, 3 * label : 3 * label + 3] += 127
        np.savez(folder / f"{number}.npz", x=x, y=y)
        sites.append(Site(folder / f"{number}.npz"))
    return sites


async def make_home(folder: Path, count: int, rounds: int) -> None:
    sites, home = make_sites(folder / "data", count), Home(folder / AUDITED)
    async with in_memory(sites, share=True, folder=folder) as federation:
        job = await federation.submit(
            rounds=rounds, privacy="open", settings=SETTINGS, figures=False
        )
        await federation.finish(job, seconds=10**6)
        nodes = [federation.nodes[name] for name in federation.names]
        site, entries = federation.nodes[AUDITED], federation.chain.entries
        write_store(home, site, job)
    await write_ledger(home, nodes, entries)
    (folder / "models").rename(home.models)
    home.save_config(Config(format=1, data=sites[1].aliases))
    save(home.salt_file, Secret(1, digest("salt", AUDITED)))  # As the harness derives it.
    host = Host(nodes[0].name, site.registry.members[nodes[0].name].profile, 1)
    save(home.membership_file, Membership(1, AUDITED, site.registry.domain, host))


def write_store(home: Home, site: Node, job: Job) -> None:
    name = job.id
    with closing(Store(home.store)) as store:
        store.save_job(job)
        for key in site.store.keys(name).values():
            store.save_key(name, key)
        for outcome in site.store.outcomes(name):
            envelopes = site.store.messages(name, outcome.round)
            store.save_messages(read(site.registry.domain, envelope) for envelope in envelopes)
            store.save_outcome(name, outcome, ())


async def write_ledger(home: Home, sites: list[Node], entries: list[ledger.Entry]) -> None:
    founder, members = sites[0].keyring.identity.signer, sites[0].registry.members
    signers = {site.name: site.keyring.identity.signer for site in sites}
    calls: list[tuple[Signer, ledger.Call]] = []
    for site in sites[1:]:
        invitee = Identity.from_seed(os.urandom(32))
        invite = ledger.Invite(invitee.signer.address, invitee.certificate, 2**40)
        calls.append((founder, ledger.Vote(invite)))
        calls.append((invitee.signer, ledger.Join(site.name, members[site.name].profile)))
    for entry in entries:
        if isinstance(
            entry.event, ledger.Submit | ledger.Approve | ledger.Provenance | ledger.Settle
        ):
            calls.append((signers[entry.author], entry.event))
    async with EmbeddedChain.open(None, founder, sync_timeout=0) as chain:
        domain = await deploy(chain.answer, founder, sites[0].name, members[sites[0].name].profile)
        rpc, sent = Rpc(chain.answer), Counter([founder.address])
        for signer, call in calls:
            data, nonce = abi.encode_call(call), sent[signer.address]
            transaction = Transaction(nonce, 0, CALL_GAS, domain.registry, 0, data)
            raw = sign_transaction(transaction, signer, domain.chain_id)
            await rpc.data("eth_sendRawTransaction", to_hex(raw))
            sent[signer.address] += 1
        await read_ledger(home.mirror, domain, chain.answer)


def time_audit(home: Path) -> None:
    command = [sys.executable, "-m", "fedjury.node", "audit", str(home), "--offline", "--json"]
    began, before = time.perf_counter(), os.times()
    ran = subprocess.run(command, stdout=subprocess.PIPE, check=True)
    seconds, after = time.perf_counter() - began, os.times()
    cpu = sum(after[2:4]) - sum(before[2:4])  # The children's user and system time.
    (job,) = json.loads(ran.stdout)["jobs"]
    print(
        f"{job['verdicts']} verdicts, {job['global_models']} global models and {job['updates']} "
        f"updates passed in {seconds:.1f} s ({cpu:.1f} s of CPU)"
    )


def show_sizes(home: Path) -> None:
    largest = max(path.stat().st_size for path in home.glob("models/*.safetensors"))
    print(f"a model: {largest / 2**10:.0f} KiB")
    for name in ("store", "ledger"):
        size = sum(path.stat().st_size for path in home.glob(f"{name}.sqlite*"))
        print(f"the {name}: {size / 2**20:.1f} MiB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a new folder, or that of an earlier run")
    parser.add_argument("--sites", type=int, default=10)
    parser.add_argument("--rounds", type=int, default=100)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    home = options.folder / AUDITED
    if not Home(home).membership_file.exists():
        asyncio.run(make_home(options.folder, options.sites, options.rounds))
    for _ in range(options.repeats):
        time_audit(home)
    show_sizes(home)


if __name__ == "__main__":
    main()
