"""What a job's sites are told that it survives."""

import pytest
from msgspec.structs import replace

from fedjury.protocol.job import Job, Participant, Rule, Rules, WorkloadSpec
from fedjury.protocol.submission import tolerance


def job_of(sites):
    roles = ("trainer", "tester", "aggregator", "witness")
    return Job(
        format=1,
        name="job",
        nonce=b"",
        roster=tuple(Participant(f"site-{number}", roles) for number in range(sites)),
        workload=WorkloadSpec("classifier", "main", {}),
        rules=Rules(*[Rule("any", 1)] * 4),
        model=bytes(32),
        model_bytes=0,
        rounds=1,
        seed=0,
    )


@pytest.mark.parametrize(
    ("sites", "host", "pace"),
    [
        (2, "site-0", "Rounds may pause while any one site is down."),
        (3, "", "Rounds go on with any one site down."),
        (5, "site-0", "Rounds go on with any 2 sites down, except for site-0, which hosts the"),
    ],
)
def test_rounds_outlast_a_minority_of_sites_but_not_the_ledgers_host(sites, host, pace):
    assert tolerance(job_of(sites), host).startswith(pace)


@pytest.mark.parametrize(
    "privacy", [{"privacy": "open"}, {"privacy": "private", "privacy_cost": 1}]
)
def test_what_a_job_withstands_is_told_with_its_limit(privacy):
    job = replace(job_of(7), **privacy)
    told = tolerance(job, "")
    assert "withstand cheating by 2 sites" in told and "cheats can spoil the model" in told
    assert ("reports have noise" in told) == (job.privacy == "private")
