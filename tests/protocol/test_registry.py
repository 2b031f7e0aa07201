"""A node takes neither the ledger's word for a quorum nor a peer's for a signature."""

import pickle

import pytest
from msgspec.structs import replace

from fedjury.protocol import ledger
from fedjury.protocol.crypto.keys import Signer
from fedjury.protocol.errors import InvalidError
from fedjury.protocol.job import Job, Participant, Rule, Rules, WorkloadSpec
from fedjury.protocol.messages import Assignment, Commitment, read, sign
from fedjury.protocol.registry import Registry
from fedjury.protocol.registry.state import EVERY_ROUND
from fedjury.protocol.round.context import RoundContext, RoundStart
from fedjury.protocol.round.validate import check_message

DOMAIN = ledger.Domain(7, b"r" * 20)
SIGNERS = {name: Signer(name.encode() * 32) for name in "abcde"}
PARTICIPANTS = (
    Participant("a", ("trainer", "aggregator", "witness")),
    Participant("b", ("tester", "witness")),
    Participant("c", ("tester", "witness")),
)
JOB = Job(
    format=1,
    name="job",
    nonce=b"",
    roster=PARTICIPANTS,
    workload=WorkloadSpec("classifier", "main", {}),
    rules=Rules(*[Rule("jury", 1)] * 4),
    model=bytes(32),
    model_bytes=0,
    rounds=2,
    seed=0,
)
COMMITMENT = Commitment(bytes(32), None)


def record(registry, author, event, sender=None):
    sender = sender or registry.members[author].profile.address
    registry.apply(ledger.Entry(author, event, sender, 1, 0, bytes(32)))


def profile(key):
    return ledger.Profile(SIGNERS[key].address, key.encode(), bytes(32), ("host:1",))


@pytest.fixture
def registry():
    registry = Registry(DOMAIN)
    record(registry, "a", ledger.Join("a", profile("a")), SIGNERS["a"].address)
    for name in "bcd":
        invite = ledger.Invite(name.encode() * 20, b"invitation " + name.encode(), 1)
        record(registry, "a", ledger.Vote(invite))
        record(registry, "a", ledger.Carried(invite))
        record(registry, name, ledger.Join(name, profile(name)), invite.address)
    record(
        registry, "a", ledger.Submit(JOB.id, tuple((s.member, s.roles) for s in PARTICIPANTS), b"")
    )
    for name in "bc":
        record(registry, name, ledger.Approve(JOB.id))
    record(registry, "c", ledger.Started(JOB.id))
    return registry


def settle(signers, round=1, stage="close"):
    signed = ledger.endorsement_digest(DOMAIN, JOB.id, round, stage, False, "a", b"sealed")
    signatures = tuple(SIGNERS[name].sign(signed) for name in signers)
    return ledger.Settle(JOB.id, round, stage, False, b"sealed", signatures)


def context(registry, round=1):
    return RoundContext(
        registry, registry.jobs[JOB.id], JOB, replace(RoundStart.first(JOB), round=round)
    )


@pytest.mark.parametrize(
    "false",
    [
        settle("a"),
        settle("aa"),
        settle("ad"),
        settle("ab", round=2),
        settle("ab", stage="record"),
        replace(settle("ab"), sealed=b"other"),
    ],
)
def test_a_certificate_that_the_contract_cannot_have_taken_is_noticed(registry, false):
    with pytest.raises(ledger.HistoryError):
        record(registry, "a", false)


def test_a_certificate_names_its_signers(registry):
    record(registry, "a", settle("ca"))
    assert registry.jobs[JOB.id].quorum_certificates[1, "close"].signers == ("a", "c")


@pytest.mark.parametrize(
    "change", [{"author": "c"}, {"round": 2}, {"job": b"k" * 32}, {"body": b"\x80"}]
)
def test_a_signed_message_cannot_be_altered(registry, change):
    signed = sign(DOMAIN, SIGNERS["b"], "b", JOB.id, 1, COMMITMENT)
    check_message(context(registry), read(DOMAIN, signed.envelope))
    with pytest.raises(InvalidError):
        check_message(context(registry), read(DOMAIN, replace(signed.envelope, **change)))


