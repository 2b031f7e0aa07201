import itertools

import pytest

from fedjury.protocol.crypto.sealing import exchange_key
from fedjury.protocol.errors import InvalidError
from fedjury.protocol.privacy.secure_sum import mask, total

COUNTS = {"a": [2541, 0, 7], "b": [900, 0, 1], "c": [1540, 0, 324], "d": [0, 0, 0]}
SECRETS = {name: name.encode() * 32 for name in COUNTS}
KEYS = {name: exchange_key(secret) for name, secret in SECRETS.items()}


def shares(context=b"sum"):
    return {name: mask(COUNTS[name], name, SECRETS[name], KEYS, context) for name in COUNTS}


def test_the_masks_cancel_in_the_whole_sum():
    assert total(shares(), 3) == (4981, 0, 332)


@pytest.mark.parametrize("size", [1, 2, 3])
def test_they_cancel_in_no_part_of_it(size):
    for part in itertools.combinations(COUNTS, size):
        seen = sum(int.from_bytes(shares()[name][:4], "little") for name in part) % 2**32
        assert seen != sum(COUNTS[name][0] for name in part)


def test_each_sum_has_masks_of_its_own():
    assert shares(b"one")["d"] != shares(b"two")["d"]


@pytest.mark.parametrize("false", [b"", b"\x55" * 12, b"\0" * 13])
def test_a_share_that_is_plainly_false_spoils_the_sum_openly(false):
    with pytest.raises(InvalidError):
        total(shares() | {"b": false}, 3)
