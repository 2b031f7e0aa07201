import pytest
from msgspec.structs import replace

from fedjury.protocol.crypto.sealing import (
    AssociatedData,
    exchange_key,
    fingerprint,
    job_key,
    seal,
    unseal,
    unwrap,
    wrap,
)
from fedjury.protocol.errors import InvalidError
from fedjury.protocol.ledger import Domain

DOMAIN = Domain(7, b"r" * 20)
PLACE = AssociatedData(DOMAIN, b"j" * 32, 3, "north", "model")
KEY = job_key(b"s" * 32, DOMAIN, PLACE.job, 0)


@pytest.mark.parametrize("value", [b"", b"\0" * 40, b"\1" * 253, b"x\0" * 500])
def test_a_sealed_value_opens_in_its_place(value):
    assert unseal(KEY, PLACE, bytes, seal(KEY, PLACE, value)) == value


@pytest.mark.parametrize(
    "moved",
    [
        {"domain": Domain(8, DOMAIN.registry)},
        {"domain": Domain(7, b"R" * 20)},
        {"job": b"k" * 32},
        {"round": 4},
        {"author": "south"},
        {"field": "data"},
    ],
)
def test_it_opens_nowhere_else(moved):
    with pytest.raises(InvalidError, match="does not open"):
        unseal(KEY, replace(PLACE, **moved), bytes, seal(KEY, PLACE, b"hash"))


def test_the_length_does_not_tell_a_small_site_from_a_large_one():
    assert len(seal(KEY, PLACE, 1)) == len(seal(KEY, PLACE, 10**15))


def test_a_removal_brings_a_key_that_the_old_one_does_not_replace():
    sealed = seal(job_key(b"s" * 32, DOMAIN, PLACE.job, 1), PLACE, b"hash")
    with pytest.raises(InvalidError, match="another key"):
        unseal(KEY, PLACE, bytes, sealed)


def test_only_the_recipient_unwraps_a_key_and_only_the_one_expected():
    wrapped = wrap(KEY, exchange_key(b"a" * 32), b"e" * 32)
    assert KEY not in wrapped
    assert unwrap(wrapped, b"a" * 32, fingerprint(KEY)) == KEY
    with pytest.raises(InvalidError, match="not wrapped for"):
        unwrap(wrapped, b"b" * 32, fingerprint(KEY))
    with pytest.raises(InvalidError, match="fingerprint"):
        unwrap(wrapped, b"a" * 32, fingerprint(b"k" * 64))


def test_nothing_is_wrapped_to_a_key_that_everyone_could_open():
    with pytest.raises(InvalidError):
        wrap(KEY, bytes(32), b"e" * 32)
