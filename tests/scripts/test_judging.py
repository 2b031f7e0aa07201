"""The jury's measurements, cut down to a few jobs on real nodes."""

from itertools import islice

import pytest

from fedjury.node.simulation.run import check
from fedjury.scripts.judging import grid, search, tables
from fedjury.scripts.judging.cases import Case, Runs
from fedjury.scripts.judging.data import Sources


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return Runs(Sources(), tmp_path_factory.mktemp("outcomes"))


@pytest.mark.parametrize("privacy", ["private", "open"])
def test_a_saboteur_that_ruins_the_plain_mean_costs_the_jury_little(runs, privacy):
    attacks = grid.THREATS["reversed step"]
    case = Case("digits", 4, 5.0, privacy, 7, attacks=attacks)
    assert runs.gap(case) > -3
    assert not any(runs.outcome(case).accused[:3])
    assert runs.gap(Case("digits", 4, 5.0, privacy, 7, attacks=attacks, defence="mean")) < -30
    assert "| all | " in "\n".join(tables.attacks(runs, [("reversed step", case)]))


def test_a_diverging_job_accuses_nobody(runs):
    assert not any(runs.outcome(Case("digits", 4, 0.7, "open", 1, "diverging")).accused)


def test_the_hardest_jobs_are_saboteurs_on_the_hard_data_at_hand():
    drawn = [case for _, case in islice(grid.hardest(["digits", "rare"], 0), 20)]
    assert {(case.data, case.attacks[0][0]) for case in drawn} == {("rare", "saboteur")}
    assert not list(grid.hardest(["digits"], 0))


def test_every_drawn_case_and_play_is_a_sound_scenario(runs, tmp_path):
    cases = [*islice(grid.honest(["digits"], 0), 15)]
    cases += [case for _, case in islice(grid.attacked(["digits"], 0), 15)]
    cases.append(search.played(cases[-1], {name: own[-1] for name, own in search.CHOICES.items()}))
    for case in cases:
        planted = check(runs.scenario(case, tmp_path)).planted
        assert bool(planted) == bool(case.attacks or case.trouble == "a site down")
