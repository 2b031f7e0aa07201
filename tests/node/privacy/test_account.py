"""What a site's jobs add up to."""

from contextlib import closing
from types import SimpleNamespace

import pytest

from fedjury.node.admin.draft import Draft
from fedjury.node.config.settings import Config, Policy
from fedjury.node.store.account import Account
from fedjury.node.store.database import Store
from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.job import Participant, WorkloadSpec
from fedjury.protocol.work import Prepared

ROSTER = (Participant("here", ("trainer", "tester")), Participant("there", ("trainer",)))


def job(data="main", privacy="private", nonce=0, settings_cost=0.0, **settings):
    prepared = Prepared(WorkloadSpec("classifier", data, settings), bytes(32), 0, settings_cost)
    return Draft(rounds=2, privacy=privacy).job(ROSTER, prepared, bytes([nonce]))


@pytest.fixture
def account():
    """Of a site that has finished these jobs."""

    def make(policy, *jobs):
        entries = {}
        for place, finished in enumerate(jobs, 1):
            store.save_job(finished)
            entries[finished.id] = SimpleNamespace(
                id=finished.id,
                submitter="there",
                approvals={"here", "there"},
                state="finished",
                started_at=place,
            )
        return Account("here", policy, SimpleNamespace(jobs=entries), store)

    with closing(Store(None)) as store:
        yield make


def test_the_default_budget_holds_four_default_jobs(account):
    jobs = [job(nonce=n) for n in range(5)]
    assert account(Policy(), *jobs[:3]).terms(jobs[3]).allowed
    assert "past its `policy.epsilon` of 10" in account(Policy(), *jobs[:4]).terms(jobs[4]).refusal


@pytest.mark.parametrize(
    ("disjoint", "earlier", "new", "allowed"),
    [
        ((), "a", "b", False),
        (("a",), "a", "b", False),
        (("a", "b"), "a", "b", True),
        (("a", "b"), "a", "a", False),
        (("a", "b"), "a", "c", False),
        (("a", "b"), "c", "a", False),
    ],
)
def test_only_aliases_that_are_declared_disjoint_have_a_budget_each(
    account, disjoint, earlier, new, allowed
):
    policy = Policy(epsilon=5, disjoint=disjoint)
    assert account(policy, job(earlier)).terms(job(new, nonce=1)).allowed == allowed


def test_a_job_on_other_data_adds_to_the_dearest_disjoint_alias_not_to_their_sum(account):
    policy = Policy(epsilon=7, disjoint=("a", "b"))
    assert account(policy, job("a"), job("b")).terms(job("c")).allowed
    assert not account(policy, job("a"), job("b"), job("b", nonce=1)).terms(job("c")).allowed


def test_an_open_job_ends_the_guarantee_of_all_data_that_may_share_its_patients(account):
    statement = account(Policy(disjoint=("a", "b")), job("a", "open")).statement()
    assert not statement.guaranteed
    assert {k: v.guaranteed for k, v in statement.disjoint.items()} == {"a": False, "b": True}


def test_a_site_that_has_forgotten_a_job_approves_no_other(account):
    forgetful = account(Policy(), job())
    with closing(Store(None)) as forgetful.store:
        assert "incomplete" in forgetful.terms(job(nonce=1)).refusal


@pytest.mark.parametrize(("patient", "allowed"), [("mrn", True), ("visit", False), (False, False)])
def test_a_site_can_insist_on_its_patient_column(account, patient, allowed):
    terms = account(Policy(patient_column="mrn")).terms(job(label="ill", patient=patient))
    assert terms.allowed == allowed


@pytest.mark.parametrize("other", ["scans", "./scans/", "scans/2024"])
def test_data_cannot_be_disjoint_from_itself(other):
    config = Config(format=1, data={"a": "scans", "b": other}, policy=Policy(disjoint=("a", "b")))
    with pytest.raises(FedjuryError, match=r"take one out of `policy\.disjoint`"):
        config.check()


@pytest.mark.parametrize("submitter", ["here", "there"])
def test_the_submitter_pays_for_the_settings_even_if_the_job_never_starts(account, submitter):
    drafted = job(settings_cost=0.2)
    site = account(Policy(), drafted)
    entry = site.registry.jobs[drafted.id]
    entry.submitter = submitter
    if submitter == "here":
        assert site.statement().epsilon == pytest.approx(4, abs=1e-3)
    entry.state, entry.started_at, entry.committed_rounds = "cancelled", 0, 0
    assert sum(c.cost for c in site.statement().charges) == 0.2 * (submitter == "here")
