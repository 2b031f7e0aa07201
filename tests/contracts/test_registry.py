"""The contract's rules, on the real EVM. The Python rules must take each accepted call too."""

import shutil
import subprocess
import sys

import pytest
from eth_abi import encode
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from fedjury.contracts import abi
from fedjury.contracts.blocks import domain_of
from fedjury.contracts.embedded.evm import execute
from fedjury.contracts.embedded.inline import InlineChain
from fedjury.protocol.ledger import (
    Approve,
    Cancel,
    Carried,
    Change,
    Grant,
    Join,
    Post,
    Provenance,
    RefusedError,
    Remove,
    Started,
    Submit,
    Vote,
)
from fedjury.protocol.registry import Registry
from tests.contracts.members import EVERY_ROLE, invite, invitee, key, profile, settle, submit, word
from tests.contracts.networks import ROOT, npm_program

JOB = word("job")


class Federation:
    def __init__(self, names, job=None):
        self.now = 1000
        self.chain = InlineChain(key("a"), "a", profile("a"), lambda: self.now)
        self.registry = Registry(self.chain.domain)
        self.registry.apply_call(self.chain.entries)
        for name in names[1:]:
            self.do("a", Vote(invite(name)))
            self.do(invitee(name), Join(name, profile(name)))
        if job:
            self.do(job[0], submit("job", job))
            for name in job[1:]:
                self.do(name, Approve(JOB))

    def do(self, sender, call):
        """Return what followed the call's own event."""
        entries = self.chain.apply(key(sender) if isinstance(sender, str) else sender, call)
        assert entries[0].event == call
        self.registry.apply_call(entries)
        return [entry.event for entry in entries[1:]]

    def refuses(self, sender, call, reason):
        with pytest.raises(RefusedError, match=reason):
            self.do(sender, call)

    def vote(self, voters, motion):
        """Return, for each vote, whether it carried the motion."""
        return [self.do(voter, Vote(motion)) == [Carried(motion)] for voter in voters]

    def settle_call(self, round, stage, signers, author="a", **options):
        return settle(self.chain.domain, "job", round, stage, author, signers, **options)


def test_the_artifact_is_what_the_source_compiles_to(tmp_path):
    npm_program("solcjs")
    check = [sys.executable, ROOT / "scripts" / "compile_contract.py", "--check"]
    subprocess.run(check, check=True)
    (tmp_path / "Registry.sol").write_text(
        "// SPDX-License-Identifier: MIT\npragma solidity 0.8.39; contract Registry {}"
    )
    shutil.copy(ROOT / "contracts" / "Registry.json", tmp_path)
    stale = subprocess.run([*check, "--source", tmp_path / "Registry.sol"], capture_output=True)
    assert stale.returncode == 1 and b"not what its source compiles to" in stale.stderr


def test_the_founder_alone_admits_and_removes_until_a_job_starts():
    federation = Federation("abc")
    federation.refuses("b", Vote(invite("d")), "only the founder")
    federation.refuses("b", Vote(Remove("c")), "only the founder")
    federation.refuses("a", Vote(Remove("a")), "founder stays")
    assert federation.vote("a", Remove("c")) == [True]
    federation.refuses("c", submit("job", "ab"), "not a member")


def test_admission_takes_a_majority_once_a_job_has_started():
    federation = Federation("abcd", job="ab")
    assert federation.vote("ab", invite("e")) == [False, False]
    federation.refuses("b", Vote(invite("e")), "voted for this already")
    federation.refuses(invitee("e"), Join("e", profile("e")), "have not passed")
    assert federation.vote("d", invite("e")) == [True]
    federation.do(invitee("e"), Join("e", profile("e")))


def test_the_founder_cannot_keep_invitations_to_pack_the_jury():
    federation = Federation("ab")
    federation.vote("a", invite("c"))
    assert federation.do("a", submit("job", "a")) == [Started(JOB)]
    federation.refuses(invitee("c"), Join("c", profile("c")), "lapsed")
    assert federation.vote("ab", invite("c")) == [False, True]
    federation.do(invitee("c"), Join("c", profile("c")))


def test_an_invitation_is_for_one_use_one_name_and_a_while():
    federation = Federation("a")
    federation.vote("a", invite("b", expires=1010, required="b"))
    federation.vote("a", invite("c", expires=1010))
    federation.refuses(invitee("b"), Join("x", profile("b")), "another name")
    federation.now = 1009
    federation.do(invitee("b"), Join("b", profile("b")))
    federation.refuses(invitee("b"), Join("x", profile("x")), "has been used")
    federation.refuses("a", Vote(invite("b")), "has been used")
    federation.now = 1010
    federation.refuses(invitee("c"), Join("c", profile("c")), "expired")


