"""What the pages say of records whose figures are known."""

import re
from html.parser import HTMLParser

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedjury.node.admin.motions import Ballot
from fedjury.node.dashboard import charts, wording
from fedjury.node.dashboard.classes import Classes
from fedjury.node.deployment.deployments import Deployment, Deployments
from fedjury.node.store.database import Fault
from fedjury.protocol.codec import digest
from fedjury.protocol.evidence import Estimate
from fedjury.protocol.job import Metric
from fedjury.protocol.messages import Envelope
from fedjury.protocol.privacy.accounting import cost_of
from fedjury.protocol.privacy.figures import Figures
from tests.node.dashboard.made_up import ACCURACY, around

VIEWS = ("overview", "sites", "quality", "lineage", "ledger", "job-ledger")
ERROR = Metric("mean_error", 10_000, 100, False)


def words(html):
    """The text of a page, with single spaces."""
    pieces, parser = [], HTMLParser()
    parser.handle_data = pieces.append
    html = re.sub(r"<(style|script)\b.*?</\1>", "", html, flags=re.DOTALL)
    parser.feed(re.sub(r"</(td|th|dt|dd|span)>", r"\g<0> ", html))
    return " ".join("".join(pieces).split())


def figures(names, confusion):
    recall = tuple(row[k] / sum(row) if any(row) else None for k, row in enumerate(confusion))
    return Figures(tuple(names), confusion, recall, 0.7, (None,) * len(names), None)


def test_a_figure_belongs_to_the_model_of_the_round_before(made_up):
    job = made_up()
    for accuracy in (0.1, 0.6, 0.8):
        job.commit(quality={"accuracy": Estimate(accuracy, accuracy - 0.03, accuracy + 0.02)})
    overview = words(job.page())
    assert "The shared model is right 80.0% of the time Measured after round 2 " in overview
    assert "between 77.0% and 82.0%. It began at 10.0%." in overview
    assert "Accuracy 60.0% (57.0% to 62.0%)" in words(job.page("lineage", at=1))
    assert "Accuracy Not measured yet" in words(job.page("lineage"))


def test_the_final_test_measures_the_last_model_and_is_no_round_of_training(made_up):
    job = made_up(rounds=1)
    job.commit(quality={"accuracy": around(0.1)}, held_out_trainers={"c": "it harms"})
    job.commit(quality={"accuracy": around(0.9)}, excluded_testers={"b": "it lies"}, last=True)
    overview = words(job.page(state="finished"))
    assert "1 of 1 round The shared model is right 90.0%" in overview
    assert "c Accused, and training held out since round 1 It harms." in overview
    assert "b Accused, and test results excluded in the final test" in overview
    assert "Accuracy 90.0%" in words(job.page("lineage", at=2, state="finished"))


def test_another_workload_is_shown_in_its_own_metric(made_up):
    job = made_up(metrics=(ERROR,))
    for error in (41.0, 12.34):
        job.commit(quality={"mean_error": around(error, 1)}, contributions={"a": around(-0.256)})
    assert "The shared model’s mean error is 12.3 " in words(job.page())
    assert "Pooled 12.3 (11.3 to 13.3)" in words(job.page("quality"))
    assert "Lower is better" in words(job.page())
    assert "a −0.26" in words(job.page("sites"))
    assert "accuracy" not in words(job.report()).lower()


def test_a_contribution_is_the_mean_over_the_rounds_that_tested_it(made_up):
    job = made_up()
    job.commit(contributions={"a": around(0.01, 0.02), "b": around(0.05)}, credits={"a": 7})
    job.commit(silent=["a"])
    job.commit(contributions={"a": around(0.03, 0.04)}, credits={"a": 5})
    page = job.page("sites")
    assert "b +5.00 – 0 3 a +2.00 +3.00 12 2 c not tested" in words(page)
    assert "95% interval: −1.00 to +5.00" in page


def test_a_site_that_returns_leaves_the_overview_and_stays_in_the_history(made_up):
    job = made_up()
    job.commit()
    job.commit(excluded_testers={"b": "it guesses"})
    job.commit(silent=["b"], standing={"b": "it still guesses"})
    assert "b Accused, and test results excluded since round 2 It still guesses." in words(
        job.page()
    )
    job.commit()
    assert "No site stands accused" in words(job.page())
    assert "b Test results excluded Rounds 2 to 3 It guesses." in words(job.page("sites"))


