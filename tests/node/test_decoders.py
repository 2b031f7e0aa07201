"""Whatever bytes or text come in, a decoder gives a value or one of our own errors."""

import base64
import re
import tomllib
from contextlib import suppress

import msgpack
import msgspec
import pytest
import tomli_w
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fedjury.node.admin.commands import CastVote, Command, SubmitJob
from fedjury.node.admin.draft import Draft, SiteSettings, read_draft
from fedjury.node.admin.tokens import Card, Invitation
from fedjury.node.config import certificates
from fedjury.node.config.endpoints import parse_endpoint
from fedjury.node.config.home import Home, Secret, load
from fedjury.node.config.identity import Identity
from fedjury.node.config.settings import Access, Config, Consent, Host, Membership
from fedjury.node.config.template import node_toml
from fedjury.node.transport import wire
from fedjury.protocol import messages
from fedjury.protocol.codec import decode, digest, encode
from fedjury.protocol.crypto import sealing
from fedjury.protocol.errors import FedjuryError, InvalidError
from fedjury.protocol.evidence import Tally
from fedjury.protocol.ledger import Domain, Remove
from fedjury.protocol.work import DataVersion, Epoch, Inspection

quick = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=120,
    suppress_health_check=list(HealthCheck),
)

HASH, DOMAIN, IDENTITY = bytes(range(32)), Domain(7, bytes(20)), Identity.from_seed(b"")
HOST = Host("north", IDENTITY.profile(["north.example:7470"]), 3)
ASSIGNMENT = messages.Assignment((messages.AssignedUpdate("a", HASH, Inspection("", 0.5)),))
MESSAGES = [
    messages.Update(HASH, HASH, 9, 9, DataVersion(HASH, 9, 9), (Epoch(HASH, Tally(9, (1, 2))),)),
    ASSIGNMENT,
    messages.Report(HASH, (Tally(9, (1, 2)),), HASH),
    messages.Commitment(HASH, HASH),
    messages.Proposal("close", 0, b"sealed"),
    messages.Endorsement(HASH, bytes(65)),
]
ENVELOPE = messages.sign(DOMAIN, IDENTITY.signer, "a", HASH, 1, ASSIGNMENT).envelope
FRAMES = [
    wire.Heartbeat(b"head"),
    wire.Reply(1, b"body", "no"),
    wire.Ask(1, wire.Deliver(ENVELOPE)),
    wire.Ask(1, wire.GetMessages(HASH, (HASH,))),
    wire.Ask(1, wire.GetKey(HASH, HASH)),
    wire.Ask(1, wire.GetChunk(HASH, HASH, 0, 1)),
    wire.Ask(1, wire.AskLedger(b"{}")),
]
DRAFT = Draft(
    name="job", rounds=3, settings={"a": [1]}, sites={"a": SiteSettings(("trainer",),
 5)}, grace=1.5,
    witnesses=("a",), rules={"average": {"name": "mean", "version": 1}}, start="earlier",
)  # fmt: skip
CONFIG = Config(
    format=1, listen=":1", advertise=("[::1]:1",), proxy="http://p:1", dashboard="off", threads=1,
    rules=("a.py",), data={"main": "~/x"}, consent=Consent(("a",), (HASH.hex(),)),
)  # fmt: skip

LEAVES = st.booleans() | st.integers(-(2**63), 2**64 - 1) | st.floats() | st.text(max_size=70)
TOML = st.recursive(
    LEAVES | st.integers() | st.dates(),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=8), inner, max_size=3)
    ),
    max_leaves=5,
)
PACKED = st.recursive(
    LEAVES
    | st.none()
    | st.binary(max_size=70)
    | st.builds(msgpack.ExtType, st.just(1), st.binary()),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(LEAVES, inner, max_size=3),
    max_leaves=5,
)


@st.composite
def spliced(draw, data):
    """These bytes, with a stretch replaced."""
    start = draw(st.integers(0, len(data)))
    return data[:start] + draw(st.binary(max_size=6)) + data[start + draw(st.integers(0, 6)) :]


@st.composite
def grafted(draw, plain, values):
    """This document, with one part replaced."""
    if isinstance(plain, dict) and plain and draw(st.integers(0, 7)):
        key = draw(st.sampled_from(sorted(plain)))
        return plain | {key: draw(grafted(plain[key], values))}
    if isinstance(plain, list) and plain and draw(st.integers(0, 3)):
        return [draw(grafted(plain[0], values)), *plain[1:]]
    return draw(values)


def damaged(*values):
    def damage(data):
        return spliced(data) | grafted(msgpack.unpackb(data), PACKED).map(msgpack.packb)

    return st.one_of(*(damage(encode(value)) for value in values))


def damaged_toml(value):
    text = tomli_w.dumps(msgspec.to_builtins(value))
    tables = grafted(tomllib.loads(text), TOML).filter(lambda plain: isinstance(plain, dict))
    return spliced(text.encode()) | tables.map(lambda plain: tomli_w.dumps(plain).encode())


@pytest.mark.parametrize("frame", FRAMES)
def test_a_frame_comes_back_as_it_was_sent(frame):
    assert wire.read_frame(encode(frame)) == frame


