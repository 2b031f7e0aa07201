"""The frames on a link, and the requests that members make of each other."""

from typing import Annotated

import msgspec
from msgspec import Meta

from fedjury.protocol.codec import Count, Digest, Value
from fedjury.protocol.errors import InvalidError
from fedjury.protocol.messages import Envelope

CHUNK_BYTES = 2**20
MAX_FRAME_BYTES = 4 * 2**20 + 1024
"""Room for the embedded ledger's largest message."""
MAX_MESSAGES = 4000


class Deliver(Value, frozen=True, tag="deliver"):
    """Answered with nothing, once the message is saved or of no more use."""

    envelope: Envelope


class GetMessages(Value, frozen=True, tag="letters"):
    """Answered with the envelopes that the peer has, as many as fit a frame."""

    job: Digest
    names: Annotated[tuple[Digest, ...], Meta(max_length=MAX_MESSAGES)]


class GetOwnMessages(Value, frozen=True, tag="own"):
    """Answered with OwnMessages."""

    job: Digest
    round: Count


class OwnMessages(Value, frozen=True):
    round: Count
    """The one that the peer is in."""
    envelopes: Annotated[tuple[Envelope, ...], Meta(max_length=MAX_MESSAGES)]
    """What the peer has of the asker's, from the round that was asked for."""


class GetKey(Value, frozen=True, tag="key"):
    """Answered with the key, wrapped for the caller."""

    job: Digest
    fingerprint: Digest


class GetChunk(Value, frozen=True, tag="chunk"):
    job: Digest
    model: Digest
    offset: Annotated[int, Meta(ge=0, le=2**40)]
    length: Annotated[int, Meta(ge=1, le=CHUNK_BYTES)]


class Keep(Value, frozen=True, tag="keep"):
    """A keeper hands on a committed round's update. Answered with whether it is there by now."""

    job: Digest
    round: Count
    model: Digest
    size: Count


class AskLedger(Value, frozen=True, tag="ledger"):
    """JSON-RPC for the embedded chain, which so shares its host's one port."""

    body: bytes


class AskMove(Value, frozen=True, tag="move"):
    """One of `succession.messages`."""

    body: bytes


Request = Deliver | GetMessages | GetOwnMessages | GetKey | GetChunk | Keep | AskLedger | AskMove


class ProveRunning(Value, frozen=True, tag="prove running"):
    """Answered with a proof for that other process of the same member."""

    process: Annotated[str, Meta(max_length=64)]


class CopyRuns(Value, frozen=True, tag="copy runs"):
    proof: Annotated[bytes, Meta(max_length=256)]


LinkRequest = Request | ProveRunning | CopyRuns


class Ask(Value, frozen=True, tag="ask"):
    id: Count
    request: LinkRequest


class Reply(Value, frozen=True, tag="reply"):
    id: Count
    body: bytes = b""
    refusal: Annotated[str, Meta(max_length=1000)] = ""


class Heartbeat(Value, frozen=True, tag="beat"):
    """Shows that the sender is alive, however busy, and which ledger history it has."""

    head: Annotated[bytes, Meta(max_length=4096)]


Frame = Ask | Reply | Heartbeat

_FRAMES: msgspec.msgpack.Decoder[Frame] = msgspec.msgpack.Decoder(Frame)


def write_frame(frame: Frame) -> bytes:
    """Frames are not signed, so they can skip the one encoding, which copies a chunk twice."""
    return msgspec.msgpack.encode(frame)


def read_frame(data: bytes) -> Frame:
    """Raises InvalidError.

    It builds only what a frame can hold. Decoded blindly, 4 MiB of empty lists would take 300 MB.
    """
    try:
        return _FRAMES.decode(data)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise InvalidError(f"malformed frame: {str(error)[:200]}") from None
