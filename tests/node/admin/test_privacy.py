"""What the commands tell an operator about privacy, and a home that is restored."""

import asyncio
import json
import shutil

import numpy as np
import pytest

from fedjury.node.cli.approve import approve
from fedjury.node.cli.check import check
from fedjury.node.cli.privacy import privacy
from fedjury.node.cli.status import status
from fedjury.node.config.settings import Policy
from fedjury.protocol.errors import FedjuryError
from tests.node.admin.homes import eventually
from tests.node.privacy.test_policy import JOB

COLUMNS = [f"lab {number}" for number in range(13)]
TABLE = {
    "label": "ill",
    "patient": "mrn",
    "classes": 2,
    "columns": COLUMNS,
    "center": [0],
    "spread": [1],
}


@pytest.fixture
def said(capsys):
    async def run(command, home, **options):
        capsys.readouterr()
        await asyncio.to_thread(command, home.folder, **options)
        out = capsys.readouterr().out
        return json.loads(out) if options.get("as_json") else out

    return run


def write_table(path, patients):
    x = np.random.default_rng(patients).normal(size=(patients, len(COLUMNS))).round(2)
    rows = [",".join(map(str, (f"p{n}", *row, int(row[0] > 0)))) for n, row in enumerate(x)]
    path.write_text("\n".join([",".join(["mrn", *COLUMNS, "ill"]), *rows]))
    return {"main": str(path)}


async def test_approve_and_check_say_what_a_job_reads_sends_and_costs(homes, said, tmp_path):
    await homes.federate("b", consents=False, policy=Policy())
    await homes.stop("a", "b")
    for name, patients in (("a", 400), ("b", 12)):
        homes.edit(name, data=write_table(tmp_path / f"{name}.csv", patients))
    await homes.start("a", "b")
    job = await homes.submit(privacy="private", epsilon=2, settings=TABLE)
    for shown in (await said(approve, homes["b"], show=True), await said(check, homes["b"])):
        assert f"the column ill from these columns: {', '.join(COLUMNS)}." in shown
        assert "To a: its change to the model in each round, with noise." in shown
        assert "of its budget of 10." in shown
        assert "patients are few for that noise" in shown
    assert "patients are enough" in await said(check, homes["a"])
    (tmp_path / "job.toml").write_text('rounds = 1\nsettings = { label = "ill", patient = "mrn" }')
    drafted = await said(check, homes["b"], job_file=tmp_path / "job.toml")
    assert "but not submit it: this site has too few patients" in drafted
    assert not (await said(privacy, homes["b"], as_json=True))["charges"]

    await said(approve, homes["b"], yes=True)
    await homes.finish(job)
    assert "The job is finished." in await said(approve, homes["b"], show=True)
    assert "Privacy: private, ε = 2" in await said(status, homes["b"])
    assert "have spent or reserved ε = 2." in await said(privacy, homes["a"])


async def test_an_exception_needs_the_jobs_whole_id(homes, said, impatient):
    await homes.federate("b", policy=Policy())
    job = await homes.submit(name="study")
    shown = await said(approve, homes["b"], show=True)
    assert "gives patients no guarantee" in shown and "The policy refuses it" in shown
    with pytest.raises(FedjuryError, match="does not accept"):
        await said(approve, homes["b"], job=job.id.hex(), yes=True)
    for vague in ("", "study", job.id.hex()[:16]):
        with pytest.raises(FedjuryError, match="whole id"):
            await said(approve, homes["b"], job=vague, yes=True, beyond_policy=True)
    await said(approve, homes["b"], job=job.id.hex(), yes=True, beyond_policy=True)
    await homes.finish(job)
    assert "no guarantee remains" in await said(privacy, homes["b"])
    with pytest.raises(FedjuryError, match="nothing to approve"):
        await said(approve, homes["b"], yes=True)
    await homes.stop("a")
    assert "has made an exception" in await said(approve, homes["b"], show=True)


async def test_a_restored_home_knows_what_it_spent_after_the_backup(homes, said, tmp_path):
    await homes.federate("b", policy=Policy(epsilon=5))
    await homes.stop("b")
    backup = shutil.copytree(homes["b"].folder, tmp_path / "backup")
    await homes.start("b")
    await homes.run(**JOB, privacy="private")
    await homes.stop("b")
    shutil.rmtree(homes["b"].folder)
    shutil.copytree(backup, homes["b"].folder)

    second = await homes.submit(**JOB, privacy="private")
    await homes.start("b")
    await eventually(lambda: "past its `policy.epsilon`" in " ".join(homes.status("b").troubles))
    assert homes.job_status("b", second).state == "proposed"
    statement = await said(privacy, homes["b"], as_json=True)
    assert statement["epsilon"] == pytest.approx(4, abs=0.001)
