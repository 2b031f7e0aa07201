import re
import runpy
import sys

import pytest
from torch.nn import Module

from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.job import WorkloadSpec
from fedjury.protocol.work import CheckData
from fedjury.roles import plugins
from fedjury.roles.check import check
from fedjury.roles.deployment.predict import predict
from fedjury.roles.worker import Worker
from fedjury.roles.workloads import catalogue
from tests.roles import learners
from tests.roles.adapters.jobs import LEARNERS, history_of
from tests.roles.sites import JOB, Sites, config_for

VOLUMES, SCRIPT = f"{learners.__file__}:Volumes", f"{LEARNERS}/script.py:Digits"


async def test_a_script_joins_a_summed_job(tmp_path):
    assert (await history_of(tmp_path, "script.py", "summed")).rounds[-1].accuracy > 0.88


async def test_the_jury_keeps_a_poisoner_from_harming_a_script(tmp_path):
    judged = await history_of(tmp_path, "script.py", "open", poisoned=True)
    assert judged.rounds[-1].accuracy > 0.88
    assert [past.record.sources["site-3"].weight for past in judged.rounds] == [0] * 4


def test_a_private_job_is_refused_with_the_ways_out(tmp_path, paths):
    sites = Sites(tmp_path, paths[:1], workload=SCRIPT)
    with pytest.raises(FedjuryError, match=r'own loop.*`Workload`.*"summed" or "open"'):
        sites.workers[0].handle(CheckData(JOB, sites.spec, private=True))


def test_volumes_of_different_sizes_are_learned_and_tested(tmp_path, paths):
    sites = Sites(tmp_path, paths[:2], workload=VOLUMES)
    assert sites.quality() < 0.6
    assert [len(trained.epochs) for trained in sites.run(2)] == [2, 2]
    assert sites.quality() > 0.98
    rows = predict(sites.configs[0], JOB, sites.spec, sites.model, paths[:1])
    sizes = [item["mask"].size for item in learners.Volumes(None).data(paths[0])]
    assert [sum(key.startswith("output") for key in row) for row in rows] == sizes


def test_state_lasts_and_a_restarted_site_repeats_its_update(tmp_path, paths):
    sites = Sites(tmp_path, paths[:1], workload=VOLUMES)
    sites.run(2)
    first = sites.workers[0].handle(sites.training())
    restarted = Worker(sites.configs[0])
    assert restarted.handle(sites.training()).model == first.model
    assert restarted.workspace.local(JOB).state(3, Module())["rounds"] == [1, 2, 3]


def habit(name):
    return f"{learners.__file__}:{name}"


@pytest.mark.parametrize("name", ["KeepsObjects", "ReturnsWrapper", "LeavesItWide"])
def test_another_way_to_write_the_loop_gives_the_same_model(tmp_path, paths, name):
    plain, other = (Sites(tmp_path / n, paths[:1], workload=habit(n)) for n in ("Habits", name))
    for _ in range(3):
        other.workers = [Worker(other.configs[0])]
        for sites in (plain, other):
            sites.run()
    assert plain.model == other.model


def test_what_a_loop_does_to_the_module_does_not_outlast_the_round(tmp_path, paths):
    sites = Sites(tmp_path, paths[:1], workload=habit("WarmsUp"))
    sites.run()
    again = Worker(sites.configs[0]).handle(sites.training())
    assert sites.workers[0].handle(sites.training()).model == again.model


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("Thaws", {"frozen": ["0.*"]}, "trains '0.*', which is frozen"),
        ("KeepsAFile", {}, "`round.state` cannot be saved"),
        ("SplitsAPatient", {}, "item 0.*also among the training items"),
    ],
)
def test_a_learner_whose_result_would_be_wrong_is_stopped(tmp_path, paths, name, settings, message):
    with pytest.raises(FedjuryError, match=message):
        Sites(tmp_path, paths[:1], settings, habit(name)).run()


