"""Registry.sol on the real EVM and the Python rules must agree on random calls, right and wrong.

They must take the same calls with the same outcomes, and refuse the others for the same reason.
"""

import hashlib
import random
import re
from itertools import count
from typing import get_args

import pytest
from msgspec.structs import replace

from fedjury.contracts.abi import NO_FOUNDER
from fedjury.contracts.embedded.inline import InlineChain
from fedjury.contracts.embedded.replay import loading_calls
from fedjury.contracts.ethereum import HALF_ORDER
from fedjury.protocol.errors import InvalidError
from fedjury.protocol.ledger import (
    Approve,
    Call,
    Cancel,
    Carried,
    Change,
    Dismiss,
    Entry,
    Grant,
    HistoryError,
    Inherit,
    Invite,
    Join,
    Leave,
    Motion,
    Moved,
    Post,
    Provenance,
    RefusedError,
    Remove,
    Revoke,
    Started,
    Submit,
    Vote,
    Withdraw,
)
from fedjury.protocol.registry import Registry
from fedjury.protocol.succession import inheritance
from tests.contracts.members import EVERY_ROLE, key, profile, settle, word
from tests.contracts.networks import ROOT

SEEDS, CALLS = 8, 170
UNREACHED = {
    # Bytes that no Python call encodes to.
    "the roster is malformed",
    "a signature is malformed",
    "text must be UTF-8",
    "the new key cannot receive coins",
    # Thousands of members.
    "the federation is full",
    "the roster has over 2,000 seats",
    # A view.
    "the member has no such record",
}


