"""The built-in workloads with `model = "hf:NAME"`.

Without LoRA, reading an example gives its features, so the backbone runs once for each example and
all else sees a linear model.
"""

import copy
import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch
from msgspec.structs import replace
from torch import nn

from fedjury.protocol.errors import FedjuryError, PermanentError
from fedjury.protocol.tensors import Array
from fedjury.roles.data import scaling
from fedjury.roles.data.census import Census, fine
from fedjury.roles.data.dictionary import Entry
from fedjury.roles.data.examples import Example
from fedjury.roles.data.pixels import Frame
from fedjury.roles.data.problems import Problem
from fedjury.roles.workloads.classifier import completion, networks, reading
from fedjury.roles.workloads.classifier.settings import ClassifierSettings
from fedjury.roles.workloads.classifier.workload import Classifier
from fedjury.roles.workloads.outcomes.multilabel import MultiLabel
from fedjury.roles.workloads.outcomes.regressor import Regressor
from fedjury.roles.workloads.outcomes.survival import Survival
from fedjury.roles.workloads.pretrained.backbone import backbone
from fedjury.roles.workloads.pretrained.networks import AT_ONCE, Lora

PREFIX = "hf:"
SAMPLE = 500
TOKENS = 128


def _scaling(census: Census, x: Array) -> tuple[tuple[float, ...], float]:
    """Each feature's mean, and one spread for all. A row is one patient's."""
    sizes, count = np.sqrt(np.square(x).mean(1, keepdims=True)), census.size(len(x))
    center, usual = x.mean(0), float(np.sqrt(np.square(sizes).mean()))
    if census.gate:
        usual = max(1e-6, float(scaling.of_arrays(census, sizes, count, True)[0][0]))
        sums, noise = census.sums(x / np.maximum(sizes, usual), 0.15, fine(count) / 10)
        center = max(0, 1 - noise**2 / np.square(sums).mean()) * usual * sums / count
    spread = max(usual**2 - np.square(center).mean(), (usual / 10) ** 2) ** 0.5
    return tuple(float(f"{value:.3g}") for value in center), float(f"{spread:.3g}")


