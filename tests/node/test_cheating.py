"""Whole rounds with one dishonest member."""

import numpy as np
import pytest
from msgspec.structs import replace

from fedjury.node.harness import DIGITS, in_memory
from fedjury.node.transport.wire import Ask, Deliver, Frame
from fedjury.protocol.codec import decode
from fedjury.protocol.crypto.keys import Signer
from fedjury.protocol.evidence import Tally
from fedjury.protocol.ledger import Change
from fedjury.protocol.messages import Assignment, Commitment, Report, Update, read, sign
from fedjury.protocol.work import DataVersion, Inspection, Train
from fedjury.roles.adversary import Adversary
from fedjury.roles.attacks.aggregators import Censor, Equivocator, Staller, Tamperer
from fedjury.roles.attacks.sites import LabelFlipper, LyingTester
from tests.node.sites import QUICK, altered, phase

ALL = {f"site-{n}" for n in range(5)}


class Malformed(Adversary):
    def __init__(self, change):
        super().__init__()
        self.change = change

    def update(self, turn, base, trained):
        return trained | {"head.bias": self.change(trained["head.bias"])}


class Rewriting(Adversary):
    def __init__(self, kind, change):
        super().__init__()
        self.kind, self.change = kind, change

    def message(self, turn, peer, message):
        return self.change(message) if isinstance(message, self.kind) else message


class Announcing(Adversary):
    def __init__(self, change):
        super().__init__()
        self.change = change

    def announcement(self, turn, update):
        return self.change(update)


async def test_a_poisoner_and_a_liar_are_accused_but_nobody_else(five_sites):
    sites = altered(altered(five_sites, 3, adversary=LyingTester()), 4, adversary=LabelFlipper())
    async with in_memory(sites) as federation:
        history = await federation.run(rounds=8, privacy="open", settings=DIGITS)
    verdicts = [round.verdict for round in history.rounds]
    # Its first update, from a model that knows nothing, does the others no harm.
    assert [round.record.sources["site-4"].weight for round in history.rounds[1:]] == [0] * 7
    assert {name for verdict in verdicts for name in verdict.excluded_testers} == {"site-3"}
    assert {name for verdict in verdicts for name in verdict.held_out_trainers} == {"site-4"}
    assert (verdicts[-1].credits["site-3"], verdicts[-1].credits["site-4"]) == (0, 0)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda bias: bias * np.nan, "NaN"),
        (lambda bias: bias[:3], "shape"),
        (lambda bias: bias + 1e30, "head.bias"),
    ],
)
async def test_a_malformed_update_is_refused_by_name_and_the_round_goes_on(
    five_sites, change, reason
):
    async with in_memory(altered(five_sites, 2, adversary=Malformed(change))) as federation:
        history = await federation.run(rounds=1, privacy="open", settings=QUICK)
        assert federation.clock.now() < 5
    verdict = history.rounds[0].verdict
    # Honest training can diverge, so only a wrong shape proves a fault.
    refusal = (verdict.held_out_trainers if reason == "shape" else verdict.unused_updates)["site-2"]
    assert reason in refusal and "head.bias" in refusal
    assert verdict.weights and "site-2" not in verdict.weights


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"base": bytes(32)}, "not trained from the last committed model"),
        ({"examples": 0}, "no examples"),
        ({"cost": 0.5}, "misstates its cost"),
        ({"model_bytes": 10**12}, "far larger"),
    ],
)
async def test_an_update_that_cannot_be_right_is_refused_unfetched(five_sites, change, reason):
    liar = Announcing(lambda update: replace(update, **change))
    roles = {name: {} for name in ALL} | {"site-2": {"roles": ["trainer"]}}
    async with in_memory(altered(five_sites, 2, adversary=liar)) as federation:
        history = await federation.run(rounds=1, privacy="open", settings=QUICK, sites=roles)
    verdict = history.rounds[0].verdict
    refusals = verdict.unused_updates if reason == "no examples" else verdict.held_out_trainers
    assert reason in refusals["site-2"]


