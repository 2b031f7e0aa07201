import runpy
from pathlib import Path

import pytest

from fedjury.protocol.job import WorkloadSpec
from fedjury.roles.check import check
from fedjury.roles.deployment.predict import predict
from tests.roles.sites import JOB, Sites, config_for

EXAMPLES = Path(__file__).parents[2] / "examples"
run = runpy.run_path(str(EXAMPLES / "run.py"))["run"]
regression_data = runpy.run_path(str(EXAMPLES / "regression/make_data.py"))["make_data"]


@pytest.mark.parametrize("name", ["images", "table"])
async def test_the_classifiers_learn(tmp_path, name):
    assert (await run(name, tmp_path))["accuracy"] > 0.9


async def test_the_regression_beats_the_mean(tmp_path):
    variance_of_the_target = 0.593
    assert (await run("regression", tmp_path))["loss"] < 0.75 * variance_of_the_target


def test_a_workload_of_ones_own_predicts(tmp_path):
    paths, workload = regression_data(tmp_path), f"{EXAMPLES}/regression/workload.py:Progression"
    sites = Sites(tmp_path, paths, {"learning_rate": 0.01}, workload)
    sites.run(4)
    rows = predict(sites.configs[0], JOB, sites.spec, sites.model, paths)
    assert rows[0]["input"] == f"{paths[0]}, example 1"
    assert sum(row["output 0"] for row in rows) / 442 == pytest.approx(1.52, abs=0.2)


def test_check_points_at_the_line_on_which_a_workload_fails(tmp_path):
    source = (EXAMPLES / "regression/workload.py").read_text().replace('data["y"]', 'data["z"]')
    (tmp_path / "mine.py").write_text(source)
    line = source[: source.index('data["z"]')].count("\n") + 1
    own = {"own": f"{tmp_path}/mine.py:Progression"}
    config = config_for(tmp_path, regression_data(tmp_path)[0], workloads=own)
    (problem,) = check(config, WorkloadSpec("own", "data", {})).problems
    assert problem.startswith(f"{tmp_path}/mine.py, line {line}: KeyError")
