"""Hugging Face models. The text model is a real one, which these tests download."""

import json
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import snapshot_download
from msgspec.structs import replace
from onnx.reference import ReferenceEvaluator
from PIL import Image
from scipy.special import expit

from fedjury.node.harness import Site, in_memory
from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.work import CheckData
from fedjury.roles.deployment.formats import to_onnx, to_transformers
from fedjury.roles.deployment.predict import predict
from fedjury.roles.runtime.config import WorkerConfig
from fedjury.roles.workloads.pretrained.backbone import Backbone
from tests.roles.sites import JOB, Sites, save_image, save_table

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
NOTES = {"model": f"hf:{MINILM}", "columns": ["note"], "patient": False, "tokens": 12}
FINDINGS = {
    "heart": ("chest pain", "palpitations", "angina", "an irregular pulse", "a cardiac murmur"),
    "bone": ("a broken wrist", "a hip fracture", "a twisted ankle", "knee arthritis", "a bad back"),
}


@pytest.fixture(scope="module")
def minilm():
    snapshot_download(MINILM, allow_patterns=["*.json", "*.txt", "*.safetensors"])


def notes(folder, site, count=60):
    random = np.random.default_rng(site)
    rows = [
        (f"Aged {random.integers(20, 99)}, came in with {random.choice(FINDINGS[label])}.", label)
        for label in random.choice([*FINDINGS], count)
    ]
    return save_table(folder / f"notes-{site}.csv", [("note", "label"), *rows]), rows


def log_odds(rows, first, second):
    return np.log([row[f"p({first})"] / row[f"p({second})"] for row in rows])


async def test_minilm_with_lora_gives_the_same_logits_in_plain_transformers(tmp_path, minilm):
    paths, settings = [notes(tmp_path, site)[0] for site in range(3)], NOTES | {"lora": 4}
    async with in_memory(list(map(Site, paths)), share=True, folder=tmp_path) as federation:
        history = await federation.run(rounds=1, privacy="open", testing=False, settings=settings)
        models = federation.nodes["site-0"].compute.models.path(history.model).parent
    assert history.job.model_bytes < 200_000  # Of MiniLM's 90 MB.
    config = WorkerConfig(member="", models=str(models), state=str(tmp_path), data={}, salt=b"")
    chosen = config, history.job.id, history.job.workload, history.model
    new, rows = notes(tmp_path, 9, 30)
    answers = predict(*chosen, [new])
    assert np.mean([a["prediction"] == row[1] for a, row in zip(answers, rows, strict=True)]) > 0.9

    to_transformers(*chosen, out := tmp_path / "exported")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(out)
    tokenizer = transformers.AutoTokenizer.from_pretrained(out)
    batch = tokenizer([row[0] for row in rows], padding=True, truncation=True, return_tensors="pt")
    logits, place = model(**batch).logits.detach().numpy(), model.config.label2id
    plain = logits[:, place["heart"]] - logits[:, place["bone"]]
    assert plain == pytest.approx(log_odds(answers, "heart", "bone"), abs=1e-3)
    adapted = "encoder.layer.0.attention.self.value.weight"
    original = transformers.AutoModel.from_pretrained(MINILM).state_dict()[adapted]
    assert not torch.equal(model.bert.state_dict()[adapted], original)


def test_lora_on_text_can_be_private(tmp_path, minilm):
    sites = Sites(tmp_path, [notes(tmp_path, 0, 20)[0]], NOTES | {"lora": 1, "private_steps": 2})
    start = sites.tensors()
    sites.run(privacy_cost=1.0)
    assert not any(torch.equal(start[name], tensor) for name, tensor in sites.tensors().items())


def test_a_private_job_learns_from_frozen_features_that_are_computed_once(
    tmp_path, minilm, monkeypatch
):
    paths = [notes(tmp_path, 0, 400)[0]]
    sites = Sites(tmp_path, paths, NOTES | {"classes": [*FINDINGS]}, privacy_cost=4.0)
    sites.workers[0].handle(CheckData(JOB, sites.spec, private=True))
    monkeypatch.delattr(Backbone, "features")
    sites.training = partial(sites.training, rounds=3, privacy_cost=0.5)
    sites.run(3)
    assert sites.quality() > 0.9


@pytest.fixture(scope="module")
def small_vit(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "image_size": 16, "patch_size": 8}
    config = transformers.ViTConfig(**sizes, num_hidden_layers=1, num_attention_heads=2)
    transformers.ViTModel(config).save_pretrained(folder / "small-vit")
    steps = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.4], "resample": 3}
    steps |= {"image_processor_type": "BitImageProcessor", "size": {"shortest_edge": 20}}
    steps |= {"crop_size": {"height": 16, "width": 16}}
    (folder / "small-vit/preprocessor_config.json").write_text(json.dumps(steps))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FEDJURY_MODELS", str(folder))
        yield {"model": "hf:small-vit"}