async def test_a_tampered_model_gets_no_quorum_and_the_next_aggregator_finishes(five_sites):
    async with in_memory(five_sites) as federation:
        honest = await federation.run(rounds=2, privacy="open", settings=QUICK)
    async with in_memory(altered(five_sites, 1, adversary=Tamperer())) as federation:
        history = await federation.run(rounds=2, privacy="open", settings=QUICK)
        assert federation.clock.now() < 5, "proof of the fault spares the timeout"
    second = history.rounds[1]
    assert (second.close.entry.author, second.aggregator) == ("site-1", "site-2")
    assert history.model == honest.model
    assert [(f.round, f.member) for f in history.faults] == [(2, "site-1")]
    assert "model that the evidence does not give" in history.faults[0].reason


async def test_an_aggregator_cannot_refuse_a_sound_update(five_sites):
    def slander(assignment):
        refused = (replace(u, inspection=Inspection("it smells")) for u in assignment.updates)
        return Assignment(tuple(refused))

    sites = altered(five_sites, 0, adversary=Rewriting(Assignment, slander))
    async with in_memory(sites) as federation:
        job = await federation.submit(rounds=1, privacy="open", settings=QUICK)
        history = await federation.finish(job, ["site-1"])
    verdict = history.rounds[0].verdict
    assert {*verdict.weights, *verdict.unused_updates} == ALL and "smells" not in repr(verdict)
    assert "misreports" in history.faults[0].reason


async def test_two_conflicting_messages_leave_proof(five_sites):
    class TwoFaced(Adversary):
        def message(self, turn, peer, message):
            lie = isinstance(message, Update) and peer != "site-0"
            return replace(message, examples=message.examples + 1) if lie else message

    async with in_memory(altered(five_sites, 4, adversary=TwoFaced())) as federation:
        job = await federation.submit(rounds=1, privacy="open", settings=QUICK)
        [fault] = (await federation.finish(job, ["site-1"])).faults
        registry = federation.nodes["site-1"].registry
    messages = [read(registry.domain, envelope) for envelope in fault.proof]
    assert fault.member == "site-4"
    assert {signed.signer for signed in messages} == {registry.members["site-4"].profile.address}
    assert abs(messages[0].message.examples - messages[1].message.examples) == 1


@pytest.mark.parametrize("cheat", [Staller(), Equivocator(), Censor(victim="site-3")])
async def test_a_cheating_aggregator_neither_holds_up_a_round_nor_leaves_anyone_out(
    five_sites, cheat
):
    async with in_memory(altered(five_sites, 1, adversary=cheat)) as federation:
        job = await federation.submit(rounds=2, privacy="open", settings=QUICK)
        history = await federation.finish(job, ["site-0"])
    record = history.rounds[1].record
    assert set(record.sources) == set(record.reports) == ALL


@pytest.mark.parametrize("kind", [Update, Commitment, Report])
async def test_witnesses_sign_nothing_that_omits_what_they_received(five_sites, kind):
    roles = {name: {"roles": ["trainer", "tester"]} for name in ALL} | {"site-0": {}}
    sites = altered(five_sites, 0, adversary=Censor(victim="site-3", kinds=(kind,)))
    async with in_memory(sites) as federation:
        job = await federation.submit(
            rounds=1, privacy="open", settings=QUICK, sites=roles, grace=1
        )
        await federation.clock.sleep(40)
        job_entry = federation.history("site-1", job).job_entry
    assert list(job_entry.quorum_certificates) == ([(1, "close")] if kind is Report else [])


@pytest.mark.parametrize("kind", [Update, Commitment, Report])
async def test_witnesses_forward_what_the_aggregator_missed(five_sites, kind):
    class Unlucky(Adversary):
        def delay(self, turn, peer, message):
            return np.inf if peer == "site-0" and isinstance(message, kind) else 0

    roles = {name: {"roles": ["trainer", "tester"]} for name in ALL} | {"site-0": {}}
    async with in_memory(altered(five_sites, 3, adversary=Unlucky())) as federation:
        history = await federation.run(
            rounds=1, privacy="open", settings=QUICK, sites=roles, grace=1
        )
    assert set(history.rounds[0].record.sources) == set(history.rounds[0].record.reports) == ALL


