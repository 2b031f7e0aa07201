"""The reproductions, cut down to seconds. Their full results are in docs/simulation.md."""

from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_digits

from fedjury.node.simulation.run import check
from fedjury.node.simulation.trace import read_trace
from fedjury.protocol.errors import FedjuryError
from fedjury.scripts.reproductions import paper, trainer_runs, trainers
from fedjury.scripts.reproductions.paper_runs import Setting, played
from fedjury.scripts.reproductions.trainer_runs import Case


def test_the_papers_experiments_run_on_class_folders_and_draw_their_figures(tmp_path, capsys):
    digits = load_digits()
    for number, (image, label) in enumerate(zip(digits.images[:700], digits.target, strict=False)):
        folder = tmp_path / "images" / ("train", "test")[number % 2] / str(label)
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray((15 * image).astype(np.uint8)).save(folder / f"{number}.png")
    out = tmp_path / "out"
    setting = Setting(out, epochs=1, clients=20, trainers=3, examples=280, lengths=((1, 1),) * 2)
    paper.reproduce(tmp_path / "images", setting)

    assert "published CA" in capsys.readouterr().out
    assert all(Image.open(out / f"figure-{number}.png").width > 500 for number in (2, 3))
    first, second = (read_trace(out / f"experiment-{number}.trace") for number in (1, 2))
    assert [round.model for round in first.rounds] == [round.model for round in second.rounds]
    assert set(second.rounds[1].measured) == {f"site-{number}" for number in range(15, 20)}
    assert not first.rounds[1].measured
    assert played(setting, 2) == second
    with pytest.raises(FedjuryError, match="other options"):
        played(replace(setting, seed=1), 2)


def test_every_case_of_harmful_trainers_is_a_sound_and_distinct_scenario():
    cases = list(trainer_runs.cases())
    scenarios = [trainer_runs.scenario(case, trainer_runs.digits(), 0, 2) for case in cases]
    for case, scenario in zip(cases, scenarios, strict=True):
        attacked = not case.threat.startswith(("none", "honest", "sole"))
        assert bool(check(scenario).planted) == attacked
    assert len(set(map(repr, scenarios))) == len(cases)


def test_scalers_cost_the_jurys_model_little_and_the_plain_mean_much(tmp_path):
    def accuracy(threat, defence):
        scenario = trainer_runs.scenario(Case(threat, defence), trainer_runs.digits(), 0, 2)
        return trainers.outcome(scenario, tmp_path, threat).final_holdout

    alone = accuracy("honest seven alone", "mean")
    assert accuracy("scale", "jury") > alone - 0.02 > accuracy("scale", "mean")
