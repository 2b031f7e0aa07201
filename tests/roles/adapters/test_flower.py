"""Flower pins older libraries than ours, so .ci/run has this file run beside its own."""

import pytest

from tests.roles.adapters.jobs import history_of

pytest.importorskip("flwr")


@pytest.mark.parametrize(("privacy", "poisoned"), [("summed", False), ("open", True)])
async def test_a_flower_client_joins_a_job(tmp_path, privacy, poisoned):
    history = await history_of(tmp_path, "flower_client.py", privacy, poisoned)
    assert history.rounds[-1].accuracy > 0.88
