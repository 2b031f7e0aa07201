"""Summed jobs among real nodes."""

import math
from dataclasses import replace as replace_site

import numpy as np
import pytest
from msgspec.structs import replace
from safetensors.numpy import load_file

from fedjury.node.audit.jobs import audit
from fedjury.node.audit.trace import trace
from fedjury.node.harness import digit_sites, in_memory, over_sockets
from fedjury.node.harness.schedules import FalseShares, recording
from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.messages import (
    Assignment,
    CommitmentList,
    Endorsement,
    MaskSeeds,
    Report,
    Unmasking,
    Update,
    UpdateCommitment,
    read,
)
from fedjury.protocol.privacy import masked_models
from fedjury.protocol.privacy.secure_sum import Shares
from fedjury.protocol.work import Train, Trained
from fedjury.roles.adversary import Adversary
from tests.node.audit.runs import OFFLINE, flipped, model_file, named, run_to_the_end
from tests.node.sites import QUICK, altered
from tests.node.test_cheating import Announcing, Malformed, Rewriting
from tests.node.test_releases import state_of

SUMMED = {"privacy": "summed", "settings": QUICK, "rules": {"judge": "none"}, "grace": 1}
ALL = {f"site-{n}" for n in range(5)}


def weights_of(federation, model, site="site-0"):
    return load_file(federation.nodes[site].compute.models.path(model))


def used(round):
    return {name for name, source in round.record.sources.items() if source.weight}


def assert_is_the_mean(federation, round, trained, site="site-0"):
    """Of the contributors' updates as they were before masking."""
    store, job = federation.nodes[site].store, next(iter(federation.nodes[site].jobs))
    signed = (read(federation.chain.domain, x) for x in store.messages(job, round.round))
    sizes = {x.author: x.message.examples for x in signed if isinstance(x.message, Update)}
    names = sorted(used(round))
    for name, values in weights_of(federation, round.record.model, site).items():
        updates = [trained[member, round.round][name] for member in names]
        mean = np.average(updates, axis=0, weights=[sizes[member] for member in names])
        assert values == pytest.approx(mean, abs=2e-7)


async def test_the_model_is_the_open_jobs_to_the_fixed_points_precision(five_sites):
    models = []
    for privacy in ("open", "summed"):
        async with in_memory(five_sites) as federation:
            history = await federation.run(rounds=1, **SUMMED | {"privacy": privacy})
            assert federation.clock.now() < 1
            models.append([weights_of(federation, m) for m in (history.job.model, history.model)])
    (start, exact), (_, summed) = models
    for name, values in exact.items():
        assert np.abs(values - start[name]).max() > 1e-3
        assert np.abs(values - summed[name]).max() <= 1e-8 + np.spacing(np.abs(values).max())


async def test_no_frame_and_no_file_at_a_peer_holds_a_single_update(five_sites, tmp_path):
    frames, results, trained = [], {}, {}
    sites = [recording(site, trained) for site in five_sites[:4]]

    async def leaks(privacy, folder):
        async with in_memory(sites, folder=folder) as federation:
            federation.network.tap = lambda source, target, frame: frames.append(frame)
            victim = federation.nodes["site-1"].compute
            execute = victim.executor

            async def note(request):
                results[type(request)] = answer = await execute(request)
                return answer

            victim.executor = note
            job = (await federation.run(rounds=1, **SUMMED | {"privacy": privacy})).job
            stored = federation.back_up("site-0").store
            signed = federation.nodes["site-0"].store.messages(job.id, 1)
            messages = [read(federation.chain.domain, envelope).message for envelope in signed]
            logs = [message.epochs for message in messages if isinstance(message, Update)]
        own: Trained = results[Train]
        files = [path.read_bytes() for path in (folder / "site-0").rglob("*") if path.is_file()]
        seen = b"".join([*frames, *files, stored])
        frames.clear()
        bias = trained["site-1", 1]["head.bias"]
        start = load_file(model_file(folder / "site-0", job.model))["head.bias"]
        fixed = np.rint((bias - start.astype(float)) * (own.examples * masked_models.SCALE))
        secrets = {
            "weights": bias.tobytes(),
            "hash": own.model,
            "epoch": own.epochs[0].model,
            "fixed point": fixed.astype("<i8").tobytes(),
        }
        found = {name for name, secret in secrets.items() if secret in seen}
        return found | ({"figures"} if any(logs) else set())

    assert await leaks("open", tmp_path / "open") == {"weights", "hash", "epoch", "figures"}
    assert await leaks("summed", tmp_path / "summed") == set()


