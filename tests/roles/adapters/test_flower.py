"""Flower pins older libraries than ours, so .ci/run has this file run beside its own."""

import json

import pytest

from tests.roles.adapters.jobs import LEARNERS, history_of
from tests.roles.sites import JOB, Sites

pytest.importorskip("flwr")


@pytest.mark.parametrize(("privacy", "poisoned"), [("summed", False), ("open", True)])
async def test_a_flower_client_joins_a_job(tmp_path, privacy, poisoned):
    history = await history_of(tmp_path, "flower_client.py", privacy, poisoned)
    assert history.rounds[-1].accuracy > 0.88


def test_its_evaluate_gets_the_test_items_and_speaks_only_to_the_site(tmp_path, paths, capsys):
    sites = Sites(tmp_path, paths[:1], workload=f"{LEARNERS}/flower_client.py:Digits")
    sites.run(2)
    expected, loaded = sites.quality(), sites.workers[0].workspace.load(sites.spec, JOB)
    sites.run()
    told = json.loads(capsys.readouterr().err.splitlines()[-1].partition("starts from: ")[2])
    assert (told["examples"], told["accuracy"]) == (len(loaded.data.test), pytest.approx(expected))
