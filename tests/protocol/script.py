"""One member's round, stepped by hand. Nothing is sent, saved or timed: a test plays the rest."""

import hashlib

from fedjury.contracts.embedded.inline import InlineChain
from fedjury.protocol import ledger
from fedjury.protocol.codec import encode
from fedjury.protocol.crypto.keys import Signer
from fedjury.protocol.crypto.sealing import AssociatedData, fingerprint, seal
from fedjury.protocol.evidence import Tally
from fedjury.protocol.job import Job, Metric, Participant, Rule, Rules, WorkloadSpec
from fedjury.protocol.messages import (
    AssignedUpdate,
    Assignment,
    Close,
    Commitment,
    Endorsement,
    ListedCommitment,
    Proposal,
    Report,
    Update,
    UpdateCommitment,
    commitment_to,
    sign,
)
from fedjury.protocol.registry import Registry
from fedjury.protocol.round import actions, results
from fedjury.protocol.round.context import RoundContext, RoundStart
from fedjury.protocol.round.cutoff import EntryBody
from fedjury.protocol.round.state import LocalMember, RoundState, Sender
from fedjury.protocol.round.step import step
from fedjury.protocol.round.timeouts import Tick
from fedjury.protocol.work import DataVersion, Inspection

MEMBERS = "abcd"
GRACE = 30
SOUND = Inspection(step=1.0)


def word(text):
    return hashlib.sha256(text.encode()).digest()


SIGNERS = {name: Signer(word(name)) for name in MEMBERS}
KEYS = {name: word(f"key of {name}") for name in MEMBERS}
JOB = Job(
    format=2,
    name="job",
    nonce=b"",
    roster=tuple(Participant(m, ("trainer", "tester", "aggregator", "witness")) for m in MEMBERS),
    workload=WorkloadSpec("any", "main", {}, (Metric("accuracy", 1, 1, True),)),
    rules=Rules(Rule("jury", 2), Rule("jury", 2), Rule("none", 2), Rule("mean", 1)),
    model=word("base"),
    model_bytes=100,
    rounds=2,
    seed=0,
    grace=GRACE,
)


def profile(name):
    return ledger.Profile(
        SIGNERS[name].address, f"certificate of {name}".encode(), word(name), ("x:1",)
    )


def update_of(name):
    data = DataVersion(word(name), 50, 0)
    return Update(JOB.model, word(f"of {name}"), 100, 50, data, (), word(f"salt of {name}"))


