import tomllib

import numpy as np
import pytest
import tomli_w

from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.work import Assess
from fedjury.roles.data.examples import content_of
from fedjury.roles.runtime.workspace import Workspace
from fedjury.roles.workloads.classifier.demo_split import split_for_demo
from tests.roles.sites import JOB, Sites, digits, save_image, save_table
from tests.roles.workloads.classifier.test_tables import visits


def arrays(folder):
    x, y = digits()
    np.savez(folder / "all.npz", x=x[:500].reshape(-1, 8, 8), y=y[:500])
    return folder / "all.npz", None


def class_folders(folder):
    for number, (x, y) in enumerate(list(zip(*digits(), strict=True))[:500]):
        save_image(folder / f"all/{y}/{number}.png", np.uint8(x.reshape(8, 8) * 15))
    return folder / "all", None


def label_table(folder):
    images, _ = class_folders(folder)
    rows = [[file.name, file.parent.name] for file in images.glob("*/*")]
    return save_table(images / "labels.csv", [["Scan", "Digit"], *rows]), "digit"


def table(folder):
    rows = [";".join(str(cell).replace(".", ",") for cell in row) for row in visits(0, 500)]
    (folder / "all.csv").write_text("\n".join(["Export of May", *rows]))
    return folder / "all.csv", "outcome"


@pytest.mark.parametrize("make", [arrays, class_folders, label_table, table])
def test_every_kind_of_data_is_partitioned_whole_and_can_be_learnt(tmp_path, make):
    path, label = make(tmp_path)
    partition = split_for_demo(path, label, 3, 0, tmp_path / "out")
    sites = Sites(tmp_path, partition.sites, tomllib.loads(tomli_w.dumps(partition.settings)))
    workload = Workspace(sites.configs[0]).workload(sites.spec)
    parts = [list(workload.read(part)) for part in (*partition.sites, partition.holdout)]
    contents = sorted(content_of(example) for part in parts for example in part)
    assert contents == sorted(map(content_of, workload.read(path)))
    patients = [{example.group for example in part} - {""} for part in parts]
    assert sum(map(len, patients)) == (167 if make is table else 0)

    sites.run(3)
    request = Assess(JOB, sites.spec, (sites.model,), str(partition.holdout))
    (held_out,) = sites.workers[0].handle(request).measurements
    assert held_out.sums[0] > 0.85 * held_out.examples > 50


def test_too_little_data_is_refused(tmp_path):
    with pytest.raises(FedjuryError, match="too few for 5 sites"):
        split_for_demo(save_table(tmp_path / "a.csv", visits(0, 30)), "outcome", 5, 0, tmp_path)