def test_a_proof_shows_before_its_round_has_ended(made_up):
    job = made_up()
    proof = tuple(Envelope(1, "c", job.job_entry.id, 1, b"", bytes([n]) * 65) for n in (1, 2))
    job.store.save_fault(job.job_entry.id, Fault(1, "c", "it signed two updates", proof))
    assert "c Broke the rules in round 1 It signed two updates." in words(job.page())
    assert f"{'01' * 65} {'02' * 65}" in words(job.page("sites"))


def test_lineage_names_the_parent_and_each_update_s_share(made_up):
    job = made_up()
    job.commit()
    job.commit(weights={"a": 10, "b": 30}, held_out_trainers={"c": "it harms"})
    text = words(job.page("lineage"))
    assert f"Trained from The model of round 1, {digest('model', 1).hex()}" in text
    for site, weight in (("a", "25.0%"), ("b", "75.0%"), ("c", "held out none")):
        hashes = f"{digest('update', site, 2).hex()} {digest('data', site).hex()}"
        assert f"{site} {weight} {hashes}" in text


def test_the_ledger_s_pages_hold_every_entry_once(made_up):
    job = made_up()
    for _ in range(24):
        job.commit()
    seen, at = [], 0
    while at is not None:
        page = job.page("ledger", at)
        seen += re.findall(r'class="hash">(\w+)', page)
        older = re.search(r'at=(\d+)">← Older', page)
        at = older and int(older[1])
    assert seen == [digest("entry", n).hex() for n in range(121, 0, -1)]


def test_recall_comes_weakest_first_and_the_matrix_has_the_truth_in_rows(made_up):
    job = made_up(figures=True)
    job.commit()
    assert "No figures by class" in words(job.page("quality"))
    confusion = ((9, 1, 0), (20, 20, 0), (0, 0, 0))
    job.store.save_item(job.job_entry.id, "figures", figures(("well", "ill", "rare"), confusion))
    text = words(job.page("quality"))
    assert "ill 50.0% 40 well 90.0% 10 rare no examples" in text
    assert "well 9 1 0 ill 20 20 0 rare 0 0 0" in text


def test_a_rare_class_is_never_headed_by_plain_accuracy(made_up):
    job = made_up(figures=True, classes=("well", "ill"))
    for _ in range(2):
        job.commit(quality={"accuracy": around(0.94)}, class_counts={"a": (600, 45), "b": (42, -4)})
    assert "A class is rare, so accuracy cannot say" in words(job.page())
    job.store.save_item(job.job_entry.id, "figures", figures(("well", "ill"), ((642, 0), (41, 0))))
    overview = words(job.page())
    assert "The shared model finds 0.0% of the “ill” cases" in overview
    assert "balanced accuracy is 50.0% (49.7% to 54.3%), where guessing scores 50.0%" in overview
    assert "balanced accuracy 0.500 (0.497 to 0.543), against 0.500" in words(job.page("jobs"))
    assert "common answer would get about 94.0%" in overview and "is right" not in overview
    rates = "ill 0.0% of 41 (0.0% to 8.6%) 100.0% of 642 (99.4% to 100.0%) no such answer 94.0%"
    assert rates in words(job.page("quality"))


def test_a_share_that_could_be_anywhere_is_headed_by_its_range(made_up):
    job = made_up(figures=True, classes=("well", "ill"))
    for _ in range(2):
        job.commit(quality={"accuracy": Estimate(1, 0.278, 1)})
    assert "The shared model is right between 28% and 100% of the time" in words(job.page())
    job.store.save_item(job.job_entry.id, "figures", figures(("well", "ill"), ((98, 2), (0, 5))))
    assert "finds between 57% and 100% of the “ill” cases" in words(job.page())


