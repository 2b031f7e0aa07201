"""One way to decode an image or a volume, whatever its file."""

import hashlib
import io
import warnings
from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps, TiffImagePlugin, UnidentifiedImageError

from fedjury.protocol.tensors import Array
from fedjury.roles.data import scans
from fedjury.roles.data.examples import Example
from fedjury.roles.data.images import Picture
from fedjury.roles.data.problems import DataError, Problem, reading

FORMATS = ("PNG", "JPEG", "TIFF", "BMP", "WEBP", "GIF", "PPM", "JPEG2000")
MAX_FILE = 1 << 30
_PHOTOMETRIC, _SAMPLE_FORMAT = 262, 339
# Pillow lacks most deep TIFFs in which white is zero, though they are stored like their opposites.
for (_order, _shown, *_rest), _modes in list(TiffImagePlugin.OPEN_INFO.items()):
    if _shown == 1 and _modes[0][0] in "IF":
        TiffImagePlugin.OPEN_INFO.setdefault((_order, 0, *_rest), _modes)  # type: ignore[arg-type]


def open_picture(picture: Picture) -> tuple[scans.Scan, bool]:
    """And whether it is a plain image of more than eight bits, whose white only the job knows."""
    path = picture.path
    with reading(path, "save it again in a usual form, or remove it"):
        if not path.is_file() or path.stat().st_size > MAX_FILE:
            raise ValueError("it is not a file of at most 1 GiB")
        if scans.is_nifti(path):
            return scans.read_nifti(path), False
        if scans.is_dicom(path):
            return scans.read_dicom(picture.series or [path]), False
        content = path.read_bytes()
        try:
            with warnings.catch_warnings(action="error", category=Image.DecompressionBombWarning):
                file = Image.open(io.BytesIO(content), formats=FORMATS)
        except UnidentifiedImageError:
            raise ValueError("it is damaged or of an unknown format") from None
        if file.format == "TIFF" and getattr(file, "n_frames", 1) > 1:
            raise ValueError("it has several pages")
        tags = dict(getattr(file, "tag_v2", {}))
        image, source = ImageOps.exif_transpose(file), hashlib.sha256(content).digest()
        signed = tags.get(_SAMPLE_FORMAT) == (2,)
        if (deep := image.mode.startswith("I")) or image.mode == "F":
            pixels = np.asarray(image)
            if tags and image.mode == "I" and not signed:
                pixels = pixels.view(np.uint32)
            # Up to eight bits, Pillow itself inverts an image in which white is zero.
            return scans.Scan(pixels[None], (0, 1), source, tags.get(_PHOTOMETRIC) == 0), deep
        if signed:
            image = image.point(lambda value: value ^ 128)
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        grey = image.mode in ("1", "L")
        return scans.Scan(
            np.asarray(image.convert("L" if grey else "RGB"))[None], None, source
        ), False


class Form(NamedTuple):
    size: str
    """Such as "48 64", the height first."""
    channels: int
    """1 for grey, 3 for colour, 0 for a volume."""
    depth: str
    """If it is stored with more than eight bits: how many it needs, or "signed"."""


def form(picture: Picture) -> Form:
    """Raises DataError."""
    scan, deep = open_picture(picture)
    pixels = scan.pixels
    coloured = pixels.ndim == 4 and bool((pixels[..., :2] != pixels[..., 1:]).any())
    bits = next(n for n in (8, 10, 12, 14, 16) if pixels.max() < 2**n or n == 16) if deep else 0
    depth = (
        "signed" if (deep and pixels.min() < 0) or scan.window == scans.HOUNSFIELD else str(bits)
    )
    return Form(
        "{} {}".format(*pixels.shape[1:3]), (3 if coloured else 1) * (len(pixels) == 1), depth
    )


Frame = Callable[[Image.Image], Image.Image]
"""A model's own way to resize and crop an RGB image."""


