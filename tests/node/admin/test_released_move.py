"""A federation that 0.1.0 founded, on its old registry and on the way to the new one."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from fedjury.node.admin.commands import (
    ApproveJob,
    Departed,
    Review,
    RevokeInvitation,
    WithdrawFromJob,
)
from fedjury.node.audit.chain import block_hash
from fedjury.node.audit.jobs import audit
from fedjury.node.audit.session import Options
from fedjury.protocol.errors import FedjuryError
from tests.node.admin.homes import Homes, eventually
from tests.node.admin.test_succession import assert_clean, move
from tests.released import conftest
from tests.released.test_daemons import HOMES, forwarding, listen_on_a_free_port

files, proxy = conftest.files, conftest.proxy
NAMES = (("again", 6), ("unwanted", 1))
AGAIN = {"start": "screening", "settings": {"class_counts": {"clear": 5, "mild": 3, "severe": 1}}}


async def test_it_moves_in_mid_job_and_then_records_what_its_registry_could_not(
    files, proxy, monkeypatch
):
    monkeypatch.setattr("fedjury.node.admin.leaving.RECORDING_SECONDS", 0.2)
    with ExitStack() as stack:
        ports = dict(listen_on_a_free_port(home, stack) for home in HOMES)
        stack.enter_context(forwarding(proxy, ports))
        homes = Homes(files, [], stack.enter_context(ThreadPoolExecutor(1)))
        anchor = block_hash(files / "south", 5)
        await homes.start(*HOMES)
        try:
            await homes.invite("north", name="newcomer")
            with pytest.raises(FedjuryError, match=r"from fedjury 0\.1\.0.*fedjury move"):
                await homes.ask("north", RevokeInvitation("newcomer"), str)
            jobs = [await homes.submit("south", name=name, rounds=n, **AGAIN) for name, n in NAMES]
            await homes.ask("north", ApproveJob(jobs[0].id), Review)
            await eventually(lambda: homes.job_status("south", jobs[0]).rounds_done)
            assert not (await homes.ask("north", WithdrawFromJob("unwanted"), Departed)).recorded
            await move(homes, "south", *HOMES)
            assert homes.node("south").registry.jobs[jobs[0].id].state == "running"
            await homes.finish(jobs[0])
            await eventually(lambda: homes.job_status("south", jobs[1]).state == "cancelled")
            await homes.ask("north", RevokeInvitation("newcomer"), str)
            result = await audit(files / "south", Options(), data=False)
        finally:
            await homes.stop(*homes.operators)
    assert_clean(result)
    assert {"screening", "again"} <= {job.name for job in result.jobs}
    assert block_hash(files / "south", 5, past=1) == anchor
