"""Every setting that the released manual shows is still taken."""

import tomllib
from pathlib import Path

import numpy as np
import pytest
import tomli_w
from PIL import Image

from tests.released.records import USER_CODE

pytestmark = pytest.mark.usefixtures("files")

NODE = """
format = 1
listen = ""
advertise = []
proxy = ""
dashboard = "off"
confirmations = 2
threads = 0
device = "cpu"
spare_updates_mib = 256
rules = ["../own.py"]
data = { main = "table.csv", images = "../images/labels.csv" }
workloads = { progression = "workload.py:Progression" }
consent = { submitters = ["north"], jobs = [], retraining = true }
"""
TABLE_JOB = """
format = 1
name = "nodules"
rounds = 20
privacy = "open"
workload = "classifier"
data = "main"
weights = "model.safetensors"
witnesses = ["north"]
seed = 1
testing = true
figures = false
patience = 3
grace = 30
rules = { judge = { name = "near-median", version = 1, width = 0.35 } }

[sites]
north = {}
south = { roles = ["trainer", "tester", "aggregator"], train_size = 12000, test_size = 100 }

[settings]
epochs = 3
batch_size = 32
optimizer = "sgd"
learning_rate = 0.003
momentum = 0.9
weight_decay = 0
proximal = 0.1
frozen = ["dense1.bias"]
local = ["head.*"]
test_fraction = 0.2
final_fraction = 0.1
min_test_examples = 10
max_test_examples = 0
model = "mlp"
hidden = [8]
balance = true
class_counts = { clear = 5, mild = 3, severe = 1 }
classes = ["clear", "mild", "severe"]
label = "finding"
patient = "case"
columns = ["a", "b", "c", "kind"]
categories = { kind = ["p", "q"] }
center = [0]
spread = [2]
"""
IMAGE_JOB = """
rounds = 1
data = "images"

[settings]
model = "cnn"
optimizer = "adam"
classes = 2
patient = false
image = "file"
image_size = 24
channels = 1
bits = 8
"""
RULES = {
    "recruit": [
        {"name": "jury", "least": 20, "examples": 5000, "risk": 0.1, "explorers": 40},
        {"name": "published", "exploring_rounds": 25, "most_explorers": 40},
        {"name": "published", "examples": 5000, "risk": 0.1},
    ],
    "plan": [{"name": "jury", "permutations": 2, "cap": 3}, "published"],
    "judge": [
        {"name": "jury", "cap": 3, "vouched": ["south"]},
        {"name": "published", "delta": "banded", "band": 2, "buckets": 100},
        {"name": "published", "delta": "learned", "peers": 5, "threshold": 2.5},
        "none",
    ],
    "average": [
        "mean",
        {"name": "adam", "learning_rate": 0.2, "beta1": 0.5, "beta2": 0.99, "epsilon": 0.1},
        "median",
        {"name": "krum", "faulty": 0, "keep": 1},
    ],
}

DEALT_SCENARIO = """
name = "all"
seed = 1
compare = ["none", { name = "published", threshold = 0 }]
correlate = true
plugins = ["own.py"]
sites = { count = 6, trainers = 4, testers = 5, aggregators = 2, witnesses = 3 }
job = { rounds = 2, settings = { epochs = 1 }, rules = {}, testing = true, patience = 1 }
attacks = [
    { name = "scale", sites = ["site-1"], first_round = 1, last_round = 2, coalition = "ring" },
    { name = "shield", same_sites = true },
    { name = "own.py:Pessimist", count = 1, params = { share = 0.1 } },
]

[data]
source = "absent.npz"
test = "absent.npz"
holdout = 0.15
limit = 100
size_concentration = inf
label_concentration = 0.7
sole_holders = [{ site = "site-1", label = 9, nothing_else = true }]
"""
PARTS_SCENARIO = """
workloads = { progression = "north/workload.py:Progression" }
data = { parts = ["absent.npz", "absent.npz"], holdout = "absent.npz" }
sites = { count = 2 }
job = { rounds = 1, workload = "progression" }
"""
ATTACKS = {
    "label-flip": {},
    "sign-flip": {"factor": 1},
    "scale": {"factor": 10},
    "update-noise": {"factor": 2},
    "unchanged": {},
    "inflated-size": {"factor": 10**6},
    "noise": {"deviation": 0.2, "every_metric": True},
    "constant": {"value": 0.5},
    "random": {},
    "inverted": {},
    "inflated": {"amount": 0.2},
    "tenth": {"share": 0.1, "disguise": True},
    "guess": {},
    "replay": {},
    "billion": {"claim": 10**9, "lie": "inflated"},
    "honest-on-probes": {"lie": "noise"},
    "on-and-off": {"period": 2, "lie": "noise"},
    "shield": {"amount": 0.1},
    "frame": {"amount": 0.1, "victim": "site-0"},
    "noise-0.05": {},
    "noise-all-metrics": {},
    "careful-noise": {},
    "constant-0.9": {},
    "inflated-0.05": {},
    "inflated-base": {},
    "disguised-tenth": {},
    "inflated-off-probes": {},
}


