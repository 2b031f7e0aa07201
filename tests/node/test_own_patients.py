"""`compare`, `evaluate`, `jobs` and a site's own tuning, through the commands."""

import asyncio
import csv
import struct
from functools import partial

import numpy as np
import polars as pl
import pytest
from safetensors.numpy import load_file
from scipy.stats import binomtest
from sklearn import metrics
from sklearn.calibration import calibration_curve

from fedjury.node.harness import Site, over_sockets
from tests.node.audit.runs import fedjury
from tests.node.dashboard.test_pages import words
from tests.node.test_gate import SETTINGS
from tests.roles.sites import clinic


@pytest.fixture(scope="module")
def homes(tmp_path_factory):
    """A site with a rare disease, a usual one, and a small one where nearly all are ill."""
    folder = tmp_path_factory.mktemp("clinics")
    kinds = (
        {"patients": 900, "ill": 0.08, "effect": 1.2},
        {"patients": 600, "ill": 0.3, "effect": 1.2},
        {"patients": 46, "ill": 0.98, "effect": 0},
    )

    async def run():
        sites = [Site(clinic(folder, seed, **kind)) for seed, kind in enumerate(kinds)]
        async with over_sockets(sites, folder=folder) as federation:
            for rounds in (1, 2):
                job = await federation.submit(rounds=rounds, privacy="open", settings=SETTINGS)
                await federation.conclude(job)
            return [home.folder for home in federation.homes.values()], job.id.hex()

    return asyncio.run(run())


@pytest.fixture
def run(capsys):
    return partial(fedjury, capsys)


def predicted(run, home, table):
    rows = run("predict", home, table, "--json").json["predictions"]
    truth = list(csv.DictReader(table.read_text().splitlines()))
    return (
        np.array([row["outcome"] == "ill" for row in truth]),
        np.array([row["prediction"] == "ill" for row in rows]),
        np.array([row["p(ill)"] for row in rows]),
        np.array([int(row["age"]) for row in truth]),
    )


def test_a_site_that_the_shared_model_fails_can_use_an_adapted_one(homes, run, tmp_path):
    home, new = homes[0][2], clinic(tmp_path, 9, patients=200, ill=0.98, effect=0)
    assert "always giving the same answer" in run("predict", home, new).err
    assert run("deploy", home, "--json").json["deployed"] is None
    assert "fedjury compare" in run("deploy", home, "--adapted").err
    found = run("compare", home, "--json").json["comparison"]
    assert (found["advice"], found["cross_validated"], found["patients"]) == ("adapted", True, 46)
    assert found["gains"]["shared"]["high"] < -0.3
    assert found["gains"]["adapted"]["low"] < 0 < found["gains"]["adapted"]["high"]
    assert "favours the shared" in run("compare", home).out
    assert run("deploy", home, "--adapted").code == 0
    assert "of job job, adapted" in run("status", home).out
    ill, called, _, _ = predicted(run, home, new)
    assert np.mean(ill == called) > 0.95
    assert run("report", home, "-o", tmp_path / "report.html").code == 0
    report = (tmp_path / "report.html").read_text("utf-8")
    assert "adapted" not in report and "declined" not in report
    assert run("report", home, "-o", tmp_path / "report.html", "--local").code == 0
    assert "federation is no help" in (tmp_path / "report.html").read_text("utf-8")


def test_with_a_rare_class_the_adapted_model_finds_it(homes, run):
    found = run("compare", homes[0][0], "--job", homes[1], "--json").json["comparison"]
    assert (found["metric"], found["cross_validated"]) == ("balanced accuracy", False)
    assert found["figures"]["adapted"] > found["figures"]["shared"] + 0.05
    assert found["common_answer"] == 0.5


