"""A pretrained model at this site. A job can name one, but never make a site download it."""

import hashlib
import importlib
import os
import re
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn

from fedjury.protocol.errors import FedjuryError, PermanentError
from fedjury.protocol.tensors import Array
from fedjury.roles.pytorch.network import to_device

FOLDER_VARIABLE = "FEDJURY_MODELS"
PINNED = (
    *("*.safetensors", "config.json", "preprocessor_config.json", "tokenizer.json"),
    *("tokenizer_config.json", "vocab.*", "merges.txt", "*.model"),
)
KEPT_BYTES = 1 << 30


def library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise FedjuryError(
            "a Hugging Face model needs transformers; in fedjury's folder, run: pip install '.[hf]'"
        ) from error


def _folder(name: str) -> Path:
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name, re.ASCII) or ".." in name:
        raise PermanentError(f'{name!r} is no model\'s name; write it as "hf:OWNER/MODEL"')
    own = Path(os.environ.get(FOLDER_VARIABLE, os.devnull), name, "config.json")
    found = (
        own if own.exists() else library("huggingface_hub").try_to_load_from_cache(name, own.name)
    )
    if not isinstance(found, str | Path) or not any(Path(found).parent.glob(PINNED[0])):
        raise FedjuryError(
            f"this site does not hold the model {name} as safetensors; if you trust it, run "
            f"`hf download {name}`, or put its folder under ${FOLDER_VARIABLE}"
        )
    return Path(found).parent


def _whole_mask(seen: torch.Tensor) -> torch.Tensor:
    return torch.where(seen, 0, torch.finfo().min)[:, None, None, :]


def _takes_whole_masks(model: Any) -> bool:
    """transformers branches on a mask while it expands it, which private training cannot run.

    An expanded one means the same only to some architectures.
    """
    ids, seen = torch.arange(10, 16)[None], torch.arange(6)[None] < 4
    with suppress(RuntimeError, ValueError, IndexError):
        masks = seen.long(), _whole_mask(seen)
        plain, whole = (model(input_ids=ids, attention_mask=mask).logits for mask in masks)
        return bool(plain.allclose(whole, atol=1e-6))
    return False


class Backbone:
    """The model for classifying, as transformers builds it, but for its last layer."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.sees_images = (folder / "preprocessor_config.json").exists()
        hashes = hashlib.sha256()
        for path in (path for pattern in PINNED for path in sorted(folder.glob(pattern))):
            with path.open("rb") as file:
                hashes.update(hashlib.file_digest(file, "sha256").digest())
        self.hash = hashes.hexdigest()
        self.known: dict[bytes, Array] = {}
        """Features by their input's hash, so that one new file costs one pass."""

    def whole(self, classes: tuple[str, ...]) -> tuple[Any, str]:
        """A fresh copy with its last layer, and that layer's name."""
        transformers = library("transformers")
        transformers.logging.set_verbosity_error()  # It would warn of the new last layer.
        transformers.logging.disable_progress_bar()
        kind = "Image" if self.sees_images else "Sequence"
        try:
            model, report = getattr(
                transformers, f"AutoModelFor{kind}Classification"
            ).from_pretrained(
                self.folder,
                id2label=dict(enumerate(classes)),
                label2id={name: index for index, name in enumerate(classes)},
                ignore_mismatched_sizes=True,
                output_loading_info=True,
                use_safetensors=True,
                trust_remote_code=False,
                attn_implementation="eager",  # The one that torch.vmap can run.
                dtype=torch.float32,
            )
        except (OSError, ValueError) as error:
            said = str(error).partition("\n")[0]
            raise PermanentError(f"transformers cannot classify with that model: {said}") from None
        head = [name for name, layer in model.named_modules() if isinstance(layer, nn.Linear)][-1]
        # What the files lack must be the same at every site, so it cannot stay random.
        for name in (key for key in report["missing_keys"] if not key.startswith(f"{head}.")):
            if not isinstance(model.get_submodule(name.rpartition(".")[0]), nn.Linear):
                raise PermanentError(f"the files in {self.folder} lack the tensor {name!r}")
            tensor = model.get_parameter(name)
            nn.init.eye_(tensor) if tensor.ndim == 2 else nn.init.zeros_(tensor)
        if not self.sees_images:
            model.config.pad_token_id = self.tokenizer.pad_token_id
        return model.eval().requires_grad_(False), head

    @cached_property
    def _headless(self) -> tuple[Any, int]:
        model, head = self.whole(("0", "1"))
        width = model.get_submodule(head).in_features
        model.set_submodule(head, nn.Identity())
        self._whole_masks = not self.sees_images and _takes_whole_masks(model)
        return model, width

    @property
    def body(self) -> Any:
        return self._headless[0]

    @property
    def width(self) -> int:
        return self._headless[1]

    @cached_property
    def tokenizer(self) -> Any:
        found = library("transformers").AutoTokenizer.from_pretrained(
            self.folder, trust_remote_code=False
        )
        found.pad_token = found.pad_token or found.eos_token
        return found

    @cached_property
    def processor(self) -> Any:
        # Pillow's, so that a site with torchvision reads the same pixels.
        auto = library("transformers.models.auto.image_processing_auto").AutoImageProcessor
        return auto.from_pretrained(self.folder, backend="pil", trust_remote_code=False)

    def frame(self, image: Image.Image) -> Image.Image:
        x = self.processor(image, do_rescale=False, do_normalize=False)["pixel_values"][0]
        return Image.fromarray(np.asarray(x, np.uint8).transpose(1, 2, 0))

    @cached_property
    def pixels(self) -> tuple[int, list[float], list[float]]:
        """The side of its images, and each channel's mean and deviation on a scale of 0 to 1.

        Processors name their steps in many ways, so this is read from what they do.
        """
        ends = [Image.new("RGB", (64, 64), colour) for colour in ("black", "white")]
        black, white = (np.asarray(x) for x in self.processor(ends)["pixel_values"])
        std = 1 / (white - black)[:, 0, 0]
        return black.shape[-1], (-black[:, 0, 0] * std).tolist(), std.tolist()

    def frozen_features(self, x: Array, device: torch.device) -> list[Array]:
        if len(self.known) * self.width * 4 > KEPT_BYTES:
            self.known.clear()
        keys = [
            hashlib.sha256(f"{row.dtype}{row.shape}".encode() + row.tobytes()).digest() for row in x
        ]
        if new := [at for at, key in enumerate(keys) if key not in self.known]:
            self.body.to(device)
            with torch.no_grad():
                found = self.features(to_device(x[new], device)).cpu().numpy()
            self.known.update(zip((keys[at] for at in new), found, strict=True))
        return [self.known[key] for key in keys]

    def features(self, x: torch.Tensor) -> torch.Tensor:
        """Of images from 0 to 255, or of rows of token ids in which -1 is padding."""
        body = self.body
        if self.sees_images:
            mean, std = (
                torch.tensor(own, device=x.device)[:, None, None] for own in self.pixels[1:]
            )
            scaled = (x.float() / 255 - mean) / std
            found: torch.Tensor = body(pixel_values=scaled).logits
        else:
            ids = torch.where(x < 0, self.tokenizer.pad_token_id, x).long()
            mask = _whole_mask(x >= 0) if self._whole_masks else (x >= 0).long()
            found = body(input_ids=ids, attention_mask=mask).logits
        return found


@cache
def backbone(name: str) -> Backbone:
    """Raises FedjuryError."""
    return Backbone(_folder(name))
