from typing import get_args

import pytest

from fedjury.node.harness import digit_sites
from fedjury.node.harness.schedules import TINY, BrokenPromiseError, run_schedule
from fedjury.protocol.job import Privacy
from fedjury.roles import aggregator

MODES = get_args(Privacy)


@pytest.fixture(scope="module")
def sites(tmp_path_factory):
    return digit_sites(tmp_path_factory.mktemp("digits"), 4)


@pytest.mark.parametrize("seed", range(12))
async def test_a_schedule_of_faults_breaks_no_promise(sites, seed):
    assert (await run_schedule(sites, TINY, seed, MODES[seed % len(MODES)])).faults


async def test_the_schedules_notice_a_wrong_average(sites, monkeypatch):
    right = aggregator.aggregate
    monkeypatch.setattr(aggregator, "aggregate", lambda *args: right(*args[:3], args[3][:1]))
    with pytest.raises(BrokenPromiseError, match="not its updates' mean"):
        await run_schedule(sites, TINY, 0)


async def test_a_schedule_repeats_exactly_from_its_seed(sites):
    first, again = [await run_schedule(sites, TINY, 1, "summed") for _ in range(2)]
    assert first == again


@pytest.mark.parametrize("seed", [0, 73])
async def test_a_schedule_breaks_no_promise_with_panels(tmp_path, seed):
    run = await run_schedule(digit_sites(tmp_path, 11), TINY, seed, MODES[seed % 2 * 2], True)
    assert run.faults and run.rounds_with_panels
