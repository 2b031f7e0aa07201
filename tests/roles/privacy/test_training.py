"""What one patient can change in a site's update."""

import math

import numpy as np
import pytest

from fedjury.protocol.errors import PermanentError
from fedjury.protocol.privacy.accounting import cost_of
from fedjury.protocol.work import CheckData
from fedjury.roles.loop import Round
from fedjury.roles.privacy.gate import Gate
from fedjury.roles.privacy.pace import Pace
from fedjury.roles.settings import Settings
from tests.roles.privacy import workloads
from tests.roles.sites import AWKWARD, JOB, Sites, digit_files

COST = 0.05


class Recording(Gate):
    """Its noise is the same in every run, and it keeps what it lets out."""

    def __init__(self, replay=()):
        super().__init__(np.random.default_rng(0).bytes)
        self.sums, self.costs, self._replay = [], [], list(replay)

    def noisy_sum(self, per_example, patients, width, cost, *factored):
        self.sums.append(super().noisy_sum(per_example, patients, width, cost, *factored))
        self.costs.append(cost)
        return self._replay.pop(0) if self._replay else self.sums[-1]


def site(folder, workload, extra=0, value=90.0, **settings):
    """With 40 patients, some of two rows, and one more who has `extra` rows."""
    random = np.random.default_rng(0)
    x, y, patient = random.normal(size=(50, 4)), random.integers(3, size=50), np.arange(50) % 40
    folder.mkdir(exist_ok=True)
    np.savez(
        folder / "data.npz",
        x=np.vstack([x, value + random.normal(size=(extra, 4))]),
        y=np.append(y, np.zeros(extra, int)),
        patient=np.append(patient, np.full(extra, 99)),
    )
    return Sites(folder, [folder / "data.npz"], settings, f"{workloads.__file__}:{workload}")


def train(sites, gate):
    sites.workers[0].workspace.gate = gate
    return sites.workers[0].handle(sites.training(privacy_cost=COST))


@pytest.mark.parametrize(("rows", "value"), [(1, 90), (20, 90), (1, 1e30), (2, np.nan), (1, 500)])
@pytest.mark.parametrize(
    ("workload", "settings"),
    [
        ("Plain", {"local": ["2.*"], "private_clip": 0.01}),
        ("Normed", {"frozen": ["*running_*"]}),
        *((name, {}) for name in ("CoupledLoss", "CoupledInputs", "CoupledLayer", "Tied")),
        *((name, {}) for name in ("CoupledFeatures", "Failing", "Hiding")),
    ],
)
def test_a_patient_reaches_the_update_only_through_sums_that_it_moves_by_one(
    tmp_path, workload, settings, rows, value
):
    settings = settings | {"private_steps": 2}
    without = site(tmp_path / "a", workload, **settings)
    update = train(without, first := Recording())
    within = site(tmp_path / "b", workload, rows, value, **settings)
    other = train(within, second := Recording(first.sums))
    assert all((a - b).norm() <= 1 + 1e-4 for a, b in zip(first.sums, second.sums, strict=True))
    assert (other.model, other.examples, other.epochs) == (update.model, 38, update.epochs)
    assert math.fsum(second.costs) == pytest.approx(COST, rel=1e-12)
    own = [[p.read_bytes() for p in (tmp_path / s).glob("s0/local/*/*.safetensors")] for s in "ab"]
    assert (own[0], len(own[0])) == (own[1], "local" in settings)


@pytest.mark.parametrize("rows", [1, 20])
def test_an_outlying_patient_does_move_the_sum_by_one(tmp_path, rows):
    gates = Recording(), Recording()
    for gate, extra in zip(gates, (0, rows), strict=True):
        train(site(tmp_path / str(extra), "CoupledLayer", extra, -90, private_clip=1e-6), gate)
    assert (gates[0].sums[0] - gates[1].sums[0]).norm() == pytest.approx(1, abs=1e-3)


def test_frozen_tensors_get_no_noise(tmp_path):
    train(site(tmp_path, "Plain", frozen=["0.*"]), gate := Recording())
    assert len(gate.sums[0]) == 5 * 3 + 3


def test_the_same_request_gets_other_noise(tmp_path):
    sites = site(tmp_path, "Plain")
    assert train(sites, Gate()).model != train(sites, Gate()).model


@pytest.mark.parametrize("private", [False, True])
def test_only_a_job_without_noise_inherits_local_tensors(tmp_path, private):
    sites = site(tmp_path, "Plain", local=["2.*"])
    sites.run()
    child = bytes(range(32))
    sites.workers[0].handle(CheckData(child, sites.spec, JOB, private))
    assert (sites.workers[0].workspace.local(child).latest() is None) == private


@pytest.mark.parametrize(
    ("workload", "cause"),
    [
        ("Normed", "statistics of the data in '1.running_mean'.*GroupNorm"),
        ("Keeping", "statistics of the data in 'largest'"),
        ("OwnStep", "overrides `backward`"),
        ("OwnSampling", "`sampling`"),
        ("Branching", "each example alone"),
    ],
)
def test_what_cannot_be_private_is_refused_in_one_sentence(tmp_path, workload, cause):
    sites = site(tmp_path, workload)
    for request in (CheckData(JOB, sites.spec, private=True), sites.training(privacy_cost=COST)):
        with pytest.raises(PermanentError, match=f'{cause}.*"summed" or "open"$') as refusal:
            sites.workers[0].handle(request)
        assert ". " not in str(refusal.value)
        assert "\n" not in str(refusal.value)


@pytest.mark.parametrize("rounds", [1, 3, 100, 1_000_000])
@pytest.mark.parametrize("patients", [16, 1000, 1e6])
def test_a_pace_spends_the_rounds_cost_and_slows_down(rounds, patients):
    first, last = (
        Pace.of(Settings(), Round(number, rounds, 3), 1 / rounds, patients, [(2, 9), (2,)], 2)
        for number in (1, rounds)
    )
    assert math.fsum(first.costs) == pytest.approx(1 / rounds, rel=1e-12)
    assert 1 <= len(first.costs) <= 100
    assert rounds == 1 or 0 < last.rate < first.rate / 2


def test_a_workload_is_told_the_round_in_every_mode(tmp_path, monkeypatch):
    sites, told = site(tmp_path, "Plain"), []
    monkeypatch.setattr("fedjury.roles.workload.Workload.start_round", lambda _, r: told.append(r))
    sites.run(rounds=1, trainers=4)
    sites.workers[0].handle(sites.training(privacy_cost=COST, rounds=7, trainers=4))
    assert [(r.number, r.rounds, r.trainers) for r in told] == [(1, 1, 4), (2, 7, 4)]


@pytest.mark.parametrize(
    ("workload", "settings"),
    [(AWKWARD, {"frozen": ["*running_*"]}), (None, {"hidden": [32]})],
    ids=["awkward", "mlp"],
)
def test_networks_learn_at_the_rate_that_is_chosen_for_them(tmp_path, workload, settings):
    paths = digit_files(tmp_path, 1, 900)
    sites = Sites(tmp_path, paths, settings | {"private_steps": 30}, workload)
    sites.workers[0].workspace.gate = Recording()
    sites.run(privacy_cost=cost_of(4))
    assert sites.quality() > 0.6
