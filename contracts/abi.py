"""The registry's calls and events, to and from the contract's ABI.

A call and its event have the same fields. None is an array, because overlapping offsets in an
array let a small message decode to gigabytes. This uses eth-abi and eth-utils, as web3 does; web3
itself would add a second of imports to every audit and simulation.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from importlib.resources import files
from typing import Any, get_args

from eth_abi.abi import decode, encode
from eth_abi.exceptions import DecodingError, EncodingError
from eth_utils.abi import (
    event_abi_to_log_topic,
    filter_abi_by_type,
    function_abi_to_4byte_selector,
    function_signature_to_4byte_selector,
    get_abi_input_types,
    get_abi_output_types,
)

from fedjury.contracts.ethereum import Log
from fedjury.contracts.wire import from_hex
from fedjury.protocol import ledger
from fedjury.protocol.errors import InvalidError
from fedjury.protocol.job import Role
from fedjury.protocol.ledger import Call, Entry, Event, Profile, RefusedError

Roster = tuple[tuple[str, tuple[Role, ...]], ...]

REGISTRY_FORMAT = 2
REVERT = function_signature_to_4byte_selector("Error(string)")
MAX_CALL = 400 * 1024
ARTIFACT = json.loads(files("fedjury.contracts").joinpath("Registry.json").read_bytes())
BYTECODE = bytes.fromhex(ARTIFACT["bytecode"])
NO_FOUNDER = ledger.Join("", Profile(bytes(20), b"", bytes(32)))
"""What a successor is deployed with."""

_FLAGS: dict[Role, int] = {"trainer": 1, "tester": 2, "aggregator": 4, "witness": 8}
_NO_REASON = "the call is malformed or needs more gas"
_MALFORMED = (DecodingError, ValueError, OverflowError)


_FUNCTIONS = {item["name"]: item for item in filter_abi_by_type("function", ARTIFACT["abi"])}
_INPUTS = {name: get_abi_input_types(item) for name, item in _FUNCTIONS.items()}
_SELECTORS = {name: function_abi_to_4byte_selector(item) for name, item in _FUNCTIONS.items()}
_SELECTED = {selector: name for name, selector in _SELECTORS.items()}
_EVENTS = {
    event_abi_to_log_topic(item): (item["name"].lower(), get_abi_input_types(item))
    for item in filter_abi_by_type("event", ARTIFACT["abi"])
}


def _pack_roster(roster: Roster) -> bytes:
    packed = []
    for member, roles in roster:
        if len(roles) > 4 or not set(roles) <= set(get_args(Role)):
            raise ValueError("a participant has unknown or repeated roles")
        name = member.encode()
        flags = bytes(_FLAGS[role] for role in roles).ljust(4, b"\0")
        packed.append(flags + len(name).to_bytes(2) + name)
    return b"".join(packed)


def _unpack_roster(packed: bytes) -> Iterator[tuple[str, tuple[Role, ...]]]:
    if len(packed) > MAX_CALL:
        raise ValueError("the roster is too long")
    start = 0
    while start < len(packed):
        end = start + 6 + int.from_bytes(packed[start + 4 : start + 6])
        flags = packed[start : start + 4]
        roles = tuple(role for byte in flags for role, flag in _FLAGS.items() if byte & flag)
        yield packed[start + 6 : end].decode(), roles
        start = end


def _profile_fields(profile: Profile) -> tuple[object, ...]:
    return (
        profile.address,
        profile.certificate,
        _word(profile.exchange),
        " ".join(profile.endpoints),
    )


def _word(value: bytes) -> bytes:
    # The encoder would pad a short value, and the event would then differ from the call.
    if len(value) != 32:
        raise ValueError("a hash or key does not have 32 bytes")
    return value


def _fields(call: Call) -> tuple[str, tuple[object, ...]]:
    match call:
        case ledger.Vote(ledger.Invite(address, certificate, expires, name)):
            return "invite", (address, certificate, expires, name)
        case ledger.Vote(ledger.Remove(member)):
            return "remove", (member,)
        case ledger.Vote(ledger.Cancel(job)):
            return "cancel", (_word(job),)
        case ledger.Vote(ledger.Grant(job, auditor, certificate, exchange)):
            return "grant", (_word(job), auditor, certificate, _word(exchange))
        case ledger.Join(name, profile):
            return "join", (name, *_profile_fields(profile))
        case ledger.Change(profile):
            return "change", _profile_fields(profile)
        case ledger.Submit(job, roster, sealed):
            return "submit", (_word(job), _pack_roster(roster), sealed)
        case ledger.Approve(job):
            return "approve", (_word(job),)
        case ledger.Provenance(job, round, data, model):
            return "provenance", (_word(job), round, data, model)
        case ledger.Post(job, topic, sealed):
            return "post", (_word(job), topic, sealed)
        case ledger.Leave():
            return "resign", ()
        case ledger.Withdraw(job):
            return "withdraw", (_word(job),)
        case ledger.Revoke(address):
            return "revoke", (address,)
        case ledger.Dismiss(job, auditor):
            return "dismiss", (_word(job), _word(auditor))
        case ledger.Inherit(history, slots, last):
            return "inherit", (history, slots, last)
        case ledger.Settle(job, round, stage, last, sealed, signatures):
            if any(len(signature) != 65 for signature in signatures):
                raise ValueError("a signature is malformed")
            return "settle", (
                _word(job),
                round,
                stage == "record",
                last,
                sealed,
                b"".join(signatures),
            )
    raise TypeError(f"not a registry call: {call!r}")


def _profile(address: str, certificate: bytes, exchange: bytes, endpoints: str) -> Profile:
    if len(endpoints) > 2048:
        raise ValueError("the endpoints are too long")
    listed = tuple(endpoints.split(" ")) if endpoints else ()
    return Profile(from_hex(address), certificate, exchange, listed)


def _settle(job: bytes, round: int, record: bool, last: bool, sealed: bytes, joined: bytes) -> Call:
    signatures = tuple(joined[start : start + 65] for start in range(0, len(joined), 65))
    return ledger.Settle(job, round, "record" if record else "close", last, sealed, signatures)


_CALLS: dict[str, Callable[..., Call]] = {
    "invite": lambda address, *rest: ledger.Vote(ledger.Invite(from_hex(address), *rest)),
    "remove": lambda member: ledger.Vote(ledger.Remove(member)),
    "cancel": lambda job: ledger.Vote(ledger.Cancel(job)),
    "grant": lambda *fields: ledger.Vote(ledger.Grant(*fields)),
    "join": lambda name, *profile: ledger.Join(name, _profile(*profile)),
    "change": lambda *profile: ledger.Change(_profile(*profile)),
    "submit": lambda job, roster, sealed: ledger.Submit(job, tuple(_unpack_roster(roster)), sealed),
    "approve": ledger.Approve,
    "provenance": ledger.Provenance,
    "settle": _settle,
    "post": ledger.Post,
    "resign": ledger.Leave,
    "withdraw": ledger.Withdraw,
    "revoke": lambda address: ledger.Revoke(from_hex(address)),
    "dismiss": ledger.Dismiss,
    "inherit": ledger.Inherit,
}


def refusal(call: Call, reason: str) -> RefusedError:
    if reason == _NO_REASON and isinstance(call, ledger.Retraction):
        reason = "it is from fedjury 0.1.0, which has no such call; `fedjury move` renews it"
    kind = type(call.motion if isinstance(call, ledger.Vote) else call).__name__.lower()
    return RefusedError(f"the registry refused '{kind}': {reason}")


def _arguments(call: Call) -> tuple[str, bytes]:
    endpoints = call.profile.endpoints if isinstance(call, ledger.Join | ledger.Change) else ()
    if any(not endpoint or " " in endpoint for endpoint in endpoints):
        raise refusal(call, "an endpoint is empty or has a space")
    try:
        name, fields = _fields(call)
        data = encode(_INPUTS[name], fields)
    except (EncodingError, ValueError, OverflowError) as error:
        raise refusal(call, str(error)[:200]) from None
    if len(data) > MAX_CALL:
        raise refusal(call, f"it is over {MAX_CALL // 1024} KiB")
    return name, data


def encode_call(call: Call) -> bytes:
    """Raises RefusedError for a call that the ABI cannot carry."""
    name, data = _arguments(call)
    return _SELECTORS[name] + data


def encode_founding(founder: ledger.Join) -> bytes:
    return BYTECODE + _arguments(founder)[1]


def encode_logged(call: Call, founding: bool) -> bytes:
    """For a call that a registry has taken. On an external network it may have had any form."""
    if isinstance(call, ledger.Submit):
        roster = tuple((name, tuple(dict.fromkeys(roles))) for name, roles in call.roster)
        call = ledger.Submit(call.job, roster, call.sealed)
    name, fields = _fields(call)
    return (BYTECODE if founding else _SELECTORS[name]) + encode(_INPUTS[name], fields)


def decode_call(data: bytes) -> Call:
    """Accept only what `encode_call` gives, so that a call has one form. Raises InvalidError."""
    try:
        name = _SELECTED[data[:4]]
        call = _CALLS[name](*decode(_INPUTS[name], data[4:]))
        if encode_call(call) == data:
            return call
    except (KeyError, RefusedError, *_MALFORMED):
        raise InvalidError("the transaction is not a registry call") from None
    raise InvalidError("the transaction is not a registry call in its usual encoding")


def is_founding(data: bytes, founder: ledger.Join) -> bool:
    """Whether a deployment, of any release's code, names this founder."""
    return data.endswith(_arguments(founder)[1])