class Dying(Adversary):
    """Shows when it would send a kind of message to its second or only peer, and sends no more."""

    def __init__(self, kind):
        super().__init__()
        self.kind, self.peers = kind, set()

    @property
    def is_dead(self):
        return len(self.peers) > (self.kind is not Endorsement)

    def delay(self, turn, peer, message):
        if isinstance(message, self.kind):
            self.peers.add(peer)
        return math.inf if self.is_dead else 0


@pytest.mark.parametrize("kind", [Train, UpdateCommitment, Update, Unmasking, Report, Endorsement])
async def test_a_site_that_is_killed_costs_at_most_its_own_share(five_sites, kind):
    trained, dying = {}, Dying(kind)
    sites = [recording(site, trained) for site in altered(five_sites[:4], 3, adversary=dying)]
    async with in_memory(sites) as federation:
        federation.network.delay = (0.05, 0.1)
        federation.work_seconds = lambda site, request: 0.3 if site == "site-3" else 0.1
        job = await federation.submit(rounds=2, **SUMMED)
        await federation.until(
            lambda: state_of(federation, "site-3", job) if kind is Train else dying.is_dead
        )
        await federation.stop("site-3")
        first, second = (await federation.finish(job, seconds=30)).rounds
        assert_is_the_mean(federation, first, trained)
        assert_is_the_mean(federation, second, trained)
    others = {"site-0", "site-1", "site-2"}
    assert others <= used(first) and used(second) == others
    assert ("site-3" in used(first)) == (kind in (Unmasking, Report, Endorsement))


async def test_with_too_few_contributors_nobody_unmasks_and_the_model_stays(five_sites):
    async with in_memory(five_sites[:3]) as federation:
        frames = []
        federation.network.tap = lambda source, target, frame: frames.append(frame)
        federation.work_seconds = lambda site, request: isinstance(request, Train)
        job = await federation.submit(rounds=1, **SUMMED)
        await federation.until(lambda: state_of(federation, "site-2", job))
        await federation.stop("site-2")
        history = await federation.finish(job, seconds=30)
    assert (history.model, history.rounds[0].record.sources) == (job.model, {})
    assert not any(b"unmasking" in frame for frame in frames)


@pytest.mark.parametrize(
    ("cheat", "contributes"),
    [
        (FalseShares(), True),
        (Rewriting(MaskSeeds, lambda seeds: replace(seeds, seeds=b"")), True),
        (Rewriting(CommitmentList, lambda listed: CommitmentList(())), True),
        (Announcing(lambda update: replace(update, shares=Shares(b"?"))), False),
        (Malformed(lambda bias: bias * np.nan), False),
    ],
)
async def test_false_shares_or_an_unsound_update_cost_the_others_nothing(
    five_sites, cheat, contributes
):
    trained = {}
    sites = [recording(site, trained) for site in altered(five_sites, 4, adversary=cheat)]
    async with in_memory(sites) as federation:
        [round] = (await federation.run(rounds=1, **SUMMED)).rounds
        assert federation.clock.now() < 1
        assert_is_the_mean(federation, round, trained)
    assert used(round) == ALL - (set() if contributes else {"site-4"})


def reversed_shares(field):
    return lambda update: replace(
        update, shares=replace(update.shares, **{field: getattr(update.shares, field)[::-1]})
    )