def test_clinical_figures_are_scikit_learns_on_what_predict_gives(homes, run, tmp_path):
    home, new = homes[0][1], clinic(tmp_path, 8, ill=0.3, effect=1.2)
    assert "--positive: well, ill" in run("evaluate", home, "--job", homes[1]).err
    assert "one of the classes" in run("deploy", home, "--job", homes[1], "--threshold", 0.1).err
    assert not run("deploy", home, "--job", homes[1], "--positive", "ill", "--threshold", 0.1).code
    ill, called, chances, age = predicted(run, home, new)
    assert (called == (chances >= 0.1)).all() and (called != (chances >= 0.5)).any()

    plot = tmp_path / "curves.png"
    groups = run("evaluate", home, new, "--by", "age:50,65", "--plot", plot, "--json").json[
        "groups"
    ]
    bands = {
        "all": age > 0,
        "age under 50": age < 50,
        "age 50 to under 65": (age >= 50) & (age < 65),
        "age 65 or more": age >= 65,
    }
    assert [group["name"] for group in groups] == list(bands)
    for group, at in zip(groups, bands.values(), strict=True):
        y, answer = ill[at], called[at]
        assert group["patients"] == at.sum()
        assert {name: f["value"] for name, f in group["figures"].items()} == pytest.approx(
            {
                "sensitivity": metrics.recall_score(y, answer),
                "specificity": metrics.recall_score(~y, ~answer),
                "ppv": metrics.precision_score(y, answer),
                "npv": metrics.precision_score(~y, ~answer),
                "auc": metrics.roc_auc_score(y, chances[at]),
            }
        )
        shares, means = calibration_curve(y, chances[at], n_bins=10)
        points = [(share["value"], mean) for mean, share in group["calibration"]]
        assert np.array(points) == pytest.approx(np.column_stack([shares, means]), abs=1e-5)
    assert plot.read_bytes().startswith(b"\x89PNG")
    assert "--by age:50,65" in run("evaluate", home, "--by", "age").err
    assert "flatter" not in run("evaluate", home, new).out
    assert "flatter" in run("evaluate", home, home.parent / "clinic-1.csv").out
    assert "has no column 'ward'" in run("evaluate", home, "--by", "ward").err
    assert "no patient is negative" in run("evaluate", home, clinic(tmp_path, 7, ill=1)).out


def test_a_group_can_be_of_a_column_that_the_model_does_not_read(homes, run, tmp_path):
    table = pl.read_csv(new := clinic(tmp_path, 8, ill=0.3, effect=1.2))
    ward = ["North"] * 50 + [" north"] * 50 + ["South"] * 290 + [""] * 10
    table.with_columns(ward=pl.Series(ward), year=2000 + pl.int_range(400) // 100).write_csv(new)

    def groups(by):
        found = run("evaluate", homes[0][1], new, "--positive", "ill", "--by", by, "--json")
        return {
            g["name"]: (g["patients"], (g["figures"]["sensitivity"] or {}).get("examples"))
            for g in found.json["groups"][1:]
        }

    assert groups("ward") == {
        "ward=North": (100, 100),
        "ward=South": (290, 20),
        "ward is missing": (10, None),
    }
    assert groups("year:2001") == {"year under 2001": (100, 100), "year 2001 or more": (300, 20)}


async def test_submit_says_what_will_go_unmeasured(tmp_path, run):
    file, sites = tmp_path / "job.toml", [Site(clinic(tmp_path, seed)) for seed in range(3)]
    async with over_sockets(sites, folder=tmp_path):
        pass

    def submit(roster=""):
        file.write_text(f'rounds = 1\n{roster}[settings]\nlabel = "outcome"\npatient = false\n')
        return run("submit", tmp_path / "site-0", file).out

    said = await asyncio.to_thread(submit)
    assert "contribution, since the job is private" in said and "sensitivity" not in said
    said = await asyncio.to_thread(submit, "[sites.site-0]\n[sites.site-1]\n")
    assert "sensitivity, specificity and AUC, since that takes 3" in said


async def test_every_command_takes_the_sites_own_model_once_it_is_in_use(tmp_path, run):
    """The small site's marker points the other way, which no recalibration mends."""
    kinds = (1000, 2.5), (1000, 2.5), (300, -2.5)
    tables = [clinic(tmp_path, n, patients=size, effect=e) for n, (size, e) in enumerate(kinds)]
    async with over_sockets(list(map(Site, tables)), folder=tmp_path) as federation:
        await federation.conclude(await federation.submit(rounds=2, settings=SETTINGS))
    home, new = tmp_path / "site-2", clinic(tmp_path, 9, effect=-2.5)

    def use():
        assert run("compare", home).out.endswith(" --own\n")
        assert run("deploy", home, "--own").code == 0
        ill, called, _, _ = predicted(run, home, new)
        assert np.mean(ill == called) > 0.85
        watched = run("monitor", home, new, "--json").json["comparison"]
        assert watched["now"] == pytest.approx(np.mean(ill == called)) and watched["before"] > 0.8

        assert "--as-used" in run("export", home, "-o", tmp_path / "own").err
        for name, option in (("own", "--as-used"), ("shared", "--shared")):
            assert run("export", home, "-o", tmp_path / name, option).code == 0
        own, shared = (
            np.diff(load_file(tmp_path / name)["head.weight"], axis=0).ravel()
            for name in ("own", "shared")
        )
        assert own @ shared < 0
        next(home.rglob("*.own")).write_bytes(b"")
        assert "missing or altered" in run("predict", home, new).err

    await asyncio.to_thread(use)


def test_the_report_gives_each_sites_figure_with_its_size_and_interval(homes, run, tmp_path):
    own = run("deploy", homes[0][0], "--json").json["models"]
    own = next(found["reference"] for found in own if found["job"] == homes[1])
    right, size = own["sums"][0], own["examples"]
    low, high = binomtest(right, size).proportion_ci(method="wilson")
    run("report", homes[0][1], "-o", tmp_path / "report.html")
    row = f"site-0 {size} {right / size:.1%} ({low:.1%} to {high:.1%})"
    assert row in words((tmp_path / "report.html").read_text("utf-8"))


def test_nothing_that_a_site_finds_for_itself_is_in_its_bundle(homes, run, tmp_path):
    home = homes[0][2]
    shift = run("compare", home, "--json").json["comparison"]["adaptation"]["shifts"][0]
    assert run("collect", home, tmp_path / "bundle").code == 0
    secrets = b"same answer", b"declined", b"cross_validated", struct.pack(">d", shift)

    def found(folder):
        content = b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())
        return [secret in content for secret in secrets]

    assert all(found(home)) and not any(found(tmp_path / "bundle"))
    assert not found(homes[0][1])[3]