@quick
@given(damaged(*FRAMES))
def test_frames(data):
    with suppress(InvalidError):
        frame = wire.read_frame(data)
        assert decode(wire.Frame, encode(frame)) == frame


@quick
@given(damaged(*MESSAGES))
def test_a_changed_message_is_malformed_or_not_the_authors(body):
    with suppress(InvalidError):
        signed = messages.read(DOMAIN, msgspec.structs.replace(ENVELOPE, body=body))
        assert (signed.signer == IDENTITY.signer.address) == (body == ENVELOPE.body)


@quick
@given(damaged([ENVELOPE]))
def test_lists_of_envelopes(data):
    with suppress(InvalidError):
        for envelope in decode(list[messages.Envelope], data):
            is_authors = messages.read(DOMAIN, envelope).signer == IDENTITY.signer.address
            assert is_authors == (envelope == ENVELOPE)


KEY, PLACE = bytes(64), sealing.AssociatedData(DOMAIN, HASH, 1, "a", "close")
CLOSE = messages.Close(ASSIGNMENT, {"a": HASH})
WRAPPED = sealing.wrap(KEY, sealing.exchange_key(HASH), HASH)


@quick
@given(spliced(sealing.seal(KEY, PLACE, CLOSE)), spliced(WRAPPED))
def test_what_is_sealed_or_wrapped_opens_unchanged_or_not_at_all(sealed, wrapped):
    with suppress(InvalidError):
        assert sealing.unseal(KEY, PLACE, messages.Close, sealed) == CLOSE
    with suppress(InvalidError):
        assert sealing.unwrap(wrapped, HASH, sealing.fingerprint(KEY)) == KEY


@quick
@given(damaged(SubmitJob(DRAFT), CastVote(Remove("a"))))
def test_commands(data):
    with suppress(InvalidError):
        assert isinstance(decode(Command, data), Command)


@quick
@given(spliced(IDENTITY.certificate))
def test_a_changed_certificate_is_unsound(certificate):
    assert certificates.is_sound(certificate) == (certificate == IDENTITY.certificate)


INVITATION = Invitation(1, DOMAIN, HOST, HASH, "south")


def as_token(plain):
    body = encode(plain)
    text = base64.urlsafe_b64encode(body + digest("invitation", body)[:4]).decode()
    return f"fedjury-invitation-{text.rstrip('=')}"


@quick
@given(spliced(INVITATION.token().encode()), grafted(msgpack.unpackb(encode(INVITATION)), PACKED))
def test_tokens(text, plain):
    assert as_token(INVITATION) == INVITATION.token()
    with suppress(FedjuryError):
        assert Invitation.from_token(text.decode("latin-1")) == INVITATION
    with suppress(FedjuryError, TypeError):  # Not every document can be written as a token.
        assert Invitation.from_token(as_token(plain)).format == 1


def test_a_token_survives_mail_and_is_not_taken_for_another_kind():
    mailed = "\r\n> ".join(re.findall(".{1,70}", f'> "{INVITATION.token()}".'))
    assert Invitation.from_token(mailed) == INVITATION
    with pytest.raises(FedjuryError, match="not a whole invitation"):
        Invitation.from_token(Card(1, DOMAIN, HOST).token())
    with pytest.raises(FedjuryError, match="another version"):
        Invitation.from_token(msgspec.structs.replace(INVITATION, format=2).token())


@quick
@given(st.text("ab.:[]/@ 019-é\n", max_size=14) | st.text())
def test_an_endpoint_is_nothing_but_a_host_and_a_port(text):
    with suppress(FedjuryError):
        host, port = parse_endpoint(text)
        assert host and 0 < port < 65536 and not set(host) & set("/@[] \n")


@quick
@given(data=damaged_toml(DRAFT))
def test_job_files(tmp_path, data):
    (tmp_path / "job.toml").write_bytes(data)
    with suppress(FedjuryError):
        draft = read_draft(tmp_path / "job.toml")
        assert encode(decode(Draft, encode(draft))) == encode(draft)
        assert draft.roster({"a": HOST.profile}) and draft.rule("average")


@quick
@given(data=damaged_toml(CONFIG), access=damaged_toml(Access(1, "http://[::1]:1/key", "token")))
def test_node_toml_and_the_ledgers_url(tmp_path, data, access):
    home = Home(tmp_path)
    home.keys.mkdir(exist_ok=True)
    home.config_file.write_bytes(data)
    home.access_file.write_bytes(access)
    with suppress(FedjuryError):
        config = home.config()
        assert msgspec.toml.decode(node_toml(config), type=Config) == config
    with suppress(FedjuryError):
        assert "key" not in home.access().public_url().partition("//")[2].partition("/")[2]


@pytest.mark.parametrize("value", [IDENTITY, Secret(1, HASH), Membership(1, "a", DOMAIN, HOST)])
@settings(quick, max_examples=50)
@given(data=st.data())
def test_a_homes_own_files(tmp_path, value, data):
    (tmp_path / "file").write_bytes(data.draw(spliced(msgspec.json.encode(value))))
    with suppress(FedjuryError):
        assert load(tmp_path / "file", type(value)).format == 1
