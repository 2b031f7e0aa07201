"""What a node keeps of a round is bounded, whatever its peers sign."""

import msgpack
import pytest
from msgspec.structs import replace

from fedjury.protocol.errors import InvalidError
from fedjury.protocol.messages import Proposal, Update, read, sign
from fedjury.protocol.round.state import LocalMember, RoundState, Sender
from fedjury.protocol.work import DataVersion
from tests.protocol.test_registry import COMMITMENT, DOMAIN, JOB, SIGNERS, context, registry

__all__ = ["registry"]

ITS_AUTHOR = Sender("a")


@pytest.fixture
def state(registry):
    return RoundState(context(registry), LocalMember("b", SIGNERS["b"], b"", {}), 0)


def kept(state, messages, sender=ITS_AUTHOR):
    before = len(state.messages)
    for message in messages:
        signed = sign(DOMAIN, SIGNERS["a"], "a", JOB.id, 1, message)
        if state.admits(signed, sender):
            state.add(signed)
    return len(state.messages) - before


def updates(sizes):
    return [Update(bytes(32), bytes(32), 1, n, DataVersion(bytes(32), 1, 1), ()) for n in sizes]


def test_a_trainers_updates_are_kept_only_as_proof_or_as_far_as_someone_answers_for_them(state):
    assert kept(state, updates(range(10))) == 2
    assert "conflicting" in state.faults["a"].reason
    assert kept(state, updates(range(10, 20)), Sender("a", asked=True)) == 4
    assert kept(state, updates(range(30, 40)), Sender("c")) == 4
    assert kept(state, updates([20]), Sender("a", asked=True, settled=True)) == 1


def test_endless_proposals_fill_only_their_authors_share(state):
    assert kept(state, (Proposal("close", n, bytes(400_000)) for n in range(100))) == 11


def test_a_message_cannot_be_padded():
    envelope = sign(DOMAIN, SIGNERS["b"], "b", JOB.id, 1, COMMITMENT).envelope
    pairs = [("report", bytes(100_000)), *msgpack.unpackb(envelope.body).items()]
    with pytest.raises(InvalidError, match="one encoding"):
        read(DOMAIN, replace(envelope, body=msgpack.Packer().pack_map_pairs(pairs)))
