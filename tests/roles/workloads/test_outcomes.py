"""The regressor, the multi-label classifier and the survival model."""

from functools import partial

import numpy as np
import polars as pl
import pytest
import torch

from fedjury.node.audit.jobs import audit
from fedjury.node.config.home import Home
from fedjury.node.dashboard.report import write_report
from fedjury.node.deployment.pooled import pooled_headline
from fedjury.node.harness import Site, in_memory, over_sockets
from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.job import WorkloadSpec
from fedjury.roles.check import check
from fedjury.roles.data.examples import content_of
from fedjury.roles.deployment.export import export
from fedjury.roles.deployment.predict import predict
from fedjury.roles.workloads.outcomes import concordance
from fedjury.roles.workloads.outcomes.survival import Survival, SurvivalSettings
from fedjury.scripts.reproductions import tcga
from tests.node.audit.runs import OFFLINE
from tests.roles.sites import JOB, Sites, config_for, save_image, save_table

JOBS = {
    "regressor": {"label": "stay", "ignore": ["days", "died", "old", "sick"]},
    "multilabel": {"labels": ["old", "sick"], "ignore": ["stay", "days", "died"]},
    "survival": {"time": "days", "event": "died", "ignore": ["stay", "old", "sick"]},
}


def patients(seed, count=800):
    random = np.random.default_rng(seed)
    age, marker = random.normal(60, 10, count).round(), random.normal(5, 1, count).round(2)
    risk = (age - 60) / 10 + (marker - 5)
    death, loss = random.exponential(1000 * np.exp(-risk)), random.uniform(0, 2000, count)
    columns = {"age": age, "marker": marker, "stay": 300 + 40 * risk + random.normal(0, 10, count)}
    columns |= {"days": np.minimum(death, loss).round(), "died": 1.0 * (death < loss)}
    return pl.DataFrame(columns | {"old": age > 60, "sick": np.where(marker > 5.5, "yes", "no")})


def saved(folder, *tables):
    for site, table in enumerate(tables):
        table.write_csv(folder / f"site-{site}.csv")
    return [folder / f"site-{site}.csv" for site in range(len(tables))]


def trained(folder, name, private):
    """The answers for the first site's patients."""
    cost = {"privacy_cost": 2.0} if private else {}
    paths = saved(folder, patients(0), patients(1))
    sites = Sites(folder, paths, JOBS[name] | {"patient": False}, name=name, **cost)
    sites.training = partial(sites.training, rounds=5, trainers=2, privacy_cost=0.2 * private)
    sites.run(5)
    assert sites.spec.settings["columns"] == ["age", "marker"]
    return sites, pl.DataFrame(predict(sites.configs[0], JOB, sites.spec, sites.model, paths[:1]))


def problems(folder, name, table, **settings):
    """Of a second site, in a job that was drafted at a tidy one."""
    paths = saved(folder, patients(0), table)
    spec = Sites(folder, paths, JOBS[name] | {"patient": False} | settings, name=name).spec
    return " ".join(check(config_for(folder, paths[1]), spec).problems)


each_mode = pytest.mark.parametrize("private", [False, True], ids=["open", "private"])


@each_mode
def test_the_regressor_answers_and_reports_in_the_labels_unit(tmp_path, private):
    sites, answers = trained(tmp_path, "regressor", private)
    error = (answers["prediction"] - patients(0)["stay"]).abs().mean()
    assert 7 < error < 12  # The noise alone gives 8, and the mean 46.
    assert sites.quality() == pytest.approx(error, rel=0.2)


@each_mode
def test_each_of_several_labels_is_learned(tmp_path, private):
    (_, answers), truth = trained(tmp_path, "multilabel", private), patients(0)
    assert ((answers["p(old)"] > 0.5) == truth["old"]).mean() > 0.9
    assert ((answers["p(sick)"] > 0.5) == (truth["sick"] == "yes")).mean() > 0.9


@each_mode
def test_survival_is_ranked_as_by_the_true_risk(tmp_path, private):
    (_, answers), truth = trained(tmp_path, "survival", private), patients(0)
    risk = ((truth["age"] - 60) / 10 + truth["marker"] - 5).to_numpy()
    assert np.corrcoef(answers["risk"], risk)[0, 1] > 0.95
    column = answers.columns[4]
    chance = np.exp(-float(column[9:-1]) / 1000 * np.exp(risk))
    assert np.abs(answers[column].to_numpy() - chance).mean() < (0.15 if private else 0.05)