def test_a_figure_comes_with_its_worst_site_its_range_and_those_who_measured_it(made_up):
    job = made_up(("a", "b", "c", "d"))
    job.commit(silent=["a"])
    job.commit(
        quality={"accuracy": around(0.73)},
        quality_range={"accuracy": (0.61, 0.8)},
        site_quality={s: {"accuracy": v} for s, v in (("a", 0.8), ("b", 0.27), ("c", 0.1))},
        excluded_testers={"c": "it lies"},
    )
    overview, lineage = words(job.page()), words(job.page("lineage", at=1))
    assert "Its accuracy is worst at b: 27.0%." in overview
    assert "figure would be 61.0% to 80.0%" in overview and "61.0% to 80.0% if as many" in lineage
    assert "Too few held-out patients to give a figure: d" in overview
    assert "Pooled 73.0% (72.0% to 74.0%) a – 80.0% b – 27.0% " in words(job.page("quality"))
    assert "Tested by a, b Update from" in lineage
    entry = job.job_entry.quorum_certificates[1, "record"].position
    assert f"ledger?job={job.job.id.hex()}&amp;at={entry}" in job.page("lineage", at=1)


def test_an_unused_update_and_an_absent_site_are_named_but_not_accused(made_up):
    job = made_up()
    job.commit(silent=["c"], weights={"a": 1}, unused_updates={"b": "others did better without it"})
    overview, sites = words(job.page()), words(job.page("sites"))
    assert "No site stands accused" in overview
    assert "accuses nobody: b in 1 of 1 round No update in the latest round: c" in overview
    assert "b unused" in sites and "Others did better without it." in sites
    assert "capped" not in sites


@pytest.mark.parametrize(("margin", "overlap"), [(0.02, True), (0.001, False)])
def test_a_ranking_says_when_it_means_nothing(made_up, margin, overlap):
    job = made_up()
    job.commit(contributions={"a": around(0.01, margin), "b": around(0.02, margin)})
    assert ("The intervals all overlap" in words(job.page("sites"))) == overlap


def test_what_awaits_this_site_stands_above_every_view_with_its_command(made_up, tmp_path):
    job, home = made_up(), tmp_path / "home"
    vote = Ballot(id="9f", subject="remove c", carried=False, voters=(), needed=1, undecided=("a",))
    state = {"state": "proposed", "waiting_for": ("a",), "site": {"motions": (vote,)}}
    for view in (*VIEWS, "jobs"):
        text = words(job.page(view, **state))
        assert f"fedjury approve {home} --job {job.job.id.hex()[:16]}" in text
        assert f"remove c. To vote for it, run fedjury members {home} --vote 9f" in text
    assert str(home) not in job.report(**state)


def test_the_report_is_a_model_card(made_up):
    job = made_up(privacy="private", privacy_cost=cost_of(2))
    job.commit(weights={"a": 1, "b": 1})
    text = words(job.report())
    assert "trained on up to 2,500 examples" in text and "Trained by a and b Tested by" in text
    assert "Differentially private, ε = 2," in text


def test_a_matrix_of_many_classes_keeps_the_commonest_mistakes():
    confusion = [[50 if j == i else int(j == i + 1) for j in range(100)] for i in range(100)]
    confusion[97][40] = 30
    shown = [c.index for c in Classes(figures([*map(str, range(100))], confusion)).in_matrix]
    assert {40, 97} < set(shown) and len(shown) <= 16


def test_a_declined_model_is_not_said_to_be_in_use(made_up):
    job = made_up()
    job.commit()
    declined = Deployment(job.job_entry.id, "trial", bytes(32), "declined", "it is worse", None, ())
    Deployments(job.store).save(declined)
    assert "This site has declined the model It is worse. To use it" in words(job.page())
    assert "declined" not in words(job.report())


@pytest.mark.parametrize(
    ("state", "said"),
    [
        ({}, "No round has finished yet"),
        ({"state": "proposed", "waiting_for": ("a", "c")}, "1 of 3 sites have agreed"),
        ({"state": "proposed", "waiting_for": ("a",), "job": None}, "run fedjury approve"),
        ({"state": "cancelled", "failed": "it took no update"}, "has failed It took no update."),
        ({"state": "cancelled"}, "This job was cancelled"),
        ({"halted": "the rule is unknown"}, "stopped working on the job. The rule is unknown."),
        ({"site": {"halted": "the chain forked"}}, "cannot use its ledger. The chain forked."),
        ({"site": {"halted": "it refuses the token"}}, "use its ledger. It refuses the token."),
        ({"site": {"removed": True}}, "The members have removed this site."),
        ({"state": "finished", "phase": "pooling", "waiting_for": ("b",)}, "pooling Waiting for b"),
        ({"site": {"troubles": ("cannot train: no data",)}}, "Cannot train: no data."),
        ({"waiting_for": ("b", "c"), "site": {"offline": {"c": ""}}}, "for b and c offline"),
    ],
)
def test_every_view_copes_with_a_job_that_has_no_round(made_up, state, said):
    job = made_up()
    assert said in words(job.page(**state))
    for html in (job.report(**state), *(job.page(view, **state) for view in VIEWS)):
        assert "None" not in words(html)


