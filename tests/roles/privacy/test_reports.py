"""What a private report tells beside its noisy sums."""

import numpy as np
from msgspec.structs import replace

from fedjury.protocol.evidence import ReportCosts, Task
from tests.roles.privacy.test_training import Recording
from tests.roles.sites import Sites


def test_a_job_with_a_single_class_is_not_told_the_exact_size(tmp_path):
    """Only the submitter's own daemon would refuse to make such a job."""
    settings = {"classes": 2, "shape": [4], "center": [0], "spread": [1], "model": "linear"}
    first, reports = Recording(), []
    for patients in (101, 102):
        (folder := tmp_path / str(patients)).mkdir()
        x = np.random.default_rng(0).normal(size=(patients, 4))
        np.savez(folder / "data.npz", x=x, y=np.zeros(patients, int))
        sites = Sites(folder, [folder / "data.npz"], settings)
        workspace, one = sites.workers[0].workspace, {"classes": ["0"]}
        sites.spec = replace(sites.spec, settings=sites.spec.settings | one, classes=("0",))
        network = workspace.network(workspace.workload(sites.spec))
        sites.model = workspace.models.put(network.view(network.layout))
        workspace.gate = Recording(first.sums) if reports else first
        tasks = Task("base"), Task("global", weights={"other": 1})
        request = sites.testing(tasks, {"other": sites.model}, costs=ReportCosts(*[0.1] * 5))
        reports.append(sites.workers[0].handle(request).tallies)
    assert reports[0] == reports[1]
