"""Ethereum's formats are the ones that its own libraries give."""

import pytest
import rlp
from hypothesis import example, given, settings
from hypothesis import strategies as st
from trie.hexary import HexaryTrie

from fedjury.contracts.client.rpc import sign_transaction
from fedjury.contracts.ethereum import Transaction, pack, root_of_one, unpack
from fedjury.contracts.recursion import recursion_limit_kept
from fedjury.protocol.errors import InvalidError
from tests.contracts.members import key

with recursion_limit_kept():
    from eth_account import Account

repeatable = settings(derandomize=True, deadline=None, database=None)
STRINGS = st.binary(max_size=2) | st.binary(min_size=54, max_size=57) | st.just(bytes(70_000))
NUMBERS = st.integers(0, 2**64)


@repeatable
@given(st.lists(st.recursive(STRINGS | NUMBERS, st.lists, max_leaves=5), max_size=5))
@example([0, 127, 128, b"\0", b"\x7f", b"\x80", []])
def test_packing_gives_rlp(items):
    assert pack(*items) == rlp.encode(items)


@repeatable
@given(st.lists(STRINGS, max_size=5))
def test_unpacking_reads_rlp(strings):
    assert unpack(rlp.encode(strings), len(strings)) == strings


@pytest.mark.parametrize(
    "data",
    [
        b"",
        rlp.encode(b"ab"),
        rlp.encode([b"a"]),
        rlp.encode([b"a", b"b", b"c"]),
        rlp.encode([b"a", [b"b"]]),
        rlp.encode([b"a", b"b"]) + b"\0",
        rlp.encode([b"a", b"long"])[:-1],
        b"\xc3a\x81b",
        b"\xcaa\xbf" + b"\xff" * 8,
    ],
)
def test_unpacking_takes_only_so_many_strings_in_their_one_encoding(data):
    with pytest.raises(InvalidError):
        unpack(data, 2)


@repeatable
@given(STRINGS.filter(len))
def test_the_root_of_one_item_is_a_tries(item):
    trie = HexaryTrie({})
    trie[rlp.encode(0)] = item
    assert root_of_one(item) == trie.root_hash


@repeatable
@given(NUMBERS, NUMBERS, st.sampled_from([b"", key("b").address]), STRINGS, st.integers(1, 2**49))
def test_a_transaction_is_signed_as_eth_account_signs_it(nonce, price, to, data, chain_id):
    fields = {"nonce": nonce, "gasPrice": price, "gas": 9, "to": to, "value": 5, "data": data}
    expected = Account.sign_transaction(fields | {"chainId": chain_id}, key("a").secret)
    signed = sign_transaction(Transaction(*fields.values()), key("a"), chain_id)
    assert signed == expected.raw_transaction
