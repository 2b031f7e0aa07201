import pytest

from tests.roles.adapters.jobs import LEARNERS, history_of
from tests.roles.sites import JOB, Sites


async def test_a_lightning_module_joins_a_summed_job(tmp_path):
    assert (await history_of(tmp_path, "lightning_module.py", "summed")).rounds[-1].accuracy > 0.88


def test_its_schedule_goes_on_from_round_to_round(tmp_path, paths):
    sites = Sites(tmp_path, paths[:1], {"epochs": 2}, f"{LEARNERS}/lightning_module.py:Digits")
    sites.run(3)
    (optimizer,) = sites.workers[0].workspace.local(JOB).state(3)["checkpoint"]["optimizer_states"]
    assert optimizer["param_groups"][0]["lr"] == pytest.approx(0.05 * 0.98**6)
