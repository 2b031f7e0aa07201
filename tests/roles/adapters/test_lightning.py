from functools import partial

import pytest
from torch.nn import Module

from fedjury.roles.worker import Worker
from tests.roles.adapters import modules
from tests.roles.adapters.jobs import LEARNERS, history_of
from tests.roles.sites import JOB, Sites


async def test_a_lightning_module_joins_a_summed_job(tmp_path):
    assert (await history_of(tmp_path, "lightning_module.py", "summed")).rounds[-1].accuracy > 0.88


def test_its_schedule_goes_on_from_round_to_round(tmp_path, paths):
    sites = Sites(tmp_path, paths[:1], {"epochs": 2}, f"{LEARNERS}/lightning_module.py:Digits")
    sites.run(3)
    state = sites.workers[0].workspace.local(JOB).state(3, Module())
    (optimizer,) = state["checkpoint"]["optimizer_states"]
    assert optimizer["param_groups"][0]["lr"] == pytest.approx(0.05 * 0.98**6)


def test_a_schedule_that_asks_the_trainer_spans_the_whole_job(tmp_path, paths):
    def model(rounds, epochs):
        own = f"{modules.__file__}:Cycled"
        sites = Sites(tmp_path / str(rounds), paths[:1], {"epochs": epochs}, own)
        sites.training = partial(sites.training, rounds=rounds)
        for _ in range(rounds):
            sites.workers = [Worker(sites.configs[0])]
            sites.run()
        return sites.tensors()["layer.weight"].flatten().tolist()

    assert model(3, 2) == pytest.approx(model(1, 6), abs=1e-6)