def test_jobs_says_what_each_changed(homes, run):
    first, second = run("jobs", homes[0][1], "--json").json["jobs"]
    assert (first["changes"], second["changes"]) == ({}, {"rounds": ["1", "2"]})
    pooled = run("deploy", homes[0][1], "--job", homes[1], "--json").json["quality"]["accuracy"]
    assert second["quality"] == {"accuracy": pooled}
    assert "rounds 1 → 2" in run("jobs", homes[0][1]).out


async def test_a_regression_is_gated_compared_and_evaluated_in_its_own_metric(tmp_path, run):
    tables = [clinic(tmp_path, seed, patients=200, effect=6) for seed in range(2)]
    settings = {"label": "strong", "patient": False, "columns": ["weak", "outcome"]}
    async with over_sockets(list(map(Site, tables)), folder=tmp_path) as federation:
        draft = {"workload": "regressor", "rounds": 2, "privacy": "open", "settings": settings}
        await federation.conclude(await federation.submit(**draft))
    home, command = tmp_path / "site-1", partial(asyncio.to_thread, run)
    deployed = (await command("deploy", home, "--json")).json["deployed"]
    assert "against always giving the same answer" in deployed["reason"]
    assert "only a classifier" in (await command("deploy", home, "--threshold", 0.5)).err

    found = (await command("compare", home, "--json")).json["comparison"]
    figures = found["figures"]
    assert found["gains"]["shared"]["value"] == pytest.approx(figures["own"] - figures["shared"])

    rows = (await command("predict", home, tables[0], "--json")).json["predictions"]
    truth = [float(row["strong"]) for row in csv.DictReader(tables[0].read_text().splitlines())]
    errors = np.abs(np.array([row["prediction"] for row in rows]) - truth)
    groups = (await command("evaluate", home, tables[0], "--by", "outcome", "--json")).json[
        "groups"
    ]
    assert {g["name"]: g["figures"]["error"]["value"] for g in groups} == pytest.approx(
        {
            "all": errors.mean(),
            "outcome=ill": errors[:100].mean(),
            "outcome=well": errors[100:].mean(),
        },
        abs=0.01,
    )
    given = [row["prediction"] for row in rows]
    assert {name: f["value"] for name, f in groups[0]["figures"].items()} == pytest.approx(
        {
            "error": metrics.mean_absolute_error(truth, given),
            "rmse": metrics.root_mean_squared_error(truth, given),
            "bias": np.mean(given) - np.mean(truth),
            "r2": metrics.r2_score(truth, given),
        },
        abs=1e-4,
    )
