from pathlib import Path

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from fedjury.protocol.codec import decode, encode
from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.job import Rule
from fedjury.protocol.work import Assess, CheckData, Train
from fedjury.roles.adversary import Adversary
from fedjury.roles.aggregator import inspect
from fedjury.roles.worker import Worker
from tests.roles import awkward
from tests.roles.sites import AWKWARD, JOB, MEAN, Sites


@pytest.mark.parametrize("rule", [MEAN, Rule("adam", 1)])
def test_sites_learn_digits_with_the_defaults(tmp_path, paths, rule):
    sites = Sites(tmp_path, paths)
    assert sites.quality() < 0.3
    sites.run(4, rule)
    assert sites.quality() > 0.9


def test_a_restarted_worker_repeats_itself(tmp_path, paths):
    sites = Sites(tmp_path, paths[:2], {"local": ["head.*"]}, AWKWARD)
    sites.run(2)
    request = decode(Train, encode(sites.training()))
    first = sites.workers[0].handle(request)
    torch.rand(5)
    assert Worker(sites.configs[0]).handle(request) == first
    assert [epoch.tally.examples > 0 for epoch in first.epochs] == [True] * 3
    assert len({epoch.model for epoch in first.epochs}) == 3
    assert first.epochs[-1].model == first.model


class Cheat(Adversary):
    def training_labels(self, context, labels, classes):
        return (labels + 1) % classes

    def claimed_size(self, context, examples):
        return 10**9

    def test_subset(self, context, examples):
        return np.arange(3)


class Misshapen(Adversary):
    def update(self, context, base, trained):
        return trained | {"head.bias": np.zeros(11)}


def test_the_adversarys_hooks_take_effect(tmp_path, paths):
    sites = Sites(tmp_path, paths[:1])
    misshapen = Worker(sites.configs[0], Misshapen()).handle(sites.training()).model
    assert '"head.bias" has the shape [11]' in inspect(sites.models, sites.model, misshapen).refusal
    cheat = Worker(sites.configs[0], Cheat())
    trained = cheat.handle(sites.training())
    assert trained.examples == 10**9
    assert trained.epochs[-1].tally.sums[0] < 0.1 * trained.epochs[-1].tally.examples
    assert cheat.handle(sites.testing()).tallies[0].examples == 3


def test_local_tensors_stay_with_their_model_and_pass_to_a_retraining(tmp_path, paths):
    sites, child = Sites(tmp_path, paths[:1], {"local": ["head.*"]}), b"c" * 32
    sites.run(2)

    def assessed(job):
        return sites.workers[0].handle(Assess(job, sites.spec, (sites.model,))).measurements[0]

    stranger, own = assessed(child), assessed(JOB)
    assert own.sums[1] < stranger.sums[1]
    sites.workers[0].handle(CheckData(child, sites.spec, parent=JOB))
    assert assessed(child) == own


def test_a_site_with_another_version_of_the_workload_refuses(tmp_path, paths):
    sites = Sites(tmp_path, paths[:1], workload=AWKWARD)
    source = Path(awkward.__file__).read_text()

    def check(name, text):
        (tmp_path / name).write_bytes(text.encode())
        config = replace(sites.configs[0], workloads={"own": f"{tmp_path / name}:Awkward"})
        worker = Worker(config)
        worker.handle(CheckData(JOB, sites.spec))
        return worker.workspace.load(sites.spec, JOB).data

    assert len(check("windows.py", source.replace("\n", "\r\n")).train) > 100
    with pytest.raises(FedjuryError, match="differs from the job's"):
        check("edited.py", source.replace("div_(16)", "div_(8)"))