class Pretrained(Classifier):
    def __init__(self, settings: ClassifierSettings) -> None:
        super().__init__(settings)
        self.backbone = backbone(settings.model.removeprefix(PREFIX))
        if settings.model_hash not in (None, self.backbone.hash):
            raise PermanentError(
                f"this site's files of {settings.model} are not those that the job pins; "
                f"put the submitter's in {self.backbone.folder}, and restart the daemon"
            )
        self._feature_center = torch.tensor(settings.feature_center or (0.0,))
        self._feature_spread = settings.feature_spread or 1.0

    def filled_in(self, path: Path | None, census: Census | None = None) -> ClassifierSettings:
        settings = replace(self.settings, model_hash=self.backbone.hash)
        if self.backbone.sees_images:
            side = settings.image_size or self.backbone.pixels[0]
            settings = replace(settings, image_size=side)
            settings = replace(settings, center=(127.5,), spread=(64.0,))  # Only for the checks.
        else:
            most = getattr(self.backbone.body.config, "max_position_embeddings", TOKENS << 10)
            most = min(most, self.backbone.tokenizer.model_max_length)
            if (settings.tokens or 0) > most:
                raise PermanentError(
                    f"{settings.model} reads {most} tokens at most; lower `tokens`"
                )
            texts = dict.fromkeys(settings.columns, Entry("text", size=1)) | settings.dictionary
            settings = replace(
                settings, dictionary=texts, tokens=settings.tokens or min(most, TOKENS)
            )
        settings = completion.complete(settings, path, census)
        kinds = {entry.kind for entry in settings.entries.values()}
        flat = len(settings.shape) == 3 and settings.shape[0] in (1, 3) and settings.slices < 2
        if self.backbone.sees_images and not flat:
            raise PermanentError(
                f"{settings.model} takes flat images; give those, or another model"
            )
        if not self.backbone.sees_images and not (settings.words or kinds == {"text"}):
            raise PermanentError(
                f"{settings.model} takes text alone; give folders of text files, "
                "or name a table's columns of text as `columns`"
            )
        if settings.feature_center and settings.feature_spread:
            return settings
        if path is None:
            raise FedjuryError("this site has no data to scale the model's features by")
        census = census or Census()
        reader = type(self)(settings)
        reader.device = self.device
        center, spread = _scaling(census, reader._sample(path, census))
        return replace(settings, feature_center=center, feature_spread=spread)

    @property
    def _frame(self) -> Frame | None:
        """At any other size than the model's own, the whole image is stretched."""
        own = self.backbone.sees_images and self.settings.image_size == self.backbone.pixels[0]
        return self.backbone.frame if own else None

    def _sample(self, path: Path, census: Census) -> Array:
        def examples() -> Iterator[Example]:
            return completion.sound(reading.examples(self.settings, path, self._frame), path)

        owners = [example.group or f"\0{row}" for row, example in enumerate(examples())]
        rows = set(census.chosen(np.unique(owners, return_inverse=True)[1], SAMPLE).tolist())
        chosen = (example for row, example in enumerate(examples()) if row in rows)
        return np.stack([e.x for e in self._encoded(chosen, True) if isinstance(e, Example)])

    @classmethod
    def defaults(
        cls, settings: ClassifierSettings, given: Collection[str], private: bool
    ) -> dict[str, Any]:
        if {"optimizer", "learning_rate"} & {*given}:
            return {}
        if settings.lora:
            return {"learning_rate": 0.001}
        return {"optimizer": "sgd", "learning_rate": 2 / len(settings.feature_center or (0,))}

    def model(self) -> nn.Module:
        if not (rank := self.settings.lora):
            return networks.linear((self.backbone.width,), self.outputs)
        self.backbone.body.to(self.device)
        lora = Lora(self.backbone, rank, self._feature_center, self._feature_spread)
        return networks.with_head("lora", lora, self.backbone.width, self.outputs)

    def _tokens(self, example: Example) -> Array:
        # What tells duplicates apart is the text itself: a file's, or a row's cells.
        own, length = example.identity, self.settings.tokens or TOKENS
        text = own.decode() if self.settings.words else "\n".join(msgspec.msgpack.decode(own))
        ids = self.backbone.tokenizer(text, truncation=True, max_length=length)["input_ids"]
        return np.array(ids + [-1] * (length - len(ids)), np.int32)

    def _encoded(
        self, found: Iterable[Example | Problem], features: bool
    ) -> Iterator[Example | Problem]:
        items = iter(found)
        while batch := list(itertools.islice(items, AT_ONCE)):
            sound = [item for item in batch if isinstance(item, Example)]
            x: Any = [e.x if self.backbone.sees_images else self._tokens(e) for e in sound]
            if sound and features:
                x = self.backbone.frozen_features(np.stack(x), self.device)
            rows = iter(x)
            for item in batch:
                # A data version binds the input: features differ in their last bits by machine.
                yield (
                    item._replace(x=next(rows), identity=item.identity or item.x.tobytes())
                    if isinstance(item, Example)
                    else item
                )

    def read(self, path: Path) -> Iterable[Example | Problem]:
        return self._encoded(
            reading.examples(self.settings, path, self._frame), not self.settings.lora
        )

    def unlabelled(self, path: Path) -> Iterable[Example | Problem]:
        found = reading.unlabelled(self.settings, path, self._frame)
        return self._encoded(found, not self.settings.lora)

    def notes(self, path: Path, x: Array) -> Sequence[str]:
        return () if self.settings.columns else super().notes(path, x)

    def inputs(self, x: torch.Tensor) -> torch.Tensor:
        if self.settings.lora:
            return x
        return (x - self._feature_center.to(x.device)) / self._feature_spread

    def blank_batch(self) -> torch.Tensor:
        """Of what the backbone takes."""
        if self.backbone.sees_images:
            return torch.zeros(2, *self.settings.shape)
        return torch.zeros(2, self.settings.tokens or TOKENS, dtype=torch.int64)

    def preprocessing(self) -> dict[str, Any]:
        return {"model": self.settings.model, "model_hash": self.backbone.hash}

    def save_for_transformers(self, module: Any, folder: Path) -> None:
        """With the adapters merged in, and the features' scaling folded into the last layer."""
        if not (names := self.classes or getattr(self.settings, "labels", ())):
            raise FedjuryError(
                "transformers' format is for classes or labels; choose --format onnx"
            )
        whole, name = self.backbone.whole(names)
        if not self.classes:
            whole.config.problem_type = "multi_label_classification"
        head = whole.get_submodule(name)
        weight = module.head.weight.detach().cpu() / self._feature_spread
        bias = module.head.bias.detach().cpu() - weight @ self._feature_center
        if head.bias is None:
            raise FedjuryError(f"transformers' class for {self.settings.model} has no bias to hold")
        head.weight.copy_(weight)
        head.bias.copy_(bias)
        for layer, adapter in module.lora.pairs() if self.settings.lora else ():
            whole.get_submodule(layer).weight.add_((adapter.up @ adapter.down).detach().cpu())
        whole.save_pretrained(folder)
        if self._frame:
            self.backbone.processor.save_pretrained(folder)
        elif self.backbone.sees_images:
            (_, height, width), (_, mean, std) = self.settings.shape, self.backbone.pixels
            steps = {
                "size": {"height": height, "width": width},
                "image_mean": mean,
                "image_std": std,
            }
            plain = {"image_processor_type": "ViTImageProcessor", "resample": 2}
            (folder / "preprocessor_config.json").write_bytes(msgspec.json.encode(plain | steps))
        else:
            tokenizer = copy.deepcopy(self.backbone.tokenizer)
            tokenizer.model_max_length = self.settings.tokens
            tokenizer.save_pretrained(folder)


class PretrainedRegressor(Regressor, Pretrained):
    pass


class PretrainedMultiLabel(MultiLabel, Pretrained):
    pass


class PretrainedSurvival(Survival, Pretrained):
    pass


WITH_BACKBONE: dict[type, type[Pretrained]] = {
    Classifier: Pretrained,
    Regressor: PretrainedRegressor,
    MultiLabel: PretrainedMultiLabel,
    Survival: PretrainedSurvival,
}