def test_the_loop_never_sees_a_test_patient(tmp_path, paths):
    sites = Sites(tmp_path, paths[:1], workload=VOLUMES)
    sites.run()
    workspace = sites.workers[0].workspace
    tested = {index // 2 for index in workspace.load(sites.spec, JOB).data.test}
    assert tested and workspace.local(JOB).state(1, Module())["patients"] == set(range(40)) - tested


def test_only_training_items_may_be_random(tmp_path, paths):
    def checked(name):
        own = {"own": f"{learners.__file__}:{name}"}
        return check(config_for(tmp_path, paths[0], workloads=own), WorkloadSpec("own", "data", {}))

    assert "is another each time it is read" in checked("Jittered").problems[0]
    found = checked("JitteredForTraining")
    assert (found.problems, found.train_examples, found.test_examples) == ((), 60, 20)


def test_the_fingerprint_covers_the_files_beside_it_that_are_imported(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])

    def fingerprint(name, width, unused=""):
        monkeypatch.setattr(plugins, "_meant", {}, raising=False)  # As at another site.
        (folder := tmp_path / name / "parts_of_mine").mkdir(parents=True)
        (folder / "nets.py").write_text("def width():\n    from .sizes import WIDTH\n")
        (folder / "sizes.py").write_text(f"WIDTH = {width}")
        (folder / "unused.py").write_text(unused)
        (file := folder.parent / "mine.py").write_text(
            "from parts_of_mine import nets\nfrom tests.roles.learners import Volumes\n"
            "class Mine(Volumes): pass"
        )
        return catalogue.find({"own": f"{file}:Mine"}, "own")[1]

    assert fingerprint("a", 1) == fingerprint("b", 1, "x = 1") != fingerprint("c", 2)


@pytest.mark.parametrize("line", ["import my_utils", "def later():\n    import my_tools"])
def test_two_workloads_cannot_mean_different_files_by_one_name(tmp_path, monkeypatch, line):
    monkeypatch.setattr(sys, "path", [*sys.path])
    for name in "ab":
        (tmp_path / name).mkdir()
        (tmp_path / name / f"{line.split()[-1]}.py").write_text(f"NAME = {name!r}")
        (tmp_path / name / "w.py").write_text(f"{line}\nfrom tests.roles.learners import *")
    catalogue.find({"own": f"{tmp_path}/a/w.py:Volumes"}, "own")
    with pytest.raises(FedjuryError, match=r"rename .*my_\w+\.py"):
        catalogue.find({"own": f"{tmp_path}/b/w.py:Volumes"}, "own")


def test_the_fingerprint_covers_a_file_that_only_names_the_class(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])

    def fingerprint(name, classes):
        (tmp_path / name).mkdir()
        source = "# coding: latin-1\n# é\nfrom tests.roles.learners import *\nclass Mine(Habits): 0"
        (tmp_path / name / "my_base.py").write_text(source, "latin-1")
        (tmp_path / name / "w.py").write_text(f"from my_base import Mine\nMine.rate = {classes}")
        return catalogue.find({"own": f"{tmp_path / name}/w.py:Mine"}, "own")[1]

    assert fingerprint("a", 1) == fingerprint("b", 1) != fingerprint("c", 2)


def test_the_manuals_diffs_are_the_examples_lines_and_are_short():
    page = (LEARNERS.parents[1] / "docs/learners.md").read_text("utf-8")
    shown = re.findall(r"examples/learners/(\w+\.py)\)[^[]*?```diff\n(.*?)```", page, re.S)
    assert len(shown) == 3
    for file, diff in shown:
        lines = [line.removeprefix("+") for line in diff.splitlines()]
        assert len(lines) <= 10 and set(lines) <= set((LEARNERS / file).read_text().splitlines())


def test_the_monai_example_trains_and_tests(tmp_path):
    make_volumes = runpy.run_path(str(LEARNERS / "monai_run.py"))["make_volumes"]
    own = {"own": f"{LEARNERS}/monai_unet.py:Lesions"}
    config = config_for(tmp_path, make_volumes(tmp_path / "data", 0, 4), workloads=own)
    found = check(config, WorkloadSpec("own", "data", {"epochs": 1}))
    assert (found.problems, found.train_examples + found.test_examples) == ((), 4)
