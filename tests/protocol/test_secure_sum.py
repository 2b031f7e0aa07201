import itertools

import numpy as np
import pytest
from msgspec.structs import replace

from fedjury.protocol import tensors
from fedjury.protocol.crypto.sealing import exchange_key
from fedjury.protocol.errors import InvalidError
from fedjury.protocol.job import Participant
from fedjury.protocol.privacy import masked_models, secure_sum
from fedjury.protocol.privacy.secure_sum import Group, Party, cancelling, masked, recover
from fedjury.protocol.tensors import Layout, Tensor
from tests.protocol.script import JOB, word

GROUP = Group("group 1", tuple("ecabd"), colluders=1)
VALUES = {name: np.array([2541, 0, 7], "<u4") * n for n, name in enumerate(GROUP.members)}


class Sum:
    def __init__(self, group=GROUP, sum_id=b"sum", **keys):
        keys = {name: exchange_key(word(name)) for name in group.members} | keys
        self.group = group
        self.parties = {n: Party(group, n, word(n), keys, sum_id) for n in group.members}
        self.deals = {n: party.deal(word(f"entropy {n}")) for n, party in self.parties.items()}

    def sent(self, name):
        return masked(VALUES[name], self.deals[name][1])

    def dealt(self, contributors):
        return {name: self.deals[name][0] for name in contributors}

    def answers(self, contributors, holders):
        return [(name, self.parties[name].unmask(self.dealt(contributors))) for name in holders]

    def seeds(self, contributors, holders):
        return recover(self.group, self.dealt(contributors), self.answers(contributors, holders))

    def total(self, contributors, holders):
        masks = cancelling(self.group, contributors, self.seeds(contributors, holders))
        return masked(sum(map(self.sent, contributors)), masks).tolist()


def true_total(contributors):
    return sum(VALUES[name] for name in contributors).tolist()


@pytest.mark.parametrize("size", [3, 4, 5])
def test_any_two_holders_open_the_sum_of_any_three_or_more(size):
    pool = Sum()
    for contributors in itertools.combinations(GROUP.members, size):
        for holders in itertools.combinations(GROUP.members, 2):
            assert pool.total(contributors, holders) == true_total(contributors)


def test_no_member_gives_shares_for_a_sum_of_two():
    with pytest.raises(InvalidError, match="fewer than 3"):
        Sum().answers("ab", "a")


def test_colluders_hold_too_few_shares():
    pool = Sum(Group("group 1", GROUP.members, colluders=2))
    assert pool.seeds("abcd", "ab") is None
    assert pool.total("abcd", "abc") == true_total("abcd")


def test_one_mask_that_no_colluder_learns_stays_on_every_honest_member():
    """With a dropped out, and its masked values known all the same."""
    pool = Sum()
    seeds = pool.seeds("bcd", "bcde")
    known = {seed for seed, _ in (*cancelling(GROUP, "bcd", seeds), *pool.deals["d"][1])}
    for name in "abc":
        removed = [(seed, -sign) for seed, sign in pool.deals[name][1] if seed in known]
        assert len(removed) < 5
        assert not (masked(pool.sent(name), removed) == VALUES[name]).any()
    shares = b"".join(answer for _, answer in pool.answers("bcd", GROUP.members))
    assert len(shares) == 5 * len(seeds) == 5 * 3 * 3 * 16  # Its own, and with a and e.


@pytest.mark.parametrize("falsify", [lambda x: b"", lambda x: x[::-1], lambda x: x[:-1] + b"?"])
def test_false_shares_are_passed_over(falsify):
    pool = Sum()
    (liar, answer), *honest = pool.answers("abc", "eca")
    lie = [(liar, falsify(answer)), ("stranger", answer)]
    assert recover(GROUP, pool.dealt("abc"), lie + honest[:1]) is None
    assert recover(GROUP, pool.dealt("abc"), lie + honest) == (pool.seeds("abc", "bd") or "?")


def test_shares_that_do_not_give_the_dealers_seed_open_nothing():
    pool = Sum()
    shares, masks = pool.deals["a"]
    pool.deals["a"] = replace(shares, seed_hashes=shares.seed_hashes[::-1]), masks
    assert pool.seeds("abc", "abcde") is None


def test_a_malformed_key_spoils_nothing_for_the_others():
    assert Sum(e=bytes(32)).total("abcd", "ab") == true_total("abcd")


def test_each_sum_has_pair_masks_of_its_own():
    one, two = (Sum(sum_id=name).deals["a"][1] for name in (b"one", b"two"))
    assert len(set(one) & set(two)) == 1  # Its own mask follows from the entropy.


@pytest.mark.parametrize(
    ("trainers", "colluders", "sizes"),
    [(3, 0, [3]), (7, 1, [7]), (9, 1, [4, 5]), (20, 6, [10, 10]), (47, 9, [15, 16, 16])],
)
def test_groups_are_disjoint_and_have_a_member_to_spare(trainers, colluders, sizes):
    roster = tuple(Participant(f"{n}", ("trainer",)) for n in range(trainers))
    groups = secure_sum.update_groups(replace(JOB, roster=roster, colluders=colluders))
    assert [len(group.members) for group in groups] == sizes
    assert [name for group in groups for name in group.members] == [p.member for p in roster]


def test_masked_models_add_up_to_the_weighted_mean_in_every_dtype():
    layout = Layout(
        [
            Tensor("long", "F32", (2 * tensors.CHUNK + 3,)),
            Tensor("half", "BF16", (4,)),
            Tensor("mask", "F32", (2,), "buffer"),
            Tensor("steps", "I64", (1,), "buffer"),
        ]
    )

    def model(move):
        arrays = {
            "long": np.full(2 * tensors.CHUNK + 3, 0.3 + move / 7),
            "half": tensors.rounded(np.full(4, 1.0 + move), "BF16"),
            "mask": np.array([-np.inf, 0]),
            "steps": np.array([2**60 + 4 * move]),
        }
        return tensors.in_memory(layout, arrays)

    pool, base, weights = Sum(), model(0), {"a": (1, 100), "b": (2, 100), "c": (-3, 200)}
    sent = [
        masked_models.mask_update(base, model(move), weight, pool.deals[name][1])
        for name, (move, weight) in weights.items()
    ]
    hidden = tensors.whole(sent[0], sent[0].layout.tensors["long"])
    assert len(set(hidden.tolist())) == len(hidden), "equal values must get different masks"
    masks = cancelling(GROUP, "abc", pool.seeds("abc", "ab"))
    mean = masked_models.open_sum(base, layout, sent, 400, masks)
    found = {t.name: tensors.numbers(tensors.whole(mean, t), t.dtype) for t in layout}
    assert found["long"] == pytest.approx(0.3 - 0.75 / 7, abs=1e-7)
    assert found["half"].tolist() == [0.25] * 4
    assert (found["mask"].tolist(), found["steps"].tolist()) == ([-np.inf, 0], [2**60 - 3])