class Calls:
    """Draws calls that are mostly right for the state, with each field now and then wrong."""

    def __init__(self, seed, registry):
        self.random = random.Random(seed)
        self.registry = registry
        self.size = 2 + seed % 6
        self.now = 1000
        self.labels = {key("0").address: "0"}
        """Of every key so far, by address."""
        self.invitees = []
        self.motions = []
        self.certificates = [profile("0").certificate]
        self.serial = count(1)

    def mostly(self, right, *wrong, chance=0.07):
        return self.random.choice(wrong) if self.random.random() < chance else right

    def pick(self, items, otherwise):
        return self.random.choice(list(items) or [otherwise])

    def member(self, among=None):
        members = self.registry.members
        current = filter(self.registry.is_member, members if among is None else among)
        return self.mostly(self.pick(current, "0"), *members)

    def label(self, name):
        return self.labels[self.registry.members[name].profile.address]

    def sender(self, among=None):
        return self.mostly(self.label(self.member(among)), *self.labels.values(), chance=0.03)

    def new_label(self):
        label = str(next(self.serial))
        self.labels[key(label).address] = label
        return label

    def address(self, label):
        return self.mostly(key(label).address, bytes(20), *self.labels, chance=0.15)

    def certificate(self, label):
        own = profile(label).certificate
        self.certificates.append(own)
        taken = self.pick(self.certificates, own), profile("auditor").certificate
        return self.mostly(self.mostly(own, *taken, chance=0.2), b"", bytes(4097))

    def profile(self, label):
        endpoints = self.mostly(("host:1",), (), (), ("é" * 1024,), ("é" * 1024, "x"), chance=0.2)
        address, certificate = self.address(label), self.certificate(label)
        return replace(profile(label, endpoints), address=address, certificate=certificate)

    def name(self, right):
        return self.mostly(right, "", "é" * 64, "é" * 65, "0", self.member(), chance=0.2)

    def sealed(self):
        return self.mostly(b"sealed", bytes(256 * 1024 + 1), chance=0.05)

    def job(self, *states):
        """Return a job's label and its roster."""
        jobs = {f"job {n}": job for n, job in enumerate(self.registry.jobs.values())}
        fitting = [label for label, job in jobs.items() if job.state in states][-2:]
        label = self.mostly(self.pick(fitting, "job 0"), "unknown", *jobs, chance=0.15)
        return label, jobs.get(label)

    def vote(self, motion):
        self.motions.append(motion)
        return self.vote_again(motion)

    def vote_again(self, motion=None):
        carried = self.pick(self.motions, Remove("0"))
        motion = motion or self.mostly(
            self.pick(self.registry.motions, carried), carried, chance=0.3
        )
        voters = None if self.registry.governed else self.mostly(["0"], None, chance=0.2)
        return self.sender(voters), Vote(motion)

    def invite(self):
        label = self.new_label()
        self.invitees.append(label)
        expires = self.now + self.mostly(1000, 0, 1, 20, 20, chance=0.3)
        name = self.name(self.random.choice(["", label]))
        return self.vote(Invite(self.address(label), self.certificate(label), expires, name))

    def join(self):
        invited = [self.labels[address] for address in self.registry.invitations]
        label = self.mostly(self.pick(invited, "0"), "0", *self.invitees, chance=0.2)
        invite = self.registry.invitations.get(key(label).address)
        if invite and self.now < invite.expires < self.now + 30:
            self.now = invite.expires - self.random.randint(0, 1)
        return label, Join(self.name(label), self.profile(self.new_label()))

    def change(self):
        name = self.member()
        same = self.registry.members[name].profile
        choices = [same, replace(same, endpoints=("moved:1",)), self.profile(self.new_label())]
        return self.label(name), Change(self.random.choice([*choices, choices[-1]]))

    def remove(self):
        return self.vote(Remove(self.mostly(self.member(), "nobody")))

    def cancel(self):
        return self.vote(Cancel(word(self.job("proposed", "running")[0])))

    def grant(self):
        job, certificate = word(self.job("running")[0]), self.certificate("auditor")
        return self.vote(Grant(job, self.name("auditor"), certificate, job))

    def retraction(self):
        label, job = self.job("proposed", "running", "running")
        auditor = hashlib.sha256(profile("auditor").certificate).digest()
        invited = self.pick((key(label).address for label in self.invitees), bytes(20))
        calls = [
            Leave(),
            Withdraw(word(label)),
            Withdraw(word(label)),
            Dismiss(word(label), auditor),
        ]
        calls += [Revoke(self.mostly(invited, *self.labels, chance=0.2))]
        call = self.mostly(self.random.choice(calls), Inherit(b"", bytes(64), True))
        return self.sender(job.roles if job else None), call

    def submit(self):
        names = [name for name in self.registry.members if self.random.random() < 0.8]
        names = [name for name in names if self.mostly(self.registry.is_member(name), True)]
        names += self.mostly([], names[:1], ["nobody"], ["x" * 50_000] * 3, chance=0.15)
        partial = [("trainer",), ("tester", "witness"), ("aggregator",), ("aggregator", "witness")]
        roster = tuple((name, self.mostly(EVERY_ROLE, *partial, chance=0.25)) for name in names)
        job = self.mostly(f"job {len(self.registry.jobs)}", "job 0" if self.registry.jobs else "")
        # Two long fields would be more than the ABI carries, and never reach the contract.
        sealed = b"" if "x" * 50_000 in names else self.sealed()
        return self.sender(), Submit(word(job or "job 0"), roster, sealed)

    def approve(self):
        label, job = self.job("proposed")
        awaited = [name for name in job.roles if name not in job.approvals] if job else None
        return self.sender(awaited), Approve(word(label))

    def round(self, job):
        round = job.committed_rounds + 1 if job else 1
        return self.mostly(round, 0, round - 1, round + 1, chance=0.2)

    def provenance(self):
        label, job = self.job("running", "finished")
        data = self.mostly(bytes(16 * 1024), bytes(16 * 1024 + 1), chance=0.2)
        return self.sender(), Provenance(word(label), self.round(job), data, self.sealed())

    def post(self):
        label, _ = self.job("running", "cancelled")
        return self.sender(), Post(word(label), self.random.choice([0, 255]), self.sealed())

    def settle(self):
        label, job = self.job("running")
        author = self.member(job.roles if job else None)
        stages = ["close", "record"][:: -1 if job and len(job.quorum_certificates) % 2 else 1]
        witnesses = [
            w for w in (job.witnesses if job else ()) if self.mostly(job.takes_part(w), True)
        ]
        number = self.mostly(len(witnesses) // 2 + 1, len(witnesses) // 2, chance=0.2)
        signers = [
            self.label(name)
            for name in self.random.sample(witnesses, k=min(number, len(witnesses)))
        ]
        others = [name for name in self.registry.accounts.values() if name not in witnesses]
        signers += self.mostly([], signers[:1], [self.pick(self.labels.values(), "")], chance=0.2)
        if others and self.random.random() < 0.3:
            signers.append(self.label(self.random.choice(others)))
        last, sealed = self.random.random() < 0.25, self.sealed()
        domain, round = self.registry.domain, self.round(job)
        call = settle(domain, label, round, self.mostly(*stages), author, signers, last, sealed)
        mirrored = tuple(map(mirror_signature, call.signatures))
        return self.label(author), self.mostly(
            call, replace(call, last=not last), replace(call, signatures=mirrored), chance=0.15
        )

    def draw(self):
        """Return a sender's key and its call."""
        self.now += self.random.random() < 0.5
        kinds = [self.invite, self.join, self.change, self.remove, self.vote_again]
        if len(self.registry.members) < self.size and not self.registry.jobs:
            kinds += [self.invite, self.join] * 6
        else:
            kinds += [self.submit, self.cancel, self.grant, self.post, self.provenance]
            kinds += [self.retraction] * 2
            states = {job.state for job in self.registry.jobs.values()}
            kinds += [self.approve] * 5 * ("proposed" in states) + [self.vote_again] * 3
            kinds += (
                [self.settle] * 5 + [self.provenance] if "running" in states else [self.submit] * 2
            )
        label, call = self.random.choice(kinds)()
        return key(label), call


def mirror_signature(signature):
    """The other valid signature with the same `r`, which `ecrecover` takes too."""
    s = 2 * HALF_ORDER + 1 - int.from_bytes(signature[32:64])
    return signature[:32] + s.to_bytes(32) + bytes([signature[64] ^ 1])


def with_either_outcome(entry):
    call = entry.event
    motion = call.motion if isinstance(call, Vote) else None
    outcome = Carried(motion) if motion else Started(getattr(call, "job", bytes(32)))
    return [entry], [entry, replace(entry, event=outcome)]


def succeed(old, first, authority):
    """A successor must take and refuse just what the rules do, given all of the past."""
    chain = InlineChain(key(authority), NO_FOUNDER.name, NO_FOUNDER.profile, old.clock)
    inherited = inheritance(old.entries, "0", chain.domain)
    for call in loading_calls(first, inherited):
        chain.apply(key(authority), call)
    chain.entries[:] = inherited
    return chain


def compare(seed):
    """Return the reasons for which calls were refused, and the kinds of event that were logged."""
    chain = InlineChain(key("0"), "0", profile("0"), lambda: 0)
    registry, follower = Registry(chain.domain), Registry(chain.domain)
    calls = Calls(seed, registry)
    chain.clock = lambda: calls.now
    registry.apply_call(chain.entries)
    follower.apply(chain.entries[0])
    reasons = set()
    for number in range(CALLS):
        if seed % 2 and number in (CALLS // 3, CALLS // 2):
            chain = succeed(chain, registry.domain, f"authority {number}")
            registry.apply_call(chain.entries[-1:])
            follower.apply(chain.entries[-1])
        signer, call = calls.draw()
        try:
            entries = chain.apply(signer, call)
        except RefusedError as refusal:
            reason = str(refusal).partition(": ")[2]
            reasons.add(reason)
            author = getattr(call, "name", registry.accounts.get(signer.address, "nobody"))
            entry = Entry(author, call, signer.address, 0, calls.now, bytes(32))
            for forged in with_either_outcome(entry):
                with pytest.raises(InvalidError) as caught:
                    registry.apply_call(forged)
                assert reason.startswith(str(caught.value)), (seed, type(call))
            with pytest.raises(HistoryError):
                follower.apply(entry)
            continue
        misattributed = [replace(entry, author="another") for entry in entries]
        for forged in (*with_either_outcome(entries[0]), misattributed):
            if forged != entries:
                with pytest.raises(InvalidError):
                    registry.apply_call(forged)
        registry.apply_call(entries)
        for entry in entries:
            if entry is not entries[0]:
                with pytest.raises(HistoryError):  # a call in the place of its outcome
                    follower.apply(entries[0])
            follower.apply(entry)
    assert vars(follower) | {"_outcome_due": None} == vars(registry) | {"_outcome_due": None}
    events = [entry.event for entry in chain.entries]
    return reasons, {
        type(getattr(event, "motion", event)) for event in events if not isinstance(event, Vote)
    }


def test_the_python_rules_agree_with_the_contract():
    reasons, kinds = (
        set().union(*found) for found in zip(*map(compare, range(SEEDS)), strict=True)
    )
    source = (ROOT / "contracts" / "Registry.sol").read_text()
    every_reason = set(re.findall(r'require\([^;"]*"([^"]+)"', source))
    assert every_reason - reasons == UNREACHED
    assert kinds == {*get_args(Call), *get_args(Motion), Started, Moved} - {Vote, Inherit}


def test_the_python_rules_refuse_a_roster_too_long_to_draw_in_the_contracts_words():
    chain = InlineChain(key("0"), "0", profile("0"), lambda: 0)
    registry = Registry(chain.domain)
    registry.apply_call(chain.entries)
    call = Submit(word("job"), (("0", EVERY_ROLE),) * 2001, b"")
    with pytest.raises(InvalidError) as caught:
        registry.apply_call([replace(chain.entries[0], event=call)])
    assert str(caught.value) in UNREACHED