@pytest.mark.parametrize(
    "spoil",
    [
        reversed_shares("encrypted"),
        reversed_shares("seed_hashes"),
        lambda update: replace(update, model=bytes(32)),
        "garbage",
    ],
)
async def test_garbage_loses_one_groups_round_and_accuses_nobody(tmp_path, monkeypatch, spoil):
    mask_update = masked_models.mask_update

    def garbage(base, update, weight, masks):
        return mask_update(base, update, weight, masks[1:] if weight == 7 else masks)

    class Marked(Adversary):
        def claimed_size(self, turn, examples):
            return 7

    monkeypatch.setattr(masked_models, "mask_update", garbage)
    cheat = Marked() if spoil == "garbage" else Announcing(spoil)
    sites = altered(digit_sites(tmp_path, 8), 6, adversary=cheat)
    roles = {f"site-{n}": {"roles": ["trainer"]} if n % 4 else {} for n in range(8)}
    async with in_memory(sites) as federation:
        job = await federation.submit(rounds=1, sites=roles, colluders=1, **SUMMED)
        [round] = (await federation.finish(job, seconds=60)).rounds
    assert {"site-0", "site-1", "site-2", "site-3"} <= used(round)
    assert "site-6" not in used(round)
    assert set(round.verdict.held_out_trainers) <= {"group 2"}


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda a: replace(a, sums=(replace(a.sums[0], model=bytes(32)),)), "misreports the sum"),
        (lambda a: replace(a, sums=(replace(a.sums[0], seeds=bytes(80)),)), "do not open"),
        (lambda a: replace(a, updates=a.updates[1:]), "leaves one of group 1 out"),
        (lambda a: replace(a, sums=()), "not one for each group"),
    ],
)
async def test_an_aggregator_cannot_misstate_a_sum(five_sites, change, reason):
    cheat = Rewriting(Assignment, lambda a: change(a) if a.sums else a)
    async with in_memory(altered(five_sites, 0, adversary=cheat)) as federation:
        history = await federation.finish(await federation.submit(rounds=1, **SUMMED), ["site-1"])
    assert reason in history.faults[0].reason
    assert used(history.rounds[0]) == ALL


async def test_sites_without_ports_or_a_witnesss_role_take_part(five_sites):
    sites = [replace_site(site, listens=n < 2) for n, site in enumerate(five_sites)]
    async with in_memory(sites) as federation:
        history = await federation.run(rounds=2, privacy="summed", settings=QUICK, witnesses=[])
        assert federation.clock.now() < 5
    assert all(used(round) == set(round.record.reports) == ALL for round in history.rounds)
    assert history.rounds[-1].accuracy > 0.7


@pytest.mark.parametrize(
    ("sites", "job", "cause"),
    [
        (2, {}, "fewer than 3 trainers"),
        (4, {"colluders": 3}, "fewer than 5 trainers.*lower `colluders`"),
        (4, {"colluders": 1, "privacy": "open"}, "`colluders` is for"),
    ],
)
async def test_a_job_whose_sums_would_hide_nobody_is_refused(five_sites, sites, job, cause):
    async with in_memory(five_sites[:sites]) as federation:
        with pytest.raises(FedjuryError, match=cause):
            await federation.submit(rounds=1, **SUMMED | job)


async def test_the_audit_rebuilds_each_model_from_the_sums(tmp_path):
    async with over_sockets(digit_sites(tmp_path / "data", 4), folder=tmp_path) as federation:
        history = await run_to_the_end(federation, rounds=2, privacy="summed", settings=QUICK)
    home = tmp_path / "site-1"
    result = await audit(home, OFFLINE)
    assert result.passed
    assert (result.jobs[0].updates, result.jobs[0].global_models) == (2, 3)
    traced = await trace(home, OFFLINE)
    assert [(update.share, update.epochs) for update in traced.updates] == [(1, ())] * 4
    path = model_file(home, history.rounds[0].record.sources["site-0"].model)
    path.write_bytes(flipped(path.read_bytes(), -1))
    assert ("altered", "update", 1, "group 1") in named(await audit(home, OFFLINE, data=False))