async def test_no_report_leaves_its_site_before_the_ledger_has_the_close(five_sites):
    seen = []
    async with in_memory(five_sites) as federation:
        federation.network.delay = (0, 0.1)

        def tap(source, target, data):
            frame = decode(Frame, data)
            if isinstance(frame, Ask) and isinstance(frame.request, Deliver):
                signed = read(federation.chain.domain, frame.request.envelope)
                if isinstance(signed.message, Report):
                    events = (entry.event for entry in federation.chain.entries)
                    closed = {e.round for e in events if getattr(e, "stage", "") == "close"}
                    seen.append(signed.envelope.round in closed)

        federation.network.tap = tap
        await federation.run(rounds=1, privacy="open", settings=QUICK)
    assert len(seen) >= 2 * 5 * 4
    assert all(seen)


async def test_a_report_other_than_the_one_committed_to_does_not_count(five_sites):
    cheat = Rewriting(Report, lambda report: replace(report, tallies=report.tallies[::-1]))
    roles = {name: {} for name in ALL} | {"site-3": {"roles": ["tester"]}}
    async with in_memory(altered(five_sites, 3, adversary=cheat)) as federation:
        history = await federation.run(
            rounds=1, privacy="open", settings=QUICK, sites=roles, witnesses=[], grace=1
        )
    assert set(history.rounds[0].record.reports) == ALL - {"site-3"}


@pytest.mark.parametrize(
    "lie",
    [lambda tallies: tallies[1:], lambda tallies: tuple(Tally(5, (6, 0)) for _ in tallies)],
)
async def test_a_report_out_of_bounds_does_not_count(five_sites, lie):
    class Impossible(Adversary):
        def report(self, turn, testing, tallies):
            return lie(tallies)

    async with in_memory(altered(five_sites, 3, adversary=Impossible())) as federation:
        history = await federation.run(rounds=1, privacy="open", settings=QUICK)
    assert set(history.rounds[0].record.reports) == ALL - {"site-3"}


async def test_a_site_does_not_take_a_false_model_even_from_a_quorum(five_sites):
    sites = altered(altered(five_sites[:3], 0, adversary=Tamperer()), 1, adversary=Tamperer())
    async with in_memory(sites) as federation:
        job = await federation.submit(rounds=1, privacy="open", settings=QUICK)
        await federation.clock.sleep(5)
        history, status = federation.history("site-2", job), federation.status("site-2")
    assert (history.job_entry.committed_rounds, history.rounds) == (1, ())
    assert "not the one that the updates give" in status.troubles[0]


async def test_a_trainer_cannot_use_up_its_share_to_stall_the_round(five_sites):
    roles = {name: {"roles": ["trainer", "tester"]} for name in ALL} | {"site-0": {}}
    async with in_memory(five_sites) as federation:
        federation.work_seconds = lambda site, request: isinstance(request, Train)
        job = await federation.submit(
            rounds=1, privacy="open", settings=QUICK, sites=roles, grace=1
        )
        await federation.until(lambda: phase(federation, "site-0", job) == (1, "training"))
        cheat = federation.nodes["site-4"]
        for model in (b"1" * 32, b"2" * 32):
            junk = Update(job.model, model, 100, 10, DataVersion(bytes(32), 1, 1), ())
            signed = sign(
                cheat.registry.domain, cheat.keyring.identity.signer, "site-4", job.id, 1, junk
            )
            await cheat.peers.ask("site-0", Deliver(signed.envelope))
        history = await federation.finish(job, seconds=30)
    assert [fault.member for fault in history.faults] == ["site-4"]


async def test_a_holder_of_falsely_signed_copies_is_passed_over(five_sites, monkeypatch):
    roles = {"site-0": {}, "site-1": {}, "site-2": {"roles": ["trainer"]}}
    async with in_memory(five_sites[:3]) as federation:
        cheat, former = federation.nodes["site-0"], Signer(b"7" * 32)
        profile = federation.chain.entries[0].event.profile
        federation.chain.apply(
            cheat.keyring.identity.signer, Change(replace(profile, address=former.address))
        )
        federation.chain.apply(former, Change(profile))
        stored = cheat.store.message

        def resigned(job, name):
            envelope = stored(job, name)
            return envelope and replace(envelope, signature=former.sign(name))

        monkeypatch.setattr(cheat.store, "message", resigned)
        job = await federation.submit(rounds=1, privacy="open", settings=QUICK, sites=roles)
        assert len((await federation.finish(job, ["site-2"], seconds=30)).rounds) == 1
