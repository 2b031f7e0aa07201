import os
import time
from types import SimpleNamespace

import pytest

from fedjury.node.driver.download import incoming
from fedjury.node.harness import DIGITS, in_memory
from fedjury.node.store.database import Outcome, Store
from fedjury.node.store.retention import LEAST_BYTES, STRAY_SECONDS, Retention
from fedjury.protocol.crypto.keys import Signer
from fedjury.protocol.evidence import Standing, Verdict
from fedjury.protocol.ledger import Domain
from fedjury.protocol.messages import Source, Update, sign
from fedjury.protocol.round.context import RoundStart
from fedjury.protocol.work import DataVersion
from fedjury.roles.storage.models import ModelStore

JOB, OTHER_JOB = b"j" * 32, b"o" * 32
DATA = DataVersion(bytes(32), 1, 0)


def name(word):
    return word.encode().ljust(32)


class Site:
    """A store and its files, with words for hashes."""

    def __init__(self, folder):
        self.store, self.models = Store(None), ModelStore(folder, durable=False)
        self.job_entry = SimpleNamespace(id=JOB, state="running", committed_rounds=0)
        self.retention = Retention(self.store, self.models, "me", 2**30)

    def hold(self, word, kind, round, job=JOB):
        self.models.path(name(word)).write_bytes(b"model")
        self.store.hold(job, name(word), kind, round)

    def announce(self, word, round):
        update = Update(bytes(32), name(word), 5, 1, DATA, ())
        self.hold(word, "update", round)
        signed = sign(Domain(1, bytes(20)), Signer(b"\1" * 32), "me", JOB, round, update)
        self.store.save_messages([signed])

    def finish(self, round, keepers, spares=0):
        """`keepers` has the keeper of each assigned update."""
        sources = {word: Source(name(word), DATA, 1) for word in keepers}
        for word in keepers:
            self.hold(word, "update", round)
        record = SimpleNamespace(candidates=sources, keepers_of=lambda trainer: (keepers[trainer],))
        following = RoundStart(round + 1, bytes(32), 5, Standing())
        outcome = Outcome(record, Verdict(round=round, weights={}), following)
        self.retention.spare_bytes = spares * LEAST_BYTES
        self.retention.prune(self.job_entry, outcome)

    @property
    def files(self):
        paths = self.models.folder.glob("*.safetensors")
        return {bytes.fromhex(path.stem).decode().strip() for path in paths}


@pytest.fixture
def site(tmp_path):
    site = Site(tmp_path)
    yield site
    site.store.close()


def test_duties_stay_and_all_else_goes(site):
    site.hold("global", "global", 1)
    site.hold("draft", "draft", 1)
    site.hold("unassigned", "update", 1)
    site.hold("next round's", "update", 2)
    site.announce("own but late", 1)
    site.finish(1, {"kept": "me", "peer's": "peer"})
    assert site.files == {"global", "own but late", "kept", "next round's"}
    assert not site.store.knows(JOB, name("peer's"))


def test_spares_stay_within_the_budget_newest_first(site):
    for round in range(1, 6):
        site.finish(round, {f"spare {round}": "peer", f"kept {round}": "me"}, spares=2)
    assert site.files == {"spare 4", "spare 5", *(f"kept {round}" for round in range(1, 6))}
    assert site.store.holds(JOB, name("spare 4"), "update")


def test_a_file_stays_while_anything_else_needs_it(site):
    site.hold("a global", "global", 1)
    site.hold("a global", "draft", 1)
    site.hold("another job's", "update", 7, OTHER_JOB)
    site.finish(1, {"a global": "peer", "another job's": "peer", "kept before": "me"})
    site.finish(2, {"kept before": "peer"})
    assert site.files == {"a global", "another job's", "kept before"}


def test_a_spare_that_later_becomes_a_duty_is_not_pruned(site):
    site.finish(1, {"repeated": "peer"}, spares=1)
    site.finish(2, {"repeated": "me", "newer": "peer"}, spares=1)
    assert site.files == {"repeated", "newer"}


def test_a_cancelled_round_leaves_only_the_sites_own_update(site):
    site.announce("own", 1)
    site.hold("peer's", "update", 1)
    site.retention.prune(site.job_entry, None)
    assert site.files == {"own", "peer's"}
    site.job_entry.state = "cancelled"
    site.retention.prune(site.job_entry, None)
    assert site.files == {"own"}


def test_only_this_jobs_abandoned_downloads_go(site):
    folder = incoming(site.models.folder)
    folder.mkdir()
    for job in (JOB, OTHER_JOB):
        (folder / f"{'ab' * 32}.{job.hex()}.5").touch()
    site.retention.prune(site.job_entry, None, leftovers=True)
    assert [path.name.split(".")[1] for path in folder.iterdir()] == [OTHER_JOB.hex()]


def test_an_unlisted_file_goes_only_if_this_run_made_it_long_ago(site, monkeypatch):
    now = time.time()
    later = now + 2 * STRAY_SECONDS
    site.hold("listed", "global", 1)
    for word, made in {"listed": now + 9, "stray": now + 9, "old": now - 9, "new": later}.items():
        site.models.path(name(word)).touch()
        os.utime(site.models.path(name(word)), (made, made))
    monkeypatch.setattr(time, "time", lambda: later)
    site.retention.prune(site.job_entry, None, leftovers=True)
    assert site.files == {"listed", "old", "new"}


async def test_a_job_leaves_each_site_its_duties_and_every_update_with_an_honest_keeper(five_sites):
    async with in_memory(five_sites) as federation:
        for node in federation.nodes.values():
            node.retention.spare_bytes = 0
        history = await federation.run(rounds=4, privacy="open", settings=DIGITS | {"hidden": [16]})
        records = [round.record for round in history.rounds]
        updates = [
            (source.model, trainer, record.keepers_of(trainer))
            for record in records
            for trainer, source in record.sources.items()
        ]
        for site, node in federation.nodes.items():
            due = {history.job.model, *(record.model for record in records)}
            due |= {model for model, trainer, keepers in updates if site in (trainer, *keepers)}
            files = node.compute.models.folder.glob("*.safetensors")
            assert {bytes.fromhex(path.stem) for path in files} == due
    # Of five sites one may be dishonest, so two keepers beside the author are enough.
    assert all(len(set(keepers) - {trainer}) == 2 for _, trainer, keepers in updates)
