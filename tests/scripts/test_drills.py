"""The quick part of the drills. Each raises DrillError if the daemons fail it."""

import subprocess

import pytest

from fedjury.scripts.drills import crashes, machines, networks
from tests.programs import require


@pytest.fixture
def namespaces():
    for program in ("unshare", "nsenter", "ip", "ss"):
        require(program, "install util-linux and iproute2")
    if subprocess.run(["unshare", "--map-root-user", "--net", "--mount", "true"]).returncode:
        require("user namespaces", "let users make them")


def test_three_sites_in_namespaces_finish_a_job_by_the_manual(tmp_path, namespaces):
    networks.manual(tmp_path)


def test_kill_9_changes_no_model(tmp_path):
    plan = [("aggregator", "recording"), ("host", "revealing")]
    assert crashes.crashes(tmp_path, plan)["rounds"] == 3


def test_kill_9_gives_no_second_release(tmp_path):
    assert crashes.releases(tmp_path, ["updating"])["releases"] == 9


def test_a_full_disk_is_named_and_loses_nothing(tmp_path, namespaces):
    assert machines.full_disk(tmp_path, victims=("north",))["north"]