def pictures(folder):
    random = np.random.default_rng(0)
    for number in range(80):
        pixels = random.integers(0, 150, (36, 20, 3)) + 100 * np.eye(3)[number % 2]
        save_image(folder / ("red", "green")[number % 2] / f"{number}.png", np.uint8(pixels))
    return folder


@pytest.mark.parametrize("lora", [0, 2])
def test_an_image_model_from_a_folder_exports_with_its_preprocessing(tmp_path, small_vit, lora):
    sites = Sites(tmp_path, [pictures(tmp_path / "data")], small_vit | {"lora": lora})
    sites.workers[0].handle(CheckData(JOB, sites.spec, private=True))
    sites.run(2)
    assert sites.quality() == 1
    chosen, files = (sites.configs[0], JOB, sites.spec, sites.model), [tmp_path / "data/red/0.png"]
    to_transformers(*chosen, out := tmp_path / "exported")
    classify = transformers.pipeline("image-classification", out)
    scores = {row["label"]: row["score"] for row in classify(Image.open(files[0]))}
    expected = log_odds(predict(*chosen, files), "red", "green")[0]
    assert np.log(scores["red"] / scores["green"]) == pytest.approx(expected, abs=1e-3)
    steps = classify.image_processor
    assert (steps.crop_size["height"], [*steps.image_mean]) == (16, [0.4, 0.5, 0.6])


def test_new_files_alone_go_through_the_model(tmp_path, small_vit, monkeypatch):
    sites = Sites(tmp_path, [pictures(tmp_path / "data")], small_vit)
    sites.run()
    seen, features = [], Backbone.features
    monkeypatch.setattr(Backbone, "features", lambda own, x: seen.extend(x) or features(own, x))
    save_image(tmp_path / "data/red/new.png", np.uint8(np.arange(400).reshape(20, 20) % 251))
    sites.run()
    assert len(seen) == 1


def onnx_outputs(sites, x):
    to_onnx(
        sites.configs[0],
        JOB,
        sites.spec,
        sites.model,
        out := Path(sites.configs[0].models, "m.onnx"),
    )
    return ReferenceEvaluator(str(out)).run(None, {"x": x})[0]


@pytest.mark.parametrize("lora", [0, 2])
def test_several_labels_are_learned_from_a_backbone_and_exported(tmp_path, small_vit, lora):
    files = sorted(pictures(tmp_path / "data").rglob("*.png"))
    rows = [
        (f"{f.parent.name}/{f.name}", *(f.parent.name == n for n in ("red", "green")))
        for f in files
    ]
    table = save_table(tmp_path / "data/labels.csv", [("file", "red", "green"), *rows])
    job = small_vit | {"labels": ["red", "green"], "patient": False, "lora": lora}
    sites = Sites(tmp_path, [table], job, name="multilabel")
    sites.run(2)
    assert sites.quality() == 1
    chosen = sites.configs[0], JOB, sites.spec, sites.model
    expected = [row["p(red)"] for row in predict(*chosen, files[:3])]
    to_transformers(*chosen, out := tmp_path / "exported")
    classify, images = (
        transformers.pipeline("image-classification", out),
        [*map(Image.open, files[:3])],
    )
    found = [own["score"] for row in classify(images) for own in row if own["label"] == "red"]
    assert found == pytest.approx(expected, rel=1e-3)
    x = classify.image_processor(images, do_rescale=False, do_normalize=False)["pixel_values"]
    assert expit(onnx_outputs(sites, np.float32(x))[:, 0]) == pytest.approx(expected, rel=1e-3)


def test_more_tokens_than_the_model_reads_are_refused(tmp_path, minilm):
    with pytest.raises(FedjuryError, match="reads 512 tokens at most"):
        Sites(tmp_path, [notes(tmp_path, 0)[0]], NOTES | {"tokens": 600})


def test_a_site_runs_only_the_pinned_files_that_it_already_holds(tmp_path, small_vit):
    paths = [pictures(tmp_path / "data")]
    sites = Sites(tmp_path, paths, small_vit)
    other = replace(sites.spec, settings=sites.spec.settings | {"model_hash": "0" * 64})
    with pytest.raises(FedjuryError, match="not those that the job pins"):
        sites.workers[0].handle(CheckData(JOB, other))
    for name, message in (
        ("a/absent", "hf download a/absent"),
        ("../small-vit", "no model's name"),
    ):
        with pytest.raises(FedjuryError, match=message):
            Sites(tmp_path, paths, {"model": f"hf:{name}"})