def decode_logs(logs: Sequence[Log], block: int, transaction: bytes) -> list[Entry]:
    """The entries of one transaction. Raises InvalidError."""
    entries: list[Entry] = []
    for log in logs:
        try:
            name, types = _EVENTS[log.topic]
            (author, sender, time), *fields = decode(types, log.data)
            event: Event
            match name, entries[-1].event if entries else None:
                case "carried", ledger.Vote(motion):
                    event = ledger.Carried(motion)
                case "started", ledger.Submit(job) | ledger.Approve(job):
                    event = ledger.Started(job)
                case _:
                    event = _CALLS[name](*fields)
        except (KeyError, *_MALFORMED):
            raise InvalidError("a log is not one of the registry's events") from None
        entries.append(Entry(author, event, from_hex(sender), block, time, transaction))
    return entries


def encode_query(view: str, *arguments: object) -> bytes:
    return _SELECTORS[view] + encode(_INPUTS[view], arguments)


def decode_answer(view: str, data: bytes) -> tuple[Any, ...]:
    try:
        return decode(get_abi_output_types(_FUNCTIONS[view]), data)
    except _MALFORMED:
        raise InvalidError("there is no registry at that address") from None


def revert_reason(output: bytes) -> str:
    """The text of Solidity's Error(string)."""
    try:
        text: str = decode(["string"], output[4:])[0][:200]
    except _MALFORMED:
        text = ""
    return text if text and text.isprintable() else _NO_REASON
