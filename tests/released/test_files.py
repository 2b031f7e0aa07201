"""The released homes, bundle, export, proof and trace give the released results.

North hosts the ledger. With south and west it ran `progression`, a workload of its own under
server-side Adam, and then `screening`, a classifier with the fair sampler. West spoiled its first
two updates, proposed a false record, and was removed. South has replaced its keys, and an auditor
has a pass for `screening`.
"""

import json
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

from tests.released.records import OUTPUTS, assert_agrees, assert_audit_agrees

pytestmark = pytest.mark.usefixtures("files")

EXPORTED = OUTPUTS["export south -o again.safetensors"]["output"]


JUDGED_AFRESH = [line for line in OUTPUTS if line.startswith(("score", "replay trace --judge"))]


@pytest.mark.parametrize("line", [line for line in OUTPUTS if line not in JUDGED_AFRESH])
def test_a_command_gives_the_released_output(fedjury, tokens, line):
    output = fedjury(line.format(**tokens), OUTPUTS[line]["status"])
    agrees = assert_audit_agrees if line.startswith(("audit ", "collect")) else assert_agrees
    agrees(output, OUTPUTS[line]["output"])


@pytest.mark.parametrize("line", JUDGED_AFRESH)
def test_todays_judges_give_the_released_keys_and_what_was_measured(fedjury, line):
    output, released = fedjury(line), OUTPUTS[line]["output"]
    assert released.keys() <= output.keys()
    for now, then in zip(output["rounds"], released["rounds"], strict=True):
        assert then.keys() <= now.keys()
        for key in then.keys() & {"site_quality", "honest", "holdout", "model"}:
            assert_agrees(now[key], then[key], key)
        if "pooled" in then:
            assert_agrees(now["pooled"]["value"], then["pooled"]["value"])


@pytest.mark.parametrize(
    ("line", "shown"),
    [
        ("status south", EXPORTED["job"][:12]),
        ("members north", "west"),
        ("deploy south", EXPORTED["model"][:12]),
        ("audit south --offline --job screening", EXPORTED["job"][:12]),
        ("trace north model.safetensors --offline", EXPORTED["model"][:12]),
        ("predict north new.csv", "severe"),
        ("replay trace", "inverted"),
    ],
)
def test_a_command_prints_for_people_too(command, monkeypatch, line, shown):
    monkeypatch.setenv("COLUMNS", "200")
    result = command(line)
    assert result.status == 0, result
    assert shown in result.out


@pytest.mark.parametrize("folder", ["south", "bundle"])
def test_an_audit_finds_an_altered_model(fedjury, tokens, folder):
    [model] = Path(folder, "models").glob(f"{EXPORTED['model']}*")
    content = bytearray(model.read_bytes())
    content[-1] ^= 1
    model.unlink()
    model.write_bytes(content)
    anchor = f"--block {tokens['block']}" * (folder == "bundle")
    audit = fedjury(f"audit {folder} --offline {anchor}", status=3)
    assert '"altered"' in json.dumps(audit)


def test_an_export_has_the_released_tensors_and_metadata(fedjury):
    def metadata(path):
        with safe_open(path, "pt") as file:
            texts = file.metadata()
        assert texts["architecture"]
        keys = ("classes", "preprocessing", "workload", "origin")
        return {key: json.loads(texts[key]) for key in keys}

    fedjury("export south -o again.safetensors")
    released = "model.safetensors"
    torch.testing.assert_close(load_file("again.safetensors"), load_file(released), rtol=0, atol=0)
    assert_agrees(metadata("again.safetensors"), metadata(released))


def test_a_proof_is_the_released_one(fedjury):
    fedjury("prove south example.csv --job screening --round 2 -o again.json")
    assert_agrees(*(json.loads(Path(name).read_text()) for name in ("again.json", "proof.json")))


@pytest.mark.parametrize("home", ["north", "south"])
def test_a_report_names_the_model_the_sites_and_the_classes(fedjury, home):
    fedjury(f"report {home} -o report.html")
    page = Path("report.html").read_text(encoding="utf-8")
    words = ("screening", EXPORTED["model"][:8], "north", "south", "west", "mild", "severe")
    assert [word for word in words if word not in page] == []
