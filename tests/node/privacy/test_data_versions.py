"""A private job's data version says that the data has changed, and little else."""

from fedjury.protocol.codec import digest
from fedjury.protocol.crypto import merkle
from fedjury.protocol.job import WorkloadSpec
from fedjury.roles.data.versions import Versions

SPEC = WorkloadSpec("classifier", "main", {"categories": {"gene": ["usual", "rare"]}})
EXAMPLES = [digest("example", number) for number in range(50)]


def test_it_hides_the_number_of_examples_and_still_proves_each(tmp_path):
    versions = Versions(tmp_path, b"salt")
    version = versions.record(SPEC, b"".join(EXAMPLES), private=True)
    assert version.examples == 64
    assert versions.record(SPEC, b"".join(EXAMPLES), private=True) == version
    assert versions.stored(version.root).hashes() == EXAMPLES
    for example in EXAMPLES:
        assert merkle.verify(version.root, 64, example, versions.prove(version.root, example))


def test_two_jobs_cannot_tell_that_their_settings_read_every_patient_alike(tmp_path):
    versions, contents = Versions(tmp_path, b"salt"), b"".join(EXAMPLES)
    other = WorkloadSpec("classifier", "main", {"categories": {"gene": ["usual", "unheard of"]}})
    assert versions.record(SPEC, contents, True).root != versions.record(other, contents, True).root


def test_a_damaged_version_is_made_again_from_the_data(tmp_path):
    versions, spec = Versions(tmp_path, bytes(32), False), WorkloadSpec("classifier", "main", {})
    true = versions.record(spec, contents := bytes(range(96)))
    path = tmp_path / "versions" / true.root.hex()
    sound = path.read_bytes()
    for at in range(len(sound)):
        path.write_bytes(sound[:at] + bytes([sound[at] ^ 4]) + sound[at + 1 :])
        again = versions.record(spec, contents)
        assert (again.root, again.examples) == (true.root, 3)
        assert versions.prove(true.root, contents[:32])