class Script:
    """Round 1 of a job of four members in every role, so `a` leads and three make a quorum."""

    def __init__(self, me):
        self.me, self.now, self.offline = me, 0.0, {}
        self.chain = InlineChain(SIGNERS["a"], "a", profile("a"), clock=lambda: 1)
        self.registry = Registry(self.chain.domain)
        for name in MEMBERS[1:]:
            invitee = Signer(word(f"invitation of {name}"))
            self.write("a", ledger.Vote(ledger.Invite(invitee.address, invitee.address, 2**40)))
            self.chain.apply(invitee, ledger.Join(name, profile(name)))
        self.write("a", ledger.Submit(JOB.id, tuple((p.member, p.roles) for p in JOB.roster), b"?"))
        for name in MEMBERS[1:]:
            self.write(name, ledger.Approve(JOB.id))
        job_entry = self.registry.jobs[JOB.id]
        self.context = RoundContext(self.registry, job_entry, JOB, RoundStart.first(JOB))
        self.state = self.empty_state()
        self.updates = {name: self.signed(name, update_of(name)) for name in MEMBERS}
        self.reports = {}

    def empty_state(self):
        keys = {fingerprint(key): key for key in KEYS.values()}
        site = LocalMember(self.me, SIGNERS[self.me], KEYS[self.me], keys)
        return RoundState(self.context, site, self.now)

    def write(self, member, call):
        self.chain.apply(SIGNERS[member], call)
        for entry in self.chain.entries[self.registry.position :]:
            self.registry.apply(entry)

    def signed(self, author, message):
        return sign(self.registry.domain, SIGNERS[author], author, JOB.id, 1, message)

    def receive(self, author, message):
        signed = self.signed(author, message)
        if self.state.admits(signed, Sender(author)):
            self.state.add(signed)
        return signed

    def step(self, kind=object):
        """Sign what the round asks for, as a driver would, and return its other actions."""
        while True:
            self.tick = Tick(self.now, self.offline)
            wanted = step(self.state, self.tick)
            signing = [action for action in wanted if isinstance(action, actions.Sign)]
            doubted = {action.member for action in wanted if isinstance(action, actions.Recheck)}
            if doubted and kind is not actions.Recheck:
                self.state.rechecked |= doubted
            elif not signing:
                return [action for action in wanted if isinstance(action, kind)]
            for action in signing:
                self.receive(self.me, action.message)

    def sent(self, kind):
        """Who is sent a message of this kind, with its author: {(peer, author), ...}."""
        sends = self.step(actions.Send)
        return {(s.peer, s.signed.author) for s in sends if isinstance(s.signed.message, kind)}

    def accused(self):
        return {action.member: action.reason for action in self.step(actions.Accuse)}

    # What the other members do.

    def announce(self, trainers=MEMBERS):
        """They have trained, and send their commitments."""
        for name in trainers:
            if name == self.me:
                self.receive(name, self.updates[name].message)
            self.receive(name, UpdateCommitment(commitment_to(self.updates[name])))

    def listed(self, name, update=None):
        commitment = commitment_to(update or self.updates[name])
        signature = self.signed(name, UpdateCommitment(commitment)).envelope.signature
        return ListedCommitment(name, commitment, signature)

    def enter(self, trainers, listed):
        body = encode(EntryBody(b"sealed", tuple(listed)))
        for name in trainers:
            self.write(name, ledger.Provenance(JOB.id, 1, b"sealed", body))

    def train(self, trainers=MEMBERS, inspected=True):
        """They reveal their updates, after a cut-off that names every member's."""
        if not self.context.cutoff:
            self.enter("abc", map(self.listed, MEMBERS))
        for name in trainers:
            self.receive(name, self.updates[name].message)
            if inspected:
                self.state.inspections[self.updates[name].id] = SOUND

    def assignment(self, trainers=MEMBERS, inspection=SOUND):
        updates = (self.updates[trainer] for trainer in trainers)
        return Assignment(
            tuple(AssignedUpdate(u.author, u.id, inspection, u.message.salt) for u in updates)
        )

    def commit(self, assignment, testers=MEMBERS, correct=8):
        """Return the close. Only this member's own report is among its messages so far."""
        tasks = results.tasks(self.context, assignment, self.state.messages)
        commitments = {}
        for name in testers:
            report = Report(assignment.id, (Tally(10, (correct,)),) * len(tasks), word(name))
            self.reports[name] = (self.receive if name == self.me else self.signed)(name, report)
            commitment = Commitment(assignment.id, commitment_to(self.reports[name]))
            commitments[name] = self.receive(name, commitment).id
        return Close(assignment, commitments)

    def reveal(self, testers=MEMBERS):
        for name in testers:
            self.receive(name, self.reports[name].message)

    def proposal(self, author, stage, value):
        where = AssociatedData(self.registry.domain, JOB.id, 1, author, stage)
        return Proposal(stage, 0, seal(KEYS[author], where, value))

    def endorse(self, proposal, witnesses):
        for name in witnesses:
            signature = SIGNERS[name].sign(self.state.digest_to_sign(proposal))
            self.receive(name, Endorsement(proposal.id, signature))

    def settle(self, stage, value, last=False):
        """`a` writes a close or a record to the ledger, with a quorum."""
        sealed = self.proposal("a", stage, value).sealed
        digest = ledger.endorsement_digest(
            self.registry.domain, JOB.id, 1, stage, last, "a", sealed
        )
        signatures = tuple(SIGNERS[name].sign(digest) for name in "acd")
        self.write("a", ledger.Settle(JOB.id, 1, stage, last, sealed, signatures))

    def compute(self):
        """Judge and average as the round asks. Return the last record that was built."""
        state, record = self.state, None
        while wanted := self.step(actions.JudgeReports | actions.BuildModel):
            key = wanted[0].reports
            inputs = (self.context, state.close, dict(key), state.messages)
            if isinstance(wanted[0], actions.JudgeReports):
                state.judgements[key] = results.judge(*inputs)
            else:
                record = results.record(*inputs, state.judgements[key], word("average"), 100)
                state.records[key] = record
        return record
