"""In a job that is not private, no figure and no difference of two is over a few patients."""

import itertools

import numpy as np
import pytest
from msgspec.structs import replace

from fedjury.protocol.evidence import Task
from fedjury.protocol.work import CountClasses, Summarise
from fedjury.roles.worker import Worker
from tests.roles.sites import JOB, Sites

VISITS = 3
LEAST = 10


def site(folder, patients, **settings):
    """A worker under the default policy, and its job. Each patient has three rows."""
    random = np.random.default_rng(0)
    rows = [f"p{n % patients},{random.normal():.4f},{n % 2}" for n in range(patients * VISITS)]
    (folder / "visits.csv").write_text("\n".join(["who,dose,ill", *rows]))
    usual = {"label": "ill", "patient": "who", "hidden": [], "epochs": 1, "min_test_examples": 1}
    sites = Sites(folder, [folder / "visits.csv"], usual | settings)
    return Worker(replace(sites.configs[0], min_patients=LEAST)), sites


def test_a_job_that_asks_for_one_example_gets_ten_patients(tmp_path):
    worker, sites = site(tmp_path, 200, max_test_examples=1)
    [tally] = worker.handle(sites.testing()).tallies
    [epoch] = worker.handle(sites.training()).epochs
    assert tally.examples == epoch.tally.examples == LEAST * VISITS


def test_any_two_figures_differ_by_ten_whole_patients_or_by_none(tmp_path):
    worker, sites = site(tmp_path, 47, test_fraction=1)
    loaded = worker.workspace.load(sites.spec, JOB)
    order = loaded.reportable()
    sizes = {loaded.reportable_size(order, wanted) for wanted in range(len(order) + 9)}
    assert sorted(sizes) == [30, 60, 90, 141]
    for few, more in itertools.combinations(sorted(sizes), 2):
        assert loaded.data.count_patients(order[few:more]) * VISITS == more - few
    tasks = [Task("base", examples=wanted) for wanted in (30, 31, 0)]
    assert [t.examples for t in worker.handle(sites.testing(tasks)).tallies] == [30, 30, 141]


def test_scores_take_in_training_patients_ten_at_a_time(tmp_path):
    def scores(most):
        worker, sites = site(tmp_path, 200, max_test_examples=most)
        updates = {"a": worker.handle(sites.training()).model}
        tasks = [Task("base"), Task("global", weights={"a": 1})]
        base, _ = worker.handle(sites.testing(tasks, updates)).tallies
        return base.details.score, base.details.patients

    assert scores(150) == scores(151) == scores(179) != scores(180)


@pytest.mark.parametrize("test_fraction", [0, 1])
def test_nine_patients_give_no_update_report_or_count(tmp_path, test_fraction):
    worker, sites = site(tmp_path, LEAST - 1, test_fraction=test_fraction)
    trained = worker.handle(sites.training())
    assert trained.examples == 0
    assert all(epoch.tally is None for epoch in trained.epochs)
    before, after = sites.tensors(), sites.tensors(trained.model)
    assert all((before[name] == after[name]).all() for name in before)
    assert not worker.handle(sites.testing()).tallies
    assert not any(worker.handle(CountClasses(JOB, sites.spec)).values)
    assert not any(worker.handle(Summarise(JOB, sites.spec, sites.model)).values)