def test_a_halted_site_shows_no_live_round(made_up):
    job = made_up()
    assert "Round 1: testing" in words(job.page(phase="testing"))
    assert "Round 1:" not in words(job.page(phase="testing", site={"halted": "it forked"}))


@pytest.mark.parametrize("metrics", [(), (ACCURACY,)])
def test_a_job_without_testing_claims_no_quality(made_up, metrics):
    job = made_up(metrics=metrics, testing=False)
    job.commit()
    assert "Testing is off, so nobody knows how good it is" in words(job.page())
    assert "Testing is off" in words(job.report())


def test_others_text_stays_text_wherever_it_appears(made_up):
    evil = "\"'><b id=evil>\u202e"
    job = made_up((evil, "b"), name=evil, metrics=(Metric(evil, 1, 1, True),))
    for _ in range(2):
        job.commit(
            quality={evil: around(0.5)},
            contributions={evil: around(0.1)},
            held_out_trainers={evil: evil},
            excluded_testers={evil: evil},
        )
    job.store.save_fault(job.job_entry.id, Fault(1, evil, evil, ()))
    job.store.save_item(job.job_entry.id, "figures", figures((evil,), ((1,),)))
    site = {"offline": {evil: evil}, "troubles": (evil,)}
    state = {"waiting_for": (evil,), "aggregator": evil, "site": site}
    for html in (job.report(), *(job.page(view, **state) for view in VIEWS)):
        assert "<b id" not in html.lower() and "\"'>" not in html and "\u202e" not in html
        assert "\"'><b id=evil>\\u202e" in words(html)


def test_a_hundred_sites_and_two_hundred_rounds_stay_small_and_are_read_once(made_up):
    sites = [f"hospital-{n}" for n in range(100)]
    job = made_up(sites)
    scores = {site: around(n / 1e4) for n, site in enumerate(sites)}
    for round in range(200):
        job.commit(
            quality={"accuracy": around(round / 250 + 0.1)},
            contributions=scores,
            agreement=dict.fromkeys(sites, 0.5),
            excluded_testers=dict.fromkeys(sites[round % 7 : 30 : 7], "it guesses"),
        )
    read, outcome = [], job.store.outcome
    job.store.outcome = lambda id, round: read.append(round) or outcome(id, round)
    sizes = {view: len(job.page(view).encode()) for view in VIEWS}
    assert read == [*range(1, 201), 200]
    assert sizes["overview"] < 100_000 and max(sizes.values()) < 300_000
    report = job.report()
    assert len(report.encode()) < 1_500_000
    assert "spells out the latest 10 rounds" in words(report)


@settings(derandomize=True, max_examples=200)
@given(st.integers(0, 2**40), st.integers(0, 2**40), st.sampled_from([1, 1000, 2**20]))
def test_an_axis_has_a_few_ticks_that_cover_its_figures(start, span, scale):
    low, high = start / scale, (start + span) / scale
    ticks = charts.ticks(low, high, 5)
    assert 2 <= len(ticks) <= 7 and ticks[0] < ticks[-1]
    assert ticks[0] <= low + 1e-8 * high and ticks[-1] >= high - 1e-8 * high


def test_rounding_never_claims_perfection_or_a_direction():
    shares = (0, 0.0001, 0.5, 0.9999, 1)
    assert [*map(wording.percent, shares)] == ["0.0%", "<0.1%", "50.0%", ">99.9%", "100.0%"]
    assert wording.gain(-1e-9, ACCURACY) == "0.00"
    assert wording.timestamp(2**62) == "an impossible time"