def test_the_survival_loss_is_the_likelihood_of_what_was_seen():
    workload = Survival(SurvivalSettings(time="t", event="e", horizon=4, intervals=2))
    outputs = torch.tensor([0.2, 0.5]).logit().expand(4, 2)
    seen = torch.tensor([[0, 1], [2.5, 1], [3, 0], [9, 1]])
    chances = (-workload.measure(outputs, seen)[0]).exp()
    assert chances.tolist() == pytest.approx([0.2, 0.8 * 0.5, 0.8 * 0.5**0.5, 0.8 * 0.5])


def test_the_histogram_gives_harrells_concordance():
    table = patients(2, 1000)
    risks, times, events = (table["age"].to_numpy() - 60) / 10, table["days"], table["died"]
    cells = concordance.cells(risks, times.to_numpy() / 2000, events.to_numpy())
    counts = np.bincount(cells, minlength=concordance.LENGTH)
    exact = tcga.harrell(risks, times.to_numpy(), events.to_numpy())
    assert concordance.figures(counts).concordance == pytest.approx(exact, abs=0.015)
    coarse = np.bincount(concordance.coarse(cells), minlength=concordance.PRIVATE_LENGTH)
    noise = coarse[64:].sum() / concordance.LEAST_EVENTS / 1.2
    noisy = np.random.default_rng(0).normal(coarse, noise, (200, len(coarse))).round()
    found = [own for row in noisy if (own := concordance.figures(row, noise**2).concordance)]
    assert np.mean(found) == pytest.approx(exact, abs=0.025) and np.std(found) < 0.05
    assert tcga.harrell(*np.array([[3, 1, 2], [1, 2, 3], [1, 1, 0]])) == pytest.approx(2 / 3)


@pytest.mark.parametrize(("count", "told"), [(8000, True), (400, False)])
async def test_a_private_job_tells_its_concordance_unless_noise_drowns_it(tmp_path, count, told):
    tables = [patients(site, count) for site in range(3)]
    async with in_memory(list(map(Site, saved(tmp_path, *tables)))) as federation:
        settings = JOBS["survival"] | {"patient": False, "private_steps": 10}
        job = await federation.submit(workload="survival", settings=settings, rounds=1)
        found = (await federation.conclude(job)).final_figures.concordance
    assert 0.75 < found < 0.86 if told else found is None  # The true risk has 0.8.


async def test_a_survival_job_pools_its_concordance_and_passes_its_audit(tmp_path):
    paths = saved(tmp_path, *map(patients, range(3)))
    async with over_sockets(list(map(Site, paths)), folder=tmp_path) as federation:
        settings = JOBS["survival"] | {"patient": False}
        job = await federation.submit(
            workload="survival", settings=settings, rounds=1, privacy="open"
        )
        found = (await federation.conclude(job)).final_figures.concordance
        low, high = pooled_headline(federation.nodes["site-0"].store, job).interval
    assert 0.7 < low < 0.8 < high < 0.9
    assert 0.76 < found < 0.85  # The true risk has 0.8.
    assert not (await audit(tmp_path / "site-1", OFFLINE)).findings
    write_report(Home(tmp_path / "site-1"), tmp_path / "report.html")
    assert f"The concordance is {found:.3f}" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("regressor", pl.col("stay") / 24, "most values of 'stay' lie far outside"),
        ("regressor", pl.when(pl.col("old")).then("stay"), "'stay' is empty or unknown"),
        ("survival", pl.col("days") / 365, "most values of 'days' lie far outside"),
        ("survival", pl.col("days") - 5, "is negative"),
        ("survival", pl.col("died") + 1, "'died' is neither yes nor no"),
        ("survival", pl.col("died") + 1, '{ "1.0" = "VALUE", "2.0" = "VALUE" }'),
        ("multilabel", pl.when(pl.col("old")).then("sick"), 'set blank = "no" or "unknown"'),
    ],
)
def test_an_outcome_that_cannot_be_meant_is_named(tmp_path, name, change, message):
    assert message in problems(tmp_path, name, patients(1).with_columns(change))


