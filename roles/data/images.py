"""Images: where they and their labels are, and one way to decode them."""

import hashlib
import io
import os
import re
import warnings
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from fedjury.protocol.tensors import Array
from fedjury.roles.data.examples import Example
from fedjury.roles.data.folders import entries, files_under
from fedjury.roles.data.labels import label_key
from fedjury.roles.data.problems import DataError, Problem, quoted

FORMATS = ("PNG", "JPEG", "TIFF", "BMP", "WEBP", "GIF", "PPM", "JPEG2000")
SUFFIXES = frozenset(
    {".png", ".jpg", ".jpeg", ".jfif", ".tif", ".tiff", ".bmp", ".webp", ".gif"}
    | {".pgm", ".ppm", ".jp2"}
    # Not decoded, but listed so that they are reported and not passed over.
    | {".dcm", ".dicom", ".nii", ".heic", ".avif"}
)
MAX_FILE = 1 << 30
SPLITS = {"train": False, "training": False} | dict.fromkeys(
    ("test", "testing", "val", "valid", "validation"), True
)


class Picture(NamedTuple):
    path: Path
    label: str = ""
    group: str = ""
    test: bool | None = None


def is_image(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def images_under(path: Path) -> Iterator[Path]:
    return filter(is_image, files_under(path))


def _classes(folder: Path, test: bool | None) -> Iterator[Picture | Problem]:
    for entry in entries(folder):
        if entry.is_dir():
            yield from (Picture(file, entry.name, test=test) for file in images_under(entry))
        elif is_image(entry):
            yield Problem(str(entry), "it is in no class's folder; move it into one")


def _is_test(name: str) -> bool | None:
    """For "train", "seg_train", "Test set" and the like; None for other names."""
    return next((SPLITS[w] for w in re.findall("[a-z]+", name.lower()) if w in SPLITS), None)


def _has_classes(folder: Path) -> bool:
    """If not, a folder named "train" is itself a class, as in CIFAR-100."""
    return any(entry.is_dir() and any(images_under(entry)) for entry in entries(folder))


def class_folders(folder: Path) -> Iterator[Picture | Problem]:
    """`folder/CLASS/...`, or `folder/train/CLASS/...` beside `test` or `val`."""
    filled = [entry for entry in entries(folder) if entry.is_dir() and any(images_under(entry))]
    parts = {entry: _is_test(entry.name) for entry in filled}
    if not any(test is False and _has_classes(part) for part, test in parts.items()):
        yield from _classes(folder, None)
    elif odd := next((part for part, test in parts.items() if test is None), None):
        yield Problem(str(odd), "it stands beside `train` but is not `test` or `val`; move it")
    else:
        for part, test in parts.items():
            # Training images alone are no split.
            yield from _classes(part, test if any(parts.values()) else None)


class Finder:
    """Resolves a label table's entries: paths, or names with or without their extension."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._named: dict[str, list[Path]] | None = None

    def matches(self, entry: str) -> list[Path]:
        direct = self._folder / entry.replace("\\", "/")
        if len(entry) > 4000 or "\0" in entry:
            return []
        if is_image(direct) and os.path.isfile(direct):
            return [direct]
        if self._named is None:
            self._named = defaultdict(list)
            for file in images_under(self._folder):
                for name in (file.name, file.stem):
                    self._named[label_key(name)].append(file)
        found = self._named.get(label_key(direct.name), [])
        # A folder that the entry names must be the file's, or another class's file could be taken.
        parent = label_key(direct.parent.name) if direct.parent != self._folder else None
        return [file for file in found if parent in (None, label_key(file.parent.name))]

    def find(self, entry: str, where: str) -> Path:
        """Raises DataError."""
        found = self.matches(entry) if entry else []
        if len(found) == 1:
            return found[0]
        text = (
            f"{quoted(entry)} may be {found[0]} or {found[1]}; give its path"
            if found
            else f"there is no image {quoted(entry)} under {self._folder}; mend or remove the line"
        )
        raise DataError(Problem(where, text))


def _open(path: Path) -> tuple[Image.Image, bytes]:
    """The upright image, and its file's hash."""
    try:
        if not path.is_file() or path.stat().st_size > MAX_FILE:
            raise ValueError("it is not a file of at most 1 GiB")
        content = path.read_bytes()
        with warnings.catch_warnings():
            warnings.simplefilter("error", Image.DecompressionBombWarning)
            image = Image.open(io.BytesIO(content), formats=FORMATS)
        if image.format == "TIFF" and getattr(image, "n_frames", 1) > 1:
            raise ValueError("it has several pages")
        return ImageOps.exif_transpose(image), hashlib.sha256(content).digest()
    except UnidentifiedImageError:
        cause = "it is damaged or of an unknown format"
    # Pillow's decoders raise many kinds of error for a damaged file.
    except Exception as error:
        cause = str(error).rstrip(".")
    raise DataError(Problem(str(path), f"{cause}; save it again as one PNG or JPEG, or remove it"))


def _is_deep(image: Image.Image) -> bool:
    return image.mode.startswith("I")


class ImageFormat(NamedTuple):
    size: tuple[int, int]
    """Height and width."""
    coloured: bool
    bits: int
    """How many its brightest pixel needs, if it is stored with more than eight; else 0."""


def image_format(path: Path) -> ImageFormat:
    """Raises DataError."""
    image, _ = _open(path)
    size = (image.height, image.width)
    if _is_deep(image):
        return ImageFormat(size, False, max(1, int(np.asarray(image).max()).bit_length()))
    if image.mode in ("1", "L", "LA", "F"):
        return ImageFormat(size, False, 0)
    pixels = np.asarray(image.convert("RGBA"))
    return ImageFormat(size, bool((pixels[..., :2] != pixels[..., 1:3]).any()), 0)


def _eight_bits(image: Image.Image, bits: int, path: Path) -> Image.Image:
    # Pillow's own conversion clips deep images at 255, which leaves a scan all white.
    if _is_deep(image) or image.mode == "F":
        pixels, white = np.asarray(image), 2 ** (bits or 16) - 1 if _is_deep(image) else 1
        if not 0 <= pixels.min() <= pixels.max() <= white:
            text = (
                f"its pixels run from {pixels.min()} to {pixels.max()}, outside 0 to {white}; "
                "rescale it, or for 16-bit images raise `bits` in the job"
            )
            raise DataError(Problem(str(path), text))
        # With no `bits` in the job, all 16 are assumed, but only of an image that shows it.
        if _is_deep(image) and 0 < pixels.max() <= white >> (4 if bits else 2):
            text = (
                f"its brightest pixel is {pixels.max()} where white is {white}, so it would be all "
                "but black; set `bits` in the job to its depth, or rescale or remove it"
            )
            raise DataError(Problem(str(path), text))
        return Image.fromarray(np.rint(pixels * (255 / white)).astype(np.uint8))
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image


def decode(picture: Picture, shape: tuple[int, ...], bits: int) -> Example:
    """Bytes of the shape (channels, height, width). Raises DataError."""
    channels, height, width = shape
    image, source = _open(picture.path)
    try:
        image = _eight_bits(image, bits, picture.path).convert("L" if channels == 1 else "RGB")
    except ValueError:
        text = f"its colour mode, {image.mode}, is not supported; save it as grey or RGB"
        raise DataError(Problem(str(picture.path), text)) from None
    pixels: Array = np.asarray(image.resize((width, height), Image.Resampling.BILINEAR))
    x = pixels.reshape(height, width, channels).transpose(2, 0, 1)
    return Example(x, picture.label, picture.group, str(picture.path), picture.test, source=source)
