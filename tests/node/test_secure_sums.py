"""Secure sums among real nodes."""

import struct

import numpy as np
import pytest

from fedjury.node.driver.secure_sums import SecureSums
from fedjury.node.harness import in_memory
from fedjury.protocol.codec import encode
from fedjury.protocol.crypto.sealing import AssociatedData, key_needed, unseal
from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.ledger import Post, Remove, Vote
from fedjury.protocol.privacy.secure_sum import Topic
from fedjury.protocol.work import CountClasses, Counted, Evaluate, Train
from tests.node.sites import QUICK

BALANCED = QUICK | {"balance": True}


async def test_trainers_get_the_pooled_counts_and_no_message_lists_a_sites_own(five_sites):
    traffic, requests = [], []
    async with in_memory(five_sites[:3]) as federation:
        federation.network.tap = lambda source, target, frame: traffic.append(frame)
        federation.work_seconds = lambda site, request: requests.append(request) or 0
        job = await federation.submit(rounds=1, privacy="open", settings=BALANCED)
        await federation.conclude(job)
        own = [
            (await node.compute.ask(CountClasses(job.id, job.workload), Counted)).values
            for node in federation.nodes.values()
        ]
        keys = federation.nodes["site-0"].store.keys(job.id)
        posts = [entry for entry in federation.chain.entries if isinstance(entry.event, Post)]
        for entry in posts:
            post = entry.event
            place = AssociatedData(
                federation.chain.domain, job.id, post.topic, entry.author, "post"
            )
            traffic.append(unseal(keys[key_needed(post.sealed)], place, bytes, post.sealed))
    assert len(posts) == 3 * 3
    pooled = tuple(np.sum(own, axis=0).tolist())
    assert [r.class_counts for r in requests if isinstance(r, Train)] == [pooled] * 3
    tests = [encode(request) for request in requests if isinstance(request, Evaluate)]
    assert tests
    assert not any(encode(pooled) in request for request in tests), "it must feed no verdict"
    everything = b"".join(traffic)
    for counts in own:
        assert encode(counts)[1:] not in everything
        assert struct.pack("<10I", *counts) not in everything


async def test_the_pooled_confusion_matrix_agrees_with_the_testers_reports(five_sites):
    async with in_memory(five_sites[:3]) as federation:
        job = await federation.submit(rounds=2, privacy="open", settings=QUICK)
        history = await federation.conclude(job)
        assert federation.history("site-2", job).final_figures == history.final_figures
    confusion = np.array(history.final_figures.confusion)
    assert confusion.shape == (10, 10)
    assert confusion.trace() / confusion.sum() == pytest.approx(history.rounds[-1].accuracy)
    assert history.final_figures.recall == pytest.approx(confusion.diagonal() / confusion.sum(1))
    assert history.final_figures.mean_auc > 0.9


async def test_two_sites_pool_nothing(five_sites):
    async with in_memory(five_sites[:2]) as federation:
        with pytest.raises(FedjuryError, match="class_counts"):
            await federation.submit(rounds=1, privacy="open", settings=BALANCED)
        agreed = BALANCED | {"class_counts": {str(digit): 10 + digit for digit in range(10)}}
        history = await federation.conclude(
            await federation.submit(rounds=1, privacy="open", settings=agreed)
        )
    assert history.job_entry.posts == {}
    assert history.final_figures is None


async def test_a_sum_says_whom_it_lacks_and_ends_when_that_site_returns(five_sites):
    async with in_memory(five_sites[:3]) as federation:
        federation.work_seconds = lambda site, request: isinstance(request, CountClasses)
        job = await federation.submit(rounds=1, privacy="open", settings=BALANCED)
        await federation.until(lambda: len(federation.history("site-0", job).job_entry.posts) == 3)
        await federation.stop("site-2")
        await federation.clock.sleep(30)
        assert any("lacks site-2" in text for text in federation.status("site-0").troubles)
        await federation.start("site-2")
        await federation.finish(job)
        stores = [node.store for node in federation.nodes.values()]
        [counts] = {store.item(job.id, "class counts", tuple[int, ...]) for store in stores}
    assert 500 < sum(counts) < 1500


@pytest.mark.parametrize("spoilt", [Topic.MASK_KEY, Topic.CLASS_COUNTS])
@pytest.mark.parametrize("key_withheld", [False, True])
async def test_a_spoilt_sum_gives_equal_weights(five_sites, monkeypatch, spoilt, key_withheld):
    post, requests = SecureSums._post, []

    async def cheat(self, topic, value):
        if (self.name, topic) != ("site-3", spoilt):
            await post(self, topic, value)
        elif key_withheld:
            await self.ledger.send(Post(self.job_entry.id, int(topic), b"?" * 304))
        else:
            await post(self, topic, b"?")

    monkeypatch.setattr(SecureSums, "_post", cheat)
    roles = {
        f"site-{n}": {"roles": ["trainer", "tester"] if n else ["aggregator"]} for n in range(4)
    }
    async with in_memory(five_sites[:4]) as federation:
        federation.work_seconds = lambda site, request: requests.append(request) or 0
        job = await federation.submit(
            rounds=1, privacy="open", settings=BALANCED, sites=roles, figures=False
        )
        await federation.clock.sleep(1)
        for voter in federation.names[:3] if key_withheld else ():
            await federation.nodes[voter].ledger.send(Vote(Remove("site-3")))
        await federation.finish(job, federation.names[:3], seconds=30)
    assert {r.class_counts for r in requests if isinstance(r, Train)} == {(1,) * 10}