class Decoder:
    """Gives values from 0 to 255, by channel or slice, row and column. Raises DataError."""

    def __init__(
        self,
        shape: tuple[int, ...],
        bits: int = 0,
        window: tuple[float, float] | None = None,
        volumes: bool = False,
        spacing: float = 0,
        frame: Frame | None = None,
    ) -> None:
        self._shape, self._bits, self._window = shape, bits, window
        self._volumes, self._spacing, self._frame = volumes, spacing, frame
        self._white = 2 ** (bits or 16) - 1
        self._brightest = (0, "")
        self._scales: dict[str, str] = {}

    def __call__(self, picture: Picture) -> Example:
        (scan, deep), where = open_picture(picture), str(picture.path)
        if (len(scan.pixels) > 1) != self._volumes:
            kinds = ("a single image", "a volume")
            text = f"it is {kinds[not self._volumes]}, and each example of the job is"
            raise DataError(Problem(where, f"{text} {kinds[self._volumes]}; see `slices`"))
        if self._spacing and not scan.spacing:
            raise DataError(Problem(where, "the job sets `spacing`, but this file tells none"))
        planes, (depth, height, width) = self._shown(scan, deep, where), self._shape
        if self._volumes:
            # Each of the job's slices is the mean of the slab that it stands for.
            edges = np.linspace(0, len(planes), depth + 1)
            slabs = [planes[int(a) : int(np.ceil(b))].mean(0) for a, b in pairwise(edges)]
            x = np.stack([self._resized(slab.astype(np.float32), scan, "F") for slab in slabs])
        else:
            mode = "F" if planes.dtype != np.uint8 else "L" if depth == 1 else "RGB"
            x = self._resized(planes[0], scan, mode).reshape(height, width, -1).transpose(2, 0, 1)
        x = np.broadcast_to(x, self._shape)
        x = x.astype(np.float32) if self._window else np.rint(x).astype(np.uint8)
        return Example(x, picture.label, picture.group, where, picture.test, source=scan.source)

    def _shown(self, scan: scans.Scan, deep: bool, where: str) -> Array:
        pixels, plain = scan.pixels, scan.window == (0, 1)
        rendered = pixels.dtype == np.uint8 or pixels.ndim == 4
        self._scales["CT" if scan.window == scans.HOUNSFIELD else "8 bits" * rendered] = where
        if rendered:
            return np.rint(pixels).astype(np.uint8)
        least, most = float(pixels.min()), float(pixels.max())
        own = (0, self._white) if deep else scan.window or (least, max(most, least + 1e-9))
        low, high = self._window or own
        if plain and not self._window and not low <= least <= most <= high:
            text = f"its pixels run from {least:g} to {most:g}, outside 0 to {high}; rescale it"
            raise DataError(Problem(where, f"{text}, or in the job raise `bits` or set `window`"))
        if deep and not self._window:
            self._brightest = max(self._brightest, (int(most), where))
        shown = np.clip((pixels - float(low)) * (255 / (high - low)), 0, 255).astype(np.float32)
        shown = 255 - shown if scan.inverted else shown
        return shown if self._window else np.rint(shown).astype(np.uint8)

    def _resized(self, plane: Array, scan: scans.Scan, mode: str) -> Array:
        image, size = Image.fromarray(plane).convert(mode), (self._shape[2], self._shape[1])
        if self._spacing and scan.spacing:
            # The middle of the image, as far as the job's pixels reach at their spacing.
            reach = np.rint(np.multiply(size, self._spacing) / scan.spacing[::-1]).clip(1, 1 << 14)
            left, top = (image.size - reach) // 2
            image = image.crop((left, top, left + reach[0], top + reach[1]))
        elif self._frame:
            image = self._frame(image.convert("RGB")).convert(mode)
        return np.asarray(image.resize(size, Image.Resampling.BILINEAR))

    def check_depth(self) -> None:
        """One dark image is a dark image, but if all are, they are not on the job's scale."""
        scales = list(self._scales)
        if (scales, self._window) in ((["CT"], None), (["8 bits"], scans.HOUNSFIELD)):
            text = "CT scans and 8-bit images are on different scales, and the job has the other"
            remedy = "in the job, set the `window` with which the 8-bit images were made"
            raise DataError(Problem(self._scales[scales[0]], f"{text}; {remedy}"))
        most, where = self._brightest
        if 0 < most <= self._white >> (4 if self._bits else 2):
            text = (
                f"no pixel of it or the others passes {most} where white is {self._white}, so they "
                "would be all but black; set `bits` in the job to their depth, or rescale them"
            )
            raise DataError(Problem(where, text))
