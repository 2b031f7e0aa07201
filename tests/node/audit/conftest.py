import asyncio
import shutil

import msgspec
import pytest

from fedjury.node.config.home import Home
from fedjury.node.harness import digit_sites, over_sockets
from fedjury.node.store.history import job_history, open_records
from fedjury.roles.attacks.sites import LabelFlipper
from tests.node.audit.runs import POISONER, SETTINGS, Run, run_to_the_end, with_adversary


@pytest.fixture(scope="session")
def finished(tmp_path_factory):
    """Five real homes after a job with a poisoner. Nothing runs, and no test changes them."""
    folder = tmp_path_factory.mktemp("finished")
    sites = with_adversary(digit_sites(folder / "data", 5), {POISONER: LabelFlipper()})

    async def run():
        async with over_sockets(sites, folder=folder) as federation:
            history = await run_to_the_end(federation, rounds=4, settings=SETTINGS)
            return await federation.conclude(history.job)

    job = asyncio.run(run()).job
    with open_records(Home(folder / "site-0")) as (store, registry):  # With its sealed values.
        return Run(folder, job_history(store, registry.jobs[job.id]))


@pytest.fixture
def home(finished, tmp_path):
    """A copy of site-1's home and data, to damage."""
    home = Home(shutil.copytree(finished.folder / "site-1", tmp_path / "home"))
    data = shutil.copy(finished.folder / "data" / "site-1.npz", tmp_path)
    home.save_config(msgspec.structs.replace(home.config(), data={"main": str(data)}))
    return home
