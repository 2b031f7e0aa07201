"""The registry's calls and events, to and from the contract's ABI.

A call and its event have the same fields. None is an array, because overlapping offsets in an
array let a small message decode to gigabytes.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from importlib.resources import files
from typing import Any, get_args

from eth_abi.abi import decode, encode
from eth_abi.exceptions import DecodingError, EncodingError

from fedjury.contracts.ethereum import Log, keccak
from fedjury.protocol.errors import InvalidError
from fedjury.protocol.job import Role
from fedjury.protocol.ledger import (
    Approve,
    Call,
    Cancel,
    Carried,
    Change,
    Entry,
    Event,
    Grant,
    Invite,
    Join,
    Post,
    Profile,
    Provenance,
    RefusedError,
    Remove,
    Settle,
    Started,
    Submit,
    Vote,
)

Roster = tuple[tuple[str, tuple[Role, ...]], ...]

REGISTRY_FORMAT = 1
REVERT = keccak(b"Error(string)")[:4]
MAX_CALL = 400 * 1024
ARTIFACT = json.loads(files("fedjury.contracts").joinpath("Registry.json").read_bytes())
BYTECODE = bytes.fromhex(ARTIFACT["bytecode"])

_FLAGS: dict[Role, int] = {"trainer": 1, "tester": 2, "aggregator": 4, "witness": 8}
_MALFORMED = (DecodingError, ValueError, OverflowError)


def _types(fields: list[dict[str, Any]]) -> list[str]:
    return [
        f"({','.join(_types(field['components']))})" if "components" in field else field["type"]
        for field in fields
    ]


def _signature(item: dict[str, Any]) -> bytes:
    return keccak(f"{item['name']}({','.join(_types(item['inputs']))})".encode())


_FUNCTIONS = {item["name"]: item for item in ARTIFACT["abi"] if item["type"] == "function"}
_INPUTS = {name: _types(item["inputs"]) for name, item in _FUNCTIONS.items()}
_SELECTORS = {name: _signature(item)[:4] for name, item in _FUNCTIONS.items()}
_SELECTED = {selector: name for name, selector in _SELECTORS.items()}
_EVENTS = {
    _signature(item): (item["name"].lower(), _types(item["inputs"]))
    for item in ARTIFACT["abi"]
    if item["type"] == "event"
}


def _pack_roster(roster: Roster) -> bytes:
    packed = []
    for member, roles in roster:
        if len(roles) > 4 or not set(roles) <= set(get_args(Role)):
            raise ValueError("a seat has unknown or repeated roles")
        name = member.encode()
        flags = bytes(_FLAGS[role] for role in roles).ljust(4, b"\0")
        packed.append(flags + len(name).to_bytes(2) + name)
    return b"".join(packed)


def _participants(packed: bytes) -> Iterator[tuple[str, tuple[Role, ...]]]:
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
    if any(not endpoint or " " in endpoint for endpoint in profile.endpoints):
        raise ValueError("an endpoint is empty or has a space")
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
        case Vote(Invite(address, certificate, expires, name)):
            return "invite", (address, certificate, expires, name)
        case Vote(Remove(member)):
            return "remove", (member,)
        case Vote(Cancel(job)):
            return "cancel", (_word(job),)
        case Vote(Grant(job, auditor, certificate, exchange)):
            return "grant", (_word(job), auditor, certificate, _word(exchange))
        case Join(name, profile):
            return "join", (name, *_profile_fields(profile))
        case Change(profile):
            return "change", _profile_fields(profile)
        case Submit(job, roster, sealed):
            return "submit", (_word(job), _pack_roster(roster), sealed)
        case Approve(job):
            return "approve", (_word(job),)
        case Provenance(job, round, data, model):
            return "provenance", (_word(job), round, data, model)
        case Post(job, topic, sealed):
            return "post", (_word(job), topic, sealed)
        case Settle(job, round, stage, last, sealed, signatures):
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


def _address(text: str) -> bytes:
    return bytes.fromhex(text[2:])


def _profile(address: str, certificate: bytes, exchange: bytes, endpoints: str) -> Profile:
    if len(endpoints) > 2048:
        raise ValueError("the endpoints are too long")
    listed = tuple(endpoints.split(" ")) if endpoints else ()
    return Profile(_address(address), certificate, exchange, listed)


def _settle(job: bytes, round: int, record: bool, last: bool, sealed: bytes, joined: bytes) -> Call:
    signatures = tuple(joined[start : start + 65] for start in range(0, len(joined), 65))
    return Settle(job, round, "record" if record else "close", last, sealed, signatures)


_CALLS: dict[str, Callable[..., Call]] = {
    "invite": lambda address, *rest: Vote(Invite(_address(address), *rest)),
    "remove": lambda member: Vote(Remove(member)),
    "cancel": lambda job: Vote(Cancel(job)),
    "grant": lambda *fields: Vote(Grant(*fields)),
    "join": lambda name, *profile: Join(name, _profile(*profile)),
    "change": lambda *profile: Change(_profile(*profile)),
    "submit": lambda job, roster, sealed: Submit(job, tuple(_participants(roster)), sealed),
    "approve": Approve,
    "provenance": Provenance,
    "settle": _settle,
    "post": Post,
}


def refusal(call: Call, reason: str) -> RefusedError:
    kind = type(call.motion if isinstance(call, Vote) else call).__name__.lower()
    return RefusedError(f"the registry refused '{kind}': {reason}")


def _arguments(call: Call) -> tuple[str, bytes]:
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


def encode_founding(founder: Join) -> bytes:
    return BYTECODE + _arguments(founder)[1]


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


def founds(data: bytes, founder: Join) -> bool:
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
                case "carried", Vote(motion):
                    event = Carried(motion)
                case "started", Submit(job) | Approve(job):
                    event = Started(job)
                case _:
                    event = _CALLS[name](*fields)
        except (KeyError, *_MALFORMED):
            raise InvalidError("a log is not one of the registry's events") from None
        entries.append(Entry(author, event, _address(sender), block, time, transaction))
    return entries


def encode_query(view: str, *arguments: object) -> bytes:
    return _SELECTORS[view] + encode(_INPUTS[view], arguments)


def decode_answer(view: str, data: bytes) -> tuple[Any, ...]:
    try:
        return decode(_types(_FUNCTIONS[view]["outputs"]), data)
    except _MALFORMED:
        raise InvalidError("there is no registry at that address") from None


def revert_reason(output: bytes) -> str:
    """The text of Solidity's Error(string)."""
    text = output[68 : 68 + min(int.from_bytes(output[36:68]), 200)].decode(errors="replace")
    return text if text and text.isprintable() else "the call is malformed or needs more gas"
