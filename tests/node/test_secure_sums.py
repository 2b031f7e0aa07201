"""Secure sums among real nodes."""

import struct

import numpy as np
import pytest
from msgspec.structs import replace

from fedjury.node.driver.secure_sums import SecureSums
from fedjury.node.harness import in_memory
from fedjury.protocol.codec import decode, encode
from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.ledger import Post
from fedjury.protocol.privacy.pooled_counts import CLASS_COUNTS, FIGURES, MaskedCounts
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
        posts = [entry.event for entry in federation.chain.entries if isinstance(entry.event, Post)]
        traffic += (post.sealed for post in posts)
    assert len(posts) == 3 * 4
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


async def pooled_with(sites, monkeypatch, cheats):
    """The class counts that site-0 trains with and the sites' own, if some posts are replaced."""
    post, requests = SecureSums._post, []

    async def cheat(self, topic, body):
        if (body := cheats.get((self.keyring.name, topic), lambda x: x)(body)) is not None:
            await post(self, topic, body)

    monkeypatch.setattr(SecureSums, "_post", cheat)
    async with in_memory(sites) as federation:
        federation.work_seconds = lambda site, request: requests.append((site, request)) or 0
        job = await federation.submit(rounds=1, privacy="open", settings=BALANCED, grace=1)
        history = await federation.conclude(job)
        assert federation.clock.now() < 30
        request = CountClasses(job.id, job.workload)
        own = [(await x.compute.ask(request, Counted)).values for x in federation.nodes.values()]
    [counts] = {r.class_counts for site, r in requests if isinstance(r, Train) and site == "site-0"}
    return counts, np.array(own), history


def withheld(body):
    return None


@pytest.mark.parametrize(
    ("topic", "change", "contributors"),
    [
        (CLASS_COUNTS.counts, withheld, 3),
        (CLASS_COUNTS.counts, lambda body: b"?", 3),
        (CLASS_COUNTS.unmasking, withheld, 4),
        (CLASS_COUNTS.unmasking, lambda body: b"?" * 304, 4),
    ],
)
async def test_a_site_that_withholds_its_part_or_sends_junk_is_done_without(
    five_sites, monkeypatch, topic, change, contributors
):
    counts, own, _ = await pooled_with(five_sites[:4], monkeypatch, {("site-3", topic): change})
    assert list(counts) == own[:contributors].sum(0).tolist()


async def test_a_sum_that_would_expose_a_site_is_not_opened(five_sites, monkeypatch):
    cheats = {("site-2", CLASS_COUNTS.counts): withheld}
    counts, _, history = await pooled_with(five_sites[:3], monkeypatch, cheats)
    assert counts == (1,) * 10
    assert CLASS_COUNTS.unmasking not in {topic for _, topic in history.job_entry.posts}


async def test_a_spoilt_sum_gives_equal_weights(five_sites, monkeypatch):
    def spoil(body):
        return encode(replace(decode(MaskedCounts, body), values=bytes(40)))

    cheats = {("site-3", CLASS_COUNTS.counts): spoil}
    assert (await pooled_with(five_sites[:4], monkeypatch, cheats))[0] == (1,) * 10


async def test_the_figures_go_without_a_site_that_withholds_its_own(five_sites, monkeypatch):
    whole = (await pooled_with(five_sites[:4], monkeypatch, {}))[2].final_figures
    cheats = {("site-3", FIGURES.counts): withheld}
    part = (await pooled_with(five_sites[:4], monkeypatch, cheats))[2].final_figures
    lacking = np.array(whole.confusion) - part.confusion
    assert lacking.min() == 0 < lacking.sum() < np.sum(part.confusion)
