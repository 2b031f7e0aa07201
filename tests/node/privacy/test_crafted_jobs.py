"""Jobs that would tell their submitter more than the operator who approves them is told."""

from contextlib import closing
from types import SimpleNamespace

import pytest

from fedjury.node.admin.draft import Draft
from fedjury.node.cli.disclosure import disclosure
from fedjury.node.config.settings import Policy
from fedjury.node.store.account import Account, Terms
from fedjury.node.store.database import Store
from fedjury.protocol.errors import PermanentError
from fedjury.protocol.job import Participant, WorkloadSpec
from fedjury.protocol.submission import check_job
from fedjury.protocol.work import Prepared


def job(privacy="private", sizes=(0, 0, 0), name="classifier", **settings):
    roles = ("trainer", "aggregator", "witness")
    roster = tuple(Participant(f"s{n}", roles, size) for n, size in enumerate(sizes))
    prepared = Prepared(WorkloadSpec(name, "main", settings), bytes(32), 0)
    return Draft(rounds=2, privacy=privacy, testing=False).job(roster, prepared, b"")


@pytest.mark.parametrize("sizes", [(1, 1, 0), (1, 1, 5000)])
def test_a_sum_cannot_be_weighted_so_that_it_is_one_sites_update(sizes):
    check_job(job("summed", (5000,) * 3))
    check_job(job("private", sizes))
    with pytest.raises(PermanentError, match="one `train_size`"):
        check_job(job("summed", sizes))


def test_the_operator_is_told_what_the_reader_takes_from_settings_that_disagree():
    crafted = job(label="ill", image="file", columns=["hiv"], patient=True)
    terms = Terms(True, False, 4.0, None, "", False)
    told = " ".join(disclosure(crafted, "s1", Policy(), terms, None))
    assert "from these columns: hiv." in told
    assert "each example counts as a patient" in told


@pytest.mark.parametrize(
    ("name", "outcomes"),
    [("survival", {"time": "a", "event": "b"}), ("multilabel", {"labels": ["a", "b"]})],
)
def test_a_table_job_without_a_label_is_still_shown_and_held_to_the_patient_column(name, outcomes):
    crafted = job(name=name, columns=["hiv"], **outcomes)
    with closing(Store(None)) as store:
        account = Account("s1", Policy(patient_column="mrn"), SimpleNamespace(jobs={}), store)
        terms = account.terms(crafted)
    assert "`policy.patient_column`" in terms.refusal
    told = " ".join(disclosure(crafted, "s1", Policy(), terms, None))
    assert "the columns a, b from these columns: hiv." in told
