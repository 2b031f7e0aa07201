import csv
import io
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.job import WorkloadSpec
from fedjury.protocol.work import Prepare
from fedjury.roles.deployment.export import altered_tensor, export, read_origin
from fedjury.roles.deployment.predict import as_csv, predict
from tests.roles import awkward
from tests.roles.sites import JOB, Sites, digit_files, digits, save_table


def exported(sites, out):
    export(sites.configs[0], JOB, sites.spec, sites.model, out, {"round": 3})
    with safe_open(out, "pt") as file:
        return load_file(out), file.metadata()


def test_plain_torch_gives_predicts_answers_from_the_export_alone(tmp_path):
    sites = Sites(tmp_path, digit_files(tmp_path, 2))
    sites.run(2)
    state, metadata = exported(sites, tmp_path / "model.safetensors")
    steps, x = json.loads(metadata["preprocessing"]), digits()[0][-70:]
    scaled = torch.tensor((x - steps["center"]) / steps["spread"]).clamp(-10, 10).float()
    hidden = (scaled @ state["dense1.weight"].T + state["dense1.bias"]).relu()
    expected = (hidden @ state["head.weight"].T + state["head.bias"]).softmax(1)

    np.savez(tmp_path / "new.npz", x=x)
    rows = predict(sites.configs[0], JOB, sites.spec, sites.model, [tmp_path / "new.npz"])
    classes = json.loads(metadata["classes"])
    assert [row["prediction"] for row in rows] == [classes[k] for k in expected.argmax(1)]
    assert [row["p(7)"] for row in rows] == pytest.approx(expected[:, 7].tolist(), abs=1e-5)

    manual, names = (Path(__file__).parents[3] / "docs/workloads.md").read_text("utf-8"), {}
    exec(manual.split("```python")[1].split("```")[0], names)
    answers = names["classify"](tmp_path / "model.safetensors", torch.tensor(x).float())
    assert answers == [row["prediction"] for row in rows]


def test_an_export_has_tied_frozen_and_local_tensors_and_shows_tampering(tmp_path):
    settings = {"frozen": ["stem.*"], "local": ["head.*"]}
    paths, out = digit_files(tmp_path, 2), tmp_path / "model.safetensors"
    sites = Sites(tmp_path, paths, settings, f"{awkward.__file__}:Awkward")
    start = sites.tensors()
    sites.run(4)
    state, metadata = exported(sites, out)
    net, data = awkward.Net().eval(), np.load(paths[0])
    net.load_state_dict(state, strict=True)
    assert (net(torch.tensor(data["x"]).float()).argmax(1).numpy() == data["y"]).mean() > 0.4
    assert torch.equal(state["stem.1.running_mean"], start["stem.1.running_mean"])
    assert not torch.equal(state["head.weight"], start["head.weight"])

    assert read_origin(out) == {"round": 3, "job": JOB.hex(), "model": sites.model.hex()}
    assert altered_tensor(out, sites.models, sites.model) is None
    for name in ("gain", "stem.0.bias"):
        save_file(state | {name: state[name] + 1}, tmp_path / "altered", metadata)
        assert altered_tensor(tmp_path / "altered", sites.models, sites.model) == name


@pytest.mark.parametrize(
    ("metadata", "message"), [({}, "not a model that"), ({"fedjury_export": "2"}, "newer")]
)
def test_other_files_have_no_origin(tmp_path, metadata, message):
    save_file({"w": torch.zeros(1)}, tmp_path / "other", metadata)
    with pytest.raises(FedjuryError, match=message):
        read_origin(tmp_path / "other")


def test_users_text_stays_text_in_a_spreadsheet():
    rows = [{"input": "=1+1.png", "problem": "@x"}, {"input": "a", "prediction": "-1", "p": -0.5}]
    assert list(csv.reader(io.StringIO(as_csv(rows)))) == [
        ["input", "prediction", "p", "problem"],
        ["'=1+1.png", "", "", "'@x"],
        ["a", "-1", "-0.5", ""],
    ]


def test_an_export_starts_only_a_job_with_its_classes_in_their_order(tmp_path):
    paths, out = digit_files(tmp_path, 1), tmp_path / "model.safetensors"
    sites = Sites(tmp_path, paths)
    sites.run()
    exported(sites, out)
    assert Sites(tmp_path, paths, weights=str(out)).model == sites.model
    with pytest.raises(FedjuryError, match="other classes or columns"):
        Sites(tmp_path, paths, {"classes": list("9876543210")}, weights=str(out))


def test_a_job_reads_as_the_export_that_it_starts_from_whoever_submits(tmp_path):
    random, paths = np.random.default_rng(0), []
    for site, usual in enumerate((50, 60)):
        ages, wards = random.normal(usual, 10, 300).round(), random.choice([*"abc"[site:]], 300)
        rows = [("age", "ward", "label"), *zip(ages, wards, ages > 55, strict=True)]
        paths.append(save_table(tmp_path / f"{site}.csv", rows))
    job, out = {"patient": False, "model": "linear"}, tmp_path / "model.safetensors"
    trained = Sites(tmp_path, paths, job)
    trained.run(3)
    exported(trained, out)
    assert (
        Sites(tmp_path, paths[::-1], job).spec.settings["center"] != trained.spec.settings["center"]
    )

    again = Sites(tmp_path, paths[::-1], weights=str(out))
    assert again.quality(1) == trained.quality(1)
    private = Prepare(WorkloadSpec("classifier", "data", {}), 0, str(out), privacy_cost=1.0)
    prepared = again.workers[0].handle(private)
    assert (prepared.workload.settings, prepared.settings_cost) == (trained.spec.settings, 0)


def test_predict_names_the_classes_of_any_workload(tmp_path):
    paths = digit_files(tmp_path, 1)
    sites = Sites(tmp_path, paths, workload=f"{awkward.__file__}:Named")
    for row in predict(sites.configs[0], JOB, sites.spec, sites.model, paths)[:20]:
        logits = np.array([row[f"output {k}"] for k in range(10)])
        assert row["prediction"] == sites.spec.classes[logits.argmax()]
        assert row["p(d)"] == pytest.approx(np.exp(logits[3]) / np.exp(logits).sum(), abs=1e-5)