def test_names_addresses_and_certificates_are_never_reused():
    federation = Federation("abc")
    federation.vote("a", Remove("b"))
    federation.do("c", Change(profile("new c")))
    federation.vote("a", invite("d"))
    federation.refuses(invitee("d"), Join("b", profile("d")), "name is taken")
    for address in (key("a").address, key("b").address, key("c").address, invitee("d").address):
        federation.refuses(
            invitee("d"), Join("d", replace(profile("d"), address=address)), "address is taken"
        )
    for certificate in (profile("b").certificate, invite("d").certificate):
        taken = replace(profile("d"), certificate=certificate)
        federation.refuses(invitee("d"), Join("d", taken), "certificate is taken")


def test_a_changed_key_takes_over_from_the_old_one():
    federation = Federation("abc", job="abc")
    federation.refuses("b", Change(profile("b")), "change nothing")
    federation.do("b", Change(profile("new b", ("[::1]:1", "bücher.example:2"))))
    federation.refuses("b", Provenance(JOB, 1, b"", b""), "not a member")
    federation.refuses("a", federation.settle_call(1, "close", "ab"), "not by one of")
    federation.do("a", federation.settle_call(1, "close", ["new b", "a"]))


def test_a_removed_members_vote_does_not_count():
    federation = Federation("abcde", job="a")
    assert federation.vote("de", invite("f")) == [False, False]
    assert federation.vote("abc", Remove("e")) == [False, False, True]
    assert federation.vote("ab", invite("f")) == [False, True]


def test_a_vote_can_be_repeated_once_removals_have_made_it_a_majority():
    federation = Federation("abcd", job="a")
    federation.vote("ab", invite("f"))
    federation.vote("abc", Remove("d"))
    assert federation.vote("a", invite("f")) == [True]


def test_the_quorum_shrinks_with_removals_but_stays_above_a_third():
    federation = Federation("abcdef", job="abcdef")
    federation.refuses("a", federation.settle_call(1, "close", "abc"), "too few")
    federation.vote("abcd", Remove("f"))
    federation.refuses("a", federation.settle_call(1, "close", "abf"), "not by one of")
    federation.do("a", federation.settle_call(1, "close", "cab"))
    federation.vote("abc", Remove("e"))
    federation.vote("abc", Remove("d"))
    federation.refuses("a", federation.settle_call(1, "record", "ab"), "too few")
    federation.do("a", federation.settle_call(1, "record", "abc"))


@pytest.mark.parametrize(
    ("roster", "reason"),
    [
        ((("a", ("trainer", "aggregator")),), "must be a witness"),
        ((("b", EVERY_ROLE),), "must have an endpoint"),
        ((("a", ("aggregator", "witness")),), "needs a trainer"),
        ((("a", ("trainer", "witness")),), "needs an aggregator"),
        ((("a", EVERY_ROLE), ("a", ("tester",))), "twice"),
        ((("a", EVERY_ROLE), ("nobody", ("tester",))), "not a member"),
        ((), "needs a trainer"),
    ],
)
def test_a_roster_that_cannot_work_is_refused(roster, reason):
    federation = Federation("ab")
    federation.do("b", Change(profile("b", ())))
    federation.refuses("a", Submit(JOB, roster, b""), reason)


def test_a_job_starts_with_its_last_approval():
    federation = Federation("abc")
    assert federation.do("c", submit("job", "ab")) == []
    federation.refuses("a", submit("job", "ab"), "submitted before")
    federation.refuses("c", Approve(JOB), "not on the job's roster")
    assert federation.do("a", Approve(JOB)) == []
    federation.refuses("a", Approve(JOB), "already")
    federation.refuses("a", federation.settle_call(1, "close", "ab"), "not started")
    federation.refuses("a", Provenance(JOB, 1, b"", b""), "not begun")
    assert federation.do("b", Approve(JOB)) == [Started(JOB)]


def test_a_job_is_cancelled_by_its_submitter_or_by_most_of_its_sites():
    federation = Federation("abcd", job="abc")
    federation.refuses("d", Vote(Cancel(JOB)), "not on the job's roster")
    assert federation.vote("bc", Cancel(JOB)) == [False, True]
    federation.refuses("a", federation.settle_call(1, "close", "ab"), "over")
    federation.do("d", submit("next", "abc"))
    assert federation.vote("d", Cancel(word("next"))) == [True]