def test_a_node_and_a_table_job_with_every_setting(fedjury):
    Path("south/node.toml").write_text(NODE)
    Path("job.toml").write_text(TABLE_JOB)
    found = fedjury("check south job.toml")
    assert sum(found[f"{side}_examples"] for side in ("train", "test", "final")) == 240


def test_an_image_job_with_every_setting(fedjury):
    Path("images").mkdir()
    for number, pixels in enumerate(np.random.default_rng(0).integers(256, size=(80, 8, 8))):
        Image.fromarray(np.uint8(pixels)).save(f"images/{number}.png")
    rows = "".join(f"{number}.png,{number % 2}\n" for number in range(80))
    Path("images/labels.csv").write_text(f"file,label\n{rows}")
    Path("south/node.toml").write_text(NODE)
    Path("job.toml").write_text(IMAGE_JOB)
    found = fedjury("check south job.toml")
    assert found["train_examples"] + found["test_examples"] == 80


@pytest.mark.parametrize(("kind", "rule"), [(k, rule) for k in RULES for rule in RULES[k]], ids=str)
def test_a_rule_takes_its_parameters(fedjury, kind, rule):
    settings = {"label": "finding", "patient": "case", "ignore": ["kind"], "hidden": [2]}
    job = {"rounds": 1, "privacy": "open", "settings": settings, "rules": {kind: rule}}
    Path("job.toml").write_text(tomli_w.dumps(job))
    assert not fedjury("check south job.toml")["problems"]


@pytest.fixture
def complaint(command):
    """What `simulate` says of a scenario. It checks all else before it misses `absent.npz`."""

    def run(text):
        Path("scenario.toml").write_text(text)
        result = command("simulate scenario.toml --out run")
        assert result.status == 1, result
        return result.err

    return run


def with_attacks(attacks):
    planted = [{"name": name, "count": 1, "params": params} for name, params in attacks.items()]
    scenario = {"data": {"source": "absent.npz"}, "sites": {"count": 30}, "job": {"rounds": 1}}
    return tomli_w.dumps(scenario | {"attacks": planted})


@pytest.mark.parametrize("text", [DEALT_SCENARIO, PARTS_SCENARIO], ids=["dealt", "parts"])
def test_a_scenario_with_every_setting(complaint, text):
    assert "absent.npz" in complaint(text)


def test_every_attack_takes_its_parameters(complaint):
    assert "absent.npz" in complaint(with_attacks(ATTACKS))


@pytest.mark.parametrize("name", ["collusion", "crowd", "digits", "own"])
def test_a_released_scenario_is_taken(complaint, name):
    scenario = tomllib.loads((USER_CODE / f"{name}.toml").read_text())
    scenario["data"] = scenario.get("data", {}) | {"source": "absent.npz"}
    assert "absent.npz" in complaint(tomli_w.dumps(scenario))


@pytest.mark.parametrize(
    "text",
    [
        f"bogus = 1\n{DEALT_SCENARIO}",
        with_attacks({"bogus": {}}),
        with_attacks({"scale": {"bogus": 1}}),
    ],
    ids=["setting", "attack", "parameter"],
)
def test_a_mistake_is_found_before_the_data_is_missed(complaint, text):
    """Otherwise the scenarios above would prove nothing."""
    said = complaint(text)
    assert "bogus" in said
    assert "absent.npz" not in said
