"""Members with fixed keys, and the calls that they make."""

import hashlib
from functools import cache

from fedjury.protocol.crypto.keys import Signer
from fedjury.protocol.ledger import Invite, Profile, Settle, Submit, endorsement_digest

EVERY_ROLE = ("trainer", "tester", "aggregator", "witness")
FAR = 2**40


def word(label):
    return hashlib.sha256(label.encode()).digest()


@cache
def key(label):
    return Signer(word(label))


def profile(label, endpoints=("site.example:7000",)):
    return Profile(key(label).address, b"certificate of " + word(label), word(label), endpoints)


def invitee(name):
    """The one-time key of `name`'s invitation."""
    return key(f"invitation for {name}")


def invite(name, expires=FAR, required=""):
    return Invite(invitee(name).address, b"invitation " + word(name), expires, required)


def submit(job, names, sealed=b"sealed job"):
    return Submit(word(job), tuple((name, EVERY_ROLE) for name in names), sealed)


def settle(domain, job, round, stage, author, signers, last=False, sealed=b"sealed"):
    digest = endorsement_digest(domain, word(job), round, stage, last, author, sealed)
    signatures = tuple(key(name).sign(digest) for name in signers)
    return Settle(word(job), round, stage, last, sealed, signatures)
