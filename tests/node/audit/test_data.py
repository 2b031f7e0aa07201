import json

import numpy as np
import pytest

from fedjury.node.audit.data import ExampleProof
from fedjury.node.config.home import load
from fedjury.roles.data.versions import Versions
from tests.node.audit.runs import fedjury


@pytest.fixture
def arrays(home):
    with np.load(home.config().data["main"]) as file:
        return file["x"], file["y"]


@pytest.fixture
def example(arrays, tmp_path):
    np.savez(tmp_path / "example.npz", x=arrays[0][5:6], y=arrays[1][5:6])
    return tmp_path / "example.npz"


@pytest.fixture
def proof(home, example, tmp_path, capsys):
    ran = fedjury(
        capsys, "prove", home.folder, example, "--round", 2, "-o", tmp_path / "proof.json"
    )
    assert ran.code == 0
    return tmp_path / "proof.json"


def verify(capsys, finished, proof, example):
    other_site = finished.folder / "site-3"
    return fedjury(capsys, "verify", other_site, proof, example, "--offline", "--json")


def test_another_site_verifies_that_an_example_was_in_a_version(finished, proof, example, capsys):
    ran = verify(capsys, finished, proof, example)
    source = finished.record(2).sources["site-1"]
    assert (ran.code, ran.json["member"], ran.json["round"]) == (0, "site-1", 2)
    assert (ran.json["version"]["root"], ran.json["weight"]) == (
        source.data.root.hex(),
        source.weight,
    )
    assert len(ran.json["proved"]) == 1


def test_a_proof_holds_no_other_examples_hash(finished, home, proof):
    setup, root = home.worker_setup(), finished.record(2).sources["site-1"].data.root
    hashes = set(Versions(home.folder / "worker", setup.salt).stored(root).hashes())
    (inclusion,) = load(proof, ExampleProof).examples
    shown = {inclusion.content, inclusion.proof.salt, *inclusion.proof.path}
    assert shown & hashes == {inclusion.content}


def test_a_proof_does_not_fit_another_label(finished, proof, example, arrays, capsys):
    np.savez(example, x=arrays[0][5:6], y=(arrays[1][5:6] + 1) % 10)
    ran = verify(capsys, finished, proof, example)
    assert (ran.code, ran.json["proved"], len(ran.json["unproved"])) == (3, [], 1)


def test_a_proof_does_not_fit_another_sites_version(finished, proof, example, capsys):
    proof.write_text(json.dumps(json.loads(proof.read_text()) | {"member": "site-2"}))
    assert verify(capsys, finished, proof, example).code == 3


def test_an_example_that_was_never_there_has_no_proof(home, arrays, example, tmp_path, capsys):
    np.savez(example, x=arrays[0][5:6] / 2, y=arrays[1][5:6])
    ran = fedjury(capsys, "prove", home.folder, example, "-o", tmp_path / "proof.json")
    assert "was not in this site's data" in ran.err
    assert not (tmp_path / "proof.json").exists()


def test_an_example_stays_provable_after_the_site_has_deleted_it(
    finished, home, arrays, example, tmp_path, capsys
):
    np.savez(home.config().data["main"], x=arrays[0][9:], y=arrays[1][9:])
    assert fedjury(capsys, "prove", home.folder, example, "-o", tmp_path / "late.json").code == 0
    assert verify(capsys, finished, tmp_path / "late.json", example).json["round"] == 4


def test_a_site_shows_whether_its_data_has_changed(home, arrays, capsys):
    x, y = arrays
    np.savez(home.config().data["main"], x=x[::-1], y=y[::-1])
    assert fedjury(capsys, "changes", home.folder).out.endswith("unchanged\n")
    x[0] /= 2
    np.savez(home.config().data["main"], x=x[:-2], y=y[:-2])
    (found,) = fedjury(capsys, "changes", home.folder, "--json").json["versions"]
    assert (found["changed"], found["new"], found["gone"]) == (True, 1, 3)
    assert found["rounds"] == [1, 2, 3, 4]
