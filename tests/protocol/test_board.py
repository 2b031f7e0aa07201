"""What a node keeps of a round is bounded, whatever its peers sign."""

import msgpack
import pytest
from msgspec.structs import replace

from fedjury.protocol.errors import InvalidError
from fedjury.protocol.messages import Proposal, Update, read, sign
from fedjury.protocol.round.board import Bearer, Board, Site
from fedjury.protocol.work import DataVersion
from tests.protocol.test_registry import COMMITMENT, DOMAIN, JOB, SIGNERS, registry, terms

__all__ = ["registry"]

ITS_AUTHOR = Bearer("a")


@pytest.fixture
def board(registry):
    return Board(terms(registry), Site("b", SIGNERS["b"], b"", {}), 0)


def kept(board, messages, bearer=ITS_AUTHOR):
    before = len(board.letters)
    for message in messages:
        letter = sign(DOMAIN, SIGNERS["a"], "a", JOB.id, 1, message)
        if board.is_news(letter, bearer):
            board.add(letter)
    return len(board.letters) - before


def updates(sizes):
    return [Update(bytes(32), bytes(32), 1, n, DataVersion(bytes(32), 1, 1), ()) for n in sizes]


def test_a_trainers_updates_are_kept_only_as_proof_or_as_far_as_someone_answers_for_them(board):
    assert kept(board, updates(range(10))) == 2
    assert "conflicting" in board.faults["a"].reason
    assert kept(board, updates(range(10, 20)), Bearer("a", asked=True)) == 4
    assert kept(board, updates(range(30, 40)), Bearer("c")) == 4
    assert kept(board, updates([20]), Bearer("a", asked=True, settled=True)) == 1


def test_endless_proposals_fill_only_their_authors_share(board):
    assert kept(board, (Proposal("close", n, bytes(400_000)) for n in range(100))) == 11


def test_a_message_cannot_be_padded():
    envelope = sign(DOMAIN, SIGNERS["b"], "b", JOB.id, 1, COMMITMENT).envelope
    pairs = [("report", bytes(100_000)), *msgpack.unpackb(envelope.body).items()]
    with pytest.raises(InvalidError, match="one encoding"):
        read(DOMAIN, replace(envelope, body=msgpack.Packer().pack_map_pairs(pairs)))
