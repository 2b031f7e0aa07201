"""A site's images, each with its mask."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps
from torch.utils.data import Dataset

from fedjury.protocol.tensors import Array
from fedjury.roles.data import images, pixels, scans
from fedjury.roles.data.examples import Example
from fedjury.roles.data.folders import entries
from fedjury.roles.data.problems import DataError, Problem, reading

KEPT_BYTES = 1 << 30
_ENDING = re.compile(r"\.(nii\.gz|\w+)$")
_SAYS_MASK = re.compile(r"[ _.-](mask|seg|segmentation|label|gt)s?$")


def read_image(path: Path, window: tuple[float, float] | None) -> Array:
    """With one channel. Without a window, each is scaled by its own mean and deviation."""
    scan = pixels.open_picture(images.Picture(path))[0]
    x: Array = scan.pixels.astype(np.float32)
    x = x.mean(3) if x.ndim == 4 else x
    center, spread = (
        (sum(window) / 2, (window[1] - window[0]) / 4) if window else (x.mean(), x.std())
    )
    x = ((x.clip(*window) if window else x) - center) / (spread or 1) * (-1 if scan.inverted else 1)
    return np.asarray(x if len(x) == 1 else x[None], np.float32)


def _drawn(image: Image.Image, numbered: bool) -> Array:
    """A number for each pixel of a flat mask. Raises ValueError."""
    if len(image.getbands()) == 1:
        return np.asarray(image)
    colours, alpha = np.split(np.asarray(image.convert("RGBA")), [3], 2)
    if not alpha.all() and not numbered:  # Any ink, even black, on a clear ground.
        return np.asarray(alpha[..., 0])
    colours = colours * (alpha > 0)
    values: Array = colours.max(2)
    if (values != colours.min(2)).any():
        if numbered:
            raise ValueError("it has colours, and `regions` are numbers")
        if values.all():
            raise ValueError("it has no background that is black or clear")
    return values


def _read_mask(path: Path, regions: Mapping[str, int]) -> Array:
    with reading(path, "save it as PNG, TIFF or NIfTI, with a whole number for each pixel"):
        if scans.is_nifti(path):
            values = scans.read_nifti(path).pixels
        else:
            with Image.open(path, formats=("PNG", "TIFF", "BMP", "GIF")) as file:
                values = _drawn(ImageOps.exif_transpose(file), bool(regions))[None]
        if (values % 1).any():
            raise ValueError("it has been interpolated")
    values = values[0] if len(values) == 1 else values
    if not regions:
        return np.asarray(values != 0, np.uint8)
    if strange := sorted(set(np.unique(values).tolist()) - {0, *regions.values()}):
        raise DataError(Problem(str(path), f"it holds {strange[0]:g}; add that to `regions`"))
    return np.select([values == v for v in regions.values()], range(1, len(regions) + 1)).astype(
        "u1"
    )


def _by_name(path: Path, *names: str) -> dict[str, list[Path]]:
    folder = next((entry for entry in entries(path) if entry.name.lower() in names), None)
    if folder is None:
        raise DataError(Problem(str(path), "it needs the folders images/ and masks/; make them"))
    found = defaultdict(list)
    for file in images.images_under(folder):
        found[_ENDING.sub("", file.relative_to(folder).as_posix().lower())].append(file)
    return found


def _image_of(mask: str, names: Collection[str]) -> str:
    """nnU-Net's images end in the number of their channel."""
    bare = _SAYS_MASK.sub("", mask)
    return next((name for name in (mask, bare, f"{bare}_0000") if name in names), mask)


def _patient(name: str, file: Path) -> str:
    (found,) = images.identified([images.Picture(file)], False, True)
    own = found.group if isinstance(found, images.Picture) else ""
    return name.partition("/")[0] if "/" in name else own


class Pairs(Dataset[Example]):
    """The images in one subfolder are one patient's. Raises DataError."""

    def __init__(self, path: Path, settings: Any) -> None:
        self._settings = settings
        self._images = _by_name(path, "images", "imagestr")
        self._masks: dict[str, list[Path]] = defaultdict(list)
        for name, files in _by_name(path, "masks", "labels", "labelstr").items():
            self._masks[_image_of(name, self._images)] += files
        self._names = sorted(self._images)
        self._kept: dict[int, Example] = {}
        self._kept_bytes = 0
        text = "it must be one image with one mask of the same name; add, rename or remove a file"
        if problems := [
            Problem(str((self._images[name] + self._masks[name])[0]), text)
            for name in sorted({*self._images, *self._masks})
            if (len(self._images[name]), len(self._masks[name])) != (1, 1)
        ]:
            raise DataError(*problems)

    def __len__(self) -> int:
        return len(self._names)

    def __getitem__(self, index: int) -> Example:
        if index in self._kept:
            return self._kept[index]
        name, settings = self._names[index], self._settings
        (image,), (mask,) = self._images[name], self._masks[name]
        x, y = read_image(image, settings.window), _read_mask(mask, settings.regions)
        if x.shape[1:] != y.shape or settings.dimensions not in (0, y.ndim):
            text = f"it is {list(x.shape[1:])} and its mask {list(y.shape)}; make them alike"
            raise DataError(
                Problem(str(image), f"{text}, in {settings.dimensions or 'the same'} dimensions")
            )
        example = Example(x, y, _patient(name, image), str(image))
        if self._kept_bytes < KEPT_BYTES:
            self._kept[index] = example
            self._kept_bytes += x.nbytes + y.nbytes
        return example