@pytest.mark.parametrize(
    ("domain", "job", "round"),
    [(ledger.Domain(8, DOMAIN.registry), JOB.id, 1), (DOMAIN, b"k" * 32, 1), (DOMAIN, JOB.id, 2)],
)
def test_a_signed_message_cannot_be_replayed_elsewhere(registry, domain, job, round):
    envelope = sign(domain, SIGNERS["b"], "b", job, round, COMMITMENT).envelope
    with pytest.raises(InvalidError, match="not signed by b"):
        check_message(context(registry), read(DOMAIN, replace(envelope, job=JOB.id, round=1)))


def test_a_member_speaks_only_in_its_own_roles(registry):
    with pytest.raises(InvalidError, match="role"):
        check_message(context(registry), sign(DOMAIN, SIGNERS["b"], "b", JOB.id, 1, Assignment(())))


def test_a_replaced_key_counts_to_the_end_of_the_round_and_no_longer(registry):
    record(registry, "b", ledger.Change(profile("e")))
    check_message(context(registry), sign(DOMAIN, SIGNERS["b"], "b", JOB.id, 1, COMMITMENT))
    record(registry, "a", settle("ae"))
    record(registry, "a", settle("ae", stage="record"))
    check_message(context(registry, 2), sign(DOMAIN, SIGNERS["e"], "b", JOB.id, 2, COMMITMENT))
    with pytest.raises(InvalidError, match="not signed by b"):
        check_message(context(registry, 2), sign(DOMAIN, SIGNERS["b"], "b", JOB.id, 2, COMMITMENT))


def test_a_members_own_job_takes_only_bits_of_the_others_memory(registry):
    registry.sheds, alone = lambda job: EVERY_ROUND, b"j" * 32
    roster = (("d", ("trainer", "aggregator", "witness")),)
    record(registry, "d", ledger.Submit(alone, roster, b""))
    record(registry, "d", ledger.Started(alone))
    sender, before = SIGNERS["d"].address, len(pickle.dumps(registry.jobs[alone]))

    def write(call):
        entry = ledger.Entry("d", call, sender, 1, 0, registry.position.to_bytes(32))
        registry.apply_call([entry], verify_signatures=False)

    settles = (
        ledger.Settle(alone, round, stage, False, b"", ())
        for round in range(1, 257)
        for stage in ("close", "record")
    )
    late = (ledger.Provenance(alone, round, b"k" * 40, b"") for round in range(256, 0, -1))
    calls = [*settles, *late, *(ledger.Post(alone, topic, b"") for topic in range(256))]
    for call in calls:
        write(call)
    assert registry.jobs[alone].committed_rounds == 256
    assert len(pickle.dumps(registry.jobs[alone])) - before < len(calls) / 4
    for call in (*calls[::50], ledger.Post(alone, 2**60, b"")):
        with pytest.raises(InvalidError):
            write(call)


def test_old_rounds_are_packed_and_read_the_same(registry):
    job, positions = registry.jobs[JOB.id], {}
    job.shed(EVERY_ROUND)

    def enter(round):
        record(registry, "a", ledger.Provenance(JOB.id, round, b"k" * 40, b"sealed"))
        positions[round] = {"a": registry.position}

    for round in range(1, 101):
        if round != 5:
            enter(round)
        if round == 70:  # Late, into a block that has been packed.
            assert ("a", 5) not in job.provenance
            enter(5)
        for stage in ("close", "record"):
            record(registry, "a", settle("ab", round, stage))
    assert len(job.provenance._open) == 100 - 64
    assert dict(job.provenance_order) == positions
    assert set(job.provenance) == {("a", round) for round in positions}
    assert (job.committed_rounds, len(job.provenance)) == (100, 100)
    assert job.opened_at(2) == positions[1]["a"] + 2
    assert job.quorum_certificates[40, "close"].signers == ("a", "b")
    assert job.provenance["a", 5].event.round == 5
    assert job.provenance_keys == {"a": [b"k" * 32]}
    with pytest.raises(ledger.HistoryError):
        enter(6)
