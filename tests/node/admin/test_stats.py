"""`fedjury stats` and `draft`, on real homes."""

import subprocess

import numpy as np
import pytest

from fedjury.node.admin.commands import SubmitJob
from fedjury.node.admin.draft import read_draft
from fedjury.node.admin.status import POOLED
from fedjury.node.cli.approve import approve
from fedjury.node.cli.draft import draft
from fedjury.node.cli.privacy import privacy
from fedjury.node.cli.report import report
from fedjury.node.cli.stats import stats
from fedjury.node.launcher.processes import FEDJURY
from fedjury.protocol.job import Job
from tests.node.admin.homes import eventually
from tests.node.admin.test_privacy import said  # noqa: F401
from tests.roles.workloads.classifier.test_dictionary import COUNT, clinic, save

JOB = """
rounds = 2
privacy = "{}"
sites = {{ a = {{ roles = ["aggregator"] }}, b = {{}}, c = {{}}, d = {{}} }}

[settings]
patient = false
columns = ["age", "cholesterol", "creatinine", "sex"]
"""


@pytest.mark.parametrize("mode", ["private", "summed"])
async def test_a_centre_without_data_pools_statistics_and_submits(homes, said, tmp_path, mode):  # noqa: F811
    tables = {name: clinic(seed) for seed, name in enumerate("bcd")}
    tables["c"]["label"][:120] = ["dead"] * 120
    tables["d"]["creatinine"] = [value / 88.4 for value in tables["d"]["creatinine"]]
    tables["d"]["age"][::2] = [""] * (COUNT // 2)
    await homes.federate("b", "c", "d")
    await homes.stop(*"abcd")
    homes.edit("a", data={})
    for name, columns in tables.items():
        homes.edit(name, data={"main": str(save(tmp_path / f"{name}.csv", **columns))})
    await homes.start(*"abcd")
    (file := tmp_path / "job.toml").write_text(JOB.format(mode))

    await said(stats, homes["a"], file=file, epsilon=3)
    await eventually(
        lambda: all([job.phase for job in homes.status(n).jobs] == [POOLED] for n in "abcd")
    )
    assert "a histogram of each column" in await said(approve, homes["b"], show=True)
    lines = (await said(stats, homes["b"], as_json=True))["lines"]
    found = {(line["column"], line["figure"]): (line["here"], line["pool"]) for line in lines}
    close = 0.15 if mode == "private" else 0.02
    cholesterol = [np.mean(columns["cholesterol"]) for columns in tables.values()]
    assert found["", "patients"] == (COUNT, pytest.approx(3 * COUNT, rel=close))
    assert found["cholesterol", "mean"] == pytest.approx(
        (cholesterol[0], np.mean(cholesterol)), rel=close
    )
    assert found["label", "dead"] == (0, pytest.approx(0.1, abs=close / 3))
    assert found["age", "missing"] == (0, pytest.approx(1 / 6, abs=close / 3))
    shown = await said(stats, homes["d"])
    assert "creatinine, mean: typically 0.99" in shown
    assert "age, missing: far more often" in shown
    assert "cholesterol, mean:" not in shown
    spent = [(await said(privacy, homes[name], as_json=True))["epsilon"] for name in "ab"]
    assert spent == pytest.approx([0, 3 * (mode == "private")], abs=0.01)

    await said(report, homes["b"], out=tmp_path / "report.html")
    assert "job-stats" in (tmp_path / "report.html").read_text("utf-8")
    subprocess.run([*FEDJURY, "audit", homes["b"].folder, "--offline"], check=True)

    (tmp_path / "d.mapping.toml").write_text("[columns]\ncreatinine = { factor = 88.4 }")
    await said(stats, homes["a"], file=file, out=tmp_path / "new.toml")
    job = await homes.ask("a", SubmitJob(read_draft(tmp_path / "new.toml")), Job)
    assert {"dead", "ill", "well"} <= set(job.workload.classes)
    assert job.settings_cost == 0
    assert job.workload.settings["center"][1] == pytest.approx(240, rel=close)
    await homes.finish(job)


async def test_a_drafted_file_lets_a_small_site_submit_a_private_job(homes, said, tmp_path):  # noqa: F811
    await homes.federate()
    await homes.stop("a")
    few = {name: values[:30] for name, values in clinic().items()}
    homes.edit("a", data={"main": str(save(tmp_path / "a.csv", **few))})
    await homes.start("a")
    (file := tmp_path / "job.toml").write_text("rounds = 1\n[settings]\npatient = false")
    shown = await said(draft, homes["a"], file=file, out=tmp_path / "new.toml")
    assert "cholesterol: Does 0 mean unknown?" in shown
    job = await homes.ask("a", SubmitJob(read_draft(tmp_path / "new.toml")), Job)
    assert (job.privacy, job.settings_cost, job.workload.classes) == ("private", 0, ("ill", "well"))