def test_each_round_is_closed_and_then_recorded_until_the_last():
    federation = Federation("abc")
    federation.do("a", Submit(JOB, (("a", EVERY_ROLE), ("b", ("witness", "tester"))), b""))
    federation.do("b", Approve(JOB))
    federation.refuses("a", federation.settle_call(0, "close", "ab"), "not begun")
    federation.refuses("a", federation.settle_call(1, "record", "ab"), "close must come before")
    federation.refuses("b", federation.settle_call(1, "close", "ab", author="b"), "aggregators")
    federation.do("a", federation.settle_call(1, "close", "ba"))
    federation.refuses(
        "a", replace(federation.settle_call(1, "record", "ab"), last=True), "something else"
    )
    federation.refuses(
        "a", replace(federation.settle_call(1, "record", "ab"), sealed=b"x"), "something else"
    )
    federation.do("a", federation.settle_call(1, "record", "ab"))
    federation.refuses("a", federation.settle_call(1, "record", "ab", sealed=b"x"), "rewritten")
    federation.do("a", federation.settle_call(2, "close", "ab"))
    federation.do("a", federation.settle_call(2, "record", "ab", last=True))
    federation.refuses("a", federation.settle_call(3, "close", "ab"), "over")
    federation.refuses("b", Provenance(JOB, 1, b"", b""), "trainers")
    federation.do("a", Provenance(JOB, 1, b"late", b""))
    federation.refuses("a", Provenance(JOB, 1, b"again", b""), "rewritten")
    federation.refuses("a", Provenance(JOB, 3, b"", b""), "not begun")


def test_each_site_posts_once_on_a_topic_from_the_jobs_start():
    federation = Federation("abc")
    federation.do("a", submit("job", "ab"))
    federation.refuses("a", Post(JOB, 0, b"early"), "not started")
    federation.do("b", Approve(JOB))
    federation.refuses("c", Post(JOB, 0, b""), "not on the job's roster")
    federation.do("a", Post(JOB, 0, b""))
    federation.refuses("a", Post(JOB, 0, b"again"), "rewritten")
    federation.refuses("a", Post(JOB, 256, b""), "uint8|bits")
    federation.vote("a", Cancel(JOB))
    federation.do("a", Post(JOB, 255, b"after the end"))
    federation.do("b", Post(JOB, 0, b""))


def test_a_signature_with_another_recovery_id_is_refused():
    federation = Federation("a", job="a")
    close = federation.settle_call(1, "close", "a")
    (signature,) = close.signatures
    for bent in (signature[:64] + bytes([signature[64] + 27]), signature[:64], bytes(65)):
        federation.refuses("a", replace(close, signatures=(bent,)), "signature")


@pytest.mark.parametrize(
    ("call", "limit"),
    [
        (lambda size: submit("next", "a", sealed=bytes(size)), 256 * 1024),
        (lambda size: Post(JOB, 0, bytes(size)), 256 * 1024),
        (lambda size: Provenance(JOB, 1, b"", bytes(size)), 256 * 1024),
        (lambda size: Provenance(JOB, 1, bytes(size), b""), 16 * 1024),
        (lambda size: Change(replace(profile("a"), certificate=bytes(size))), 4096),
        (lambda size: Change(profile("a", ("h" * size,))), 2048),
        (lambda size: Vote(invite("b", required="𝄞" * size)), 64),
        (lambda size: Vote(Grant(JOB, "x" * size, b"certificate", JOB)), 64),
    ],
)
def test_every_field_has_a_limit(call, limit):
    federation = Federation("a", job="a")
    federation.refuses("a", call(limit + 1), "over|must have")
    federation.do("a", call(limit))


def test_a_roster_of_400_fits():
    names = ["a", *(f"hospital number {number}" for number in range(399))]
    federation = Federation(names, job=names)
    federation.refuses("a", federation.settle_call(1, "close", names[:200]), "too few")
    federation.do("a", federation.settle_call(1, "close", names[199:], sealed=bytes(100_000)))


def run_raw(code, storage, data):
    place = {"sender": key("a").address, "gas": 10**8, "number": 1, "time": 1}
    domain = domain_of(key("a").address)
    return execute(domain, code, lambda slot: storage.get(slot, 0), data=data, **place)


@pytest.fixture(scope="module")
def deployed():
    outcome = run_raw(b"", {}, abi.encode_founding(Join("a", profile("a"))))
    return outcome.output, dict(outcome.writes)


EDGES = st.sampled_from(bytes.fromhex("00417f808f909fa0bfc0c1c2dfe0e1ecedeeeff0f1f4f5ff"))


@settings(derandomize=True, max_examples=400, deadline=None, database=None)
@given(
    st.sampled_from([0, 30, 31, 32]),
    st.one_of(
        st.lists(EDGES, min_size=1, max_size=4).map(bytes),
        st.tuples(EDGES, EDGES, st.sampled_from([b"", b"\x80", b"\xbf\x80"])).map(
            lambda parts: bytes(parts[:2]) + parts[2]
        ),
        st.text(min_size=1, max_size=40).map(str.encode),
    ),
)
def test_the_contract_takes_a_name_exactly_if_python_can_read_it(deployed, padding, tail):
    raw = b"x" * padding + tail
    try:
        readable = len(raw.decode()) <= 64
    except UnicodeDecodeError:
        readable = False
    fields = (invitee("b").address, b"certificate", 99, raw)
    data = abi.encode_call(Vote(invite("b")))[:4] + encode(
        ("address", "bytes", "uint64", "bytes"), fields
    )
    assert run_raw(*deployed, data).succeeded == (readable and raw != b"a")
