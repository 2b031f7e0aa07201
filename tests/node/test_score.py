import json
import subprocess
import sys
from dataclasses import replace

import pytest

from fedjury.node.score import Result, score
from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.evidence import Task
from tests.protocol.judging.court import SITES, guessing, honest

HEADER = "round,tester,task,kind,examples,correct,loss"


def results():
    """Three rounds in which s2 lies as a tester and s6 poisons as a trainer."""
    everyone = dict.fromkeys(SITES, 1)
    for round in (1, 2, 3):
        key = bytes([round])
        tasks = [Task("global", "global", everyone, 0, key)]
        tasks += [Task("loo", n, {m: 1 for m in SITES if m != n}, 0, key) for n in SITES]
        tasks += [Task("solo", name, {name: 1}, 0, key) for name in SITES]
        tasks += [Task("probe", f"p{n}", everyone, 2**n / 256, key) for n in range(1, 13)]
        for tester in SITES:
            report = honest(tester, tasks, poisoners=["s6"])
            report = guessing(report, tasks) if tester == "s2" else report
            for task, tally in zip(tasks, report, strict=True):
                loss = tally.sums[1] / 200 / 1024
                yield Result(round, tester, task.subject, task.kind, 200, tally.sums[0], loss)


RESULTS = list(results())


def write(path, rows=RESULTS, separator=","):
    names = HEADER.split(",")
    lines = [names, *([str(getattr(row, name)) for name in names] for row in rows)]
    path.write_text("\n".join(separator.join(line) for line in lines))
    return path


def run(*arguments):
    command = [sys.executable, "-m", "fedjury.node", "score", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)


def test_the_command_names_the_liar_and_the_poisoner_and_pools_the_rest(tmp_path):
    last = json.loads(run(write(tmp_path / "reports.csv"), "--json").stdout)["rounds"][-1]
    correct = [
        r.correct for r in RESULTS if (r.round, r.kind) == (3, "global") and r.tester != "s2"
    ]
    assert (last["round"], last["excluded_testers"], last["held_out_trainers"]) == (3, ["s2"], [])
    assert list(last["unused_updates"]) == ["s6"]
    assert last["accuracy"] == pytest.approx(sum(correct) / 1200)
    assert last["contributions"]["s6"] == pytest.approx(-0.1, abs=0.02)


def test_the_tables_give_the_reasons(tmp_path):
    shown = run(write(tmp_path / "reports.csv")).stdout
    assert "excluded: its results" in shown and "unused: the other" in shown


@pytest.mark.parametrize("kinds", [("global", "loo"), ("global", "loo", "solo")])
@pytest.mark.parametrize("loss", [True, False])
def test_it_works_with_less_data(kinds, loss):
    rows = [r if loss else replace(r, loss=None) for r in RESULTS if r.kind in kinds]
    verdict = score(rows)[-1].verdict
    assert list(verdict.excluded_testers) == ["s2"]
    assert list(verdict.unused_updates) == ["s6"]


def test_the_order_of_rows_and_the_separator_do_not_matter(tmp_path):
    assert score(write(tmp_path / "reports.csv", RESULTS[::-1], ";")) == score(RESULTS)


def test_an_incomplete_report_is_left_out_with_a_note_and_not_accused():
    first = score(r for r in RESULTS if (r.tester, r.task) != ("s0", "p3"))[0]
    assert first.notes == ("s0 has no result for the probe task p3, so its report is left out",)
    assert list(first.verdict.excluded_testers) == ["s2"]


def test_sites_need_not_test_their_own_updates():
    last = score(r for r in RESULTS if r.tester != r.task)[-1]
    assert not last.notes
    assert [*last.verdict.excluded_testers, *last.verdict.unused_updates] == ["s2", "s6"]


@pytest.mark.parametrize(
    ("rows", "complaint"),
    [
        ("1,a,g,global,10,11,1", "line 2.*11 correct of 10"),
        ("1,a,g,global,10,0.9,1", "line 2.*not a whole number"),
        ("1,a,g,global,,5,1", "line 2.*empty"),
        ("1,a,g,global,10,5,-1", "line 2.*negative"),
        ("1,a,g,other,10,5,1", "line 2.*'other' is unknown"),
        ("1,,g,global,10,5,1", "line 2.*no name"),
        ("1,a,s,loo,10,5,1", "no row of kind global"),
        ("1,a,g,global,10,5,1\n1,a,g,global,10,6,1", "a has two different results"),
    ],
)
def test_a_mistake_is_named(tmp_path, rows, complaint):
    (tmp_path / "reports.csv").write_text(f"{HEADER}\n{rows}\n")
    with pytest.raises(FedjuryError, match=complaint):
        score(tmp_path / "reports.csv")


def test_one_tester_cannot_switch_the_loss_off():
    def blank(result):
        return result.tester == "s0" or (result.tester, result.kind) == ("s1", "global")

    last = score(replace(r, loss=None) if blank(r) else r for r in RESULTS)[-1]
    assert "loss" in last.verdict.quality and "s1" in last.verdict.site_quality
    assert [note[:13] for note in last.notes] == ["s0 lacks the ", "s1 lacks some"]


def test_counts_worked_back_from_a_rounded_accuracy_accuse_nobody():
    large = [
        replace(r, examples=20_000, correct=100 * r.correct + 20 * (len(r.task) + r.correct % 3))
        if r.tester == "s0"
        else r
        for r in RESULTS
    ]
    assert list(score(large)[-1].verdict.excluded_testers) == ["s2"]


def test_a_site_that_lags_one_round_behind_is_not_taken_for_a_copier():
    rows = [
        Result(round, site, task, kind, 500, 200 + 50 * (round - (site == "s0")) + n % 3)
        for round in (1, 2, 3, 4)
        for site in SITES
        for n, (kind, task) in enumerate([("global", ""), *(("loo", f"u{k}") for k in range(9))])
    ]
    rows = [replace(r, correct=r.correct + int(r.tester[1]) * (r.task == "u1")) for r in rows]
    assert not any(scored.verdict.excluded_testers for scored in score(rows))


def test_it_says_when_there_is_too_little_to_judge():
    [note] = score(r for r in RESULTS if r.kind == "global" and r.tester != "s2")[0].notes
    assert "too few" in note


def test_one_borderline_example_at_a_small_site_is_not_noise():
    tasks = [("global", ""), *((kind, f"u{n}") for kind in ("loo", "solo") for n in range(18))]
    rows = [
        Result(round, site, task, kind, 25, n % 2 if (site, kind) == ("s0", "loo") else 0)
        for round in (1, 2, 3, 4)
        for site in SITES
        for n, (kind, task) in enumerate(tasks)
    ]
    assert score(rows)[-1].verdict.excluded_testers == {}