@pytest.mark.parametrize(
    ("column", "struck", "spared", "said"),
    [
        ("died", "Dead", "Alive", {}),
        ("OS_STATUS", "1:DECEASED", "0:LIVING", {}),
        ("censored", "event", "censored", {}),
        ("censored", "0", "1", {"event_means": "censored"}),
        ("cens", "TRUE", "FALSE", {"event_means": "event"}),
    ],
)
def test_each_spelling_of_an_event_gives_the_same_targets(tmp_path, column, struck, spared, said):
    table = patients(0, 60)
    spelled = pl.Series(column, np.where(table["died"], struck, spared))
    paths = saved(tmp_path, table.drop("died").with_columns(spelled))
    job = JOBS["survival"] | {"patient": False, "event": column} | said
    sites = Sites(tmp_path, paths, job, name="survival")
    assert sites.workers[0].workspace.load(sites.spec, JOB).data.y[:, 1].tolist() == [
        *table["died"]
    ]


@pytest.mark.parametrize("column", ["censored", "Is alive", "CNSR", "survived"])
def test_a_column_whose_name_says_the_opposite_of_an_event_is_asked_about(tmp_path, column):
    (path,) = saved(tmp_path, patients(0, 60).rename({"died": column}))
    job = JOBS["survival"] | {"patient": False, "event": column}
    found = check(config_for(tmp_path, path), WorkloadSpec("survival", "data", job))
    assert "event_means" in found.problems[0]


def exported(sites, path):
    export(sites.configs[0], JOB, sites.spec, sites.model, path, {})
    return str(path)


def test_an_exports_outputs_keep_their_meaning(tmp_path):
    paths = saved(tmp_path, patients(0), patients(1).with_columns(los=pl.col("stay") + 90))
    first = Sites(tmp_path, paths, JOBS["multilabel"] | {"patient": False}, name="multilabel")
    start = {"name": "multilabel", "weights": exported(first, tmp_path / "m.safetensors")}
    with pytest.raises(FedjuryError, match="in another order"):
        Sites(tmp_path, paths, {"labels": ["sick", "old"]}, **start)

    first = Sites(tmp_path, paths, JOBS["regressor"] | {"patient": False}, name="regressor")
    start = {"name": "regressor", "weights": exported(first, tmp_path / "r.safetensors")}
    tested = Sites(tmp_path, paths[1:], {"label": "los"}, validates=True, **start)
    assert tested.spec.settings["label_center"] == first.spec.settings["label_center"]


@pytest.mark.parametrize(("blank", "chance"), [("no", 0.5), ("unknown", 1)])
def test_a_blank_label_means_what_the_job_says(tmp_path, blank, chance):
    table = patients(0).with_columns(sick=pl.Series(["yes", None] * 400))
    paths, job = saved(tmp_path, table), JOBS["multilabel"] | {"patient": False, "blank": blank}
    sites = Sites(tmp_path, paths, job | {"model": "linear"}, name="multilabel")
    sites.run(8)
    rows = predict(sites.configs[0], JOB, sites.spec, sites.model, paths)
    assert np.mean([row["p(sick)"] for row in rows]) == pytest.approx(chance, abs=0.08)


def test_a_data_version_binds_the_outcomes_as_a_proof_reads_them(tmp_path):
    paths = saved(tmp_path, patients(0, 50))
    sites = Sites(tmp_path, paths, JOBS["survival"] | {"patient": False}, name="survival")
    loaded = sites.workers[0].workspace.load(sites.spec, JOB)
    assert (
        b"".join(map(content_of, loaded.workload.read(paths[0]))) == loaded.data.contents.tobytes()
    )


def test_a_number_is_predicted_from_the_images_that_a_table_names(tmp_path):
    random, rows = np.random.default_rng(0), [("file", "age")]
    for number, age in enumerate(random.integers(20, 90, 150)):
        pixels = np.uint8(2 * age + random.integers(0, 40, (8, 8)))
        rows.append((save_image(tmp_path / "data" / f"{number}.png", pixels).name, age))
    save_table(tmp_path / "data/labels.csv", rows)
    job = {"label": "age", "patient": False, "model": "linear", "learning_rate": 0.01}
    sites = Sites(tmp_path, [tmp_path / "data"], job, name="regressor")
    sites.run(5)
    assert sites.quality() < 4  # The mean is 17 years off.
    unnamed = check(sites.configs[0], WorkloadSpec("regressor", "data", {}))
    assert "must name the `label`" in unnamed.problems[0]
