import pytest
from msgspec.structs import replace

from fedjury.protocol.crypto.merkle import Tree, verify


def contents(count):
    return [bytes([number]) * 32 for number in range(count)]


@pytest.mark.parametrize("count", [1, 2, 3, 5, 8, 13])
def test_each_example_has_a_proof_that_fits_nothing_else(count):
    tree = Tree(b"secret", contents(count))
    root = tree.root()
    for content in contents(count):
        proof = tree.prove(content)
        assert verify(root, count, content, proof)
        assert not verify(root, count, b"x" * 32, proof)
        assert not verify(root, count, content, replace(proof, index=proof.index + 1))
        assert not verify(root, count, content, replace(proof, path=(*proof.path, root)))
        assert not verify(root, 4 * count, content, proof)
    assert tree.prove(b"x" * 32) is None


def test_the_root_binds_content_and_copies_but_not_order():
    root = Tree(b"secret", contents(5)).root()
    assert Tree(b"secret", reversed(contents(5))).root() == root
    assert Tree(b"secret", contents(4)).root() != root
    assert Tree(b"secret", contents(5) + contents(1)).root() != root


def test_without_the_secret_a_guess_at_the_data_cannot_be_confirmed():
    assert Tree(b"secret", contents(5)).root() != Tree(b"guess", contents(5)).root()


def test_one_proof_does_not_give_another_examples_salt():
    tree = Tree(b"secret", contents(5))
    assert len({tree.prove(content).salt for content in contents(5)}) == 5
