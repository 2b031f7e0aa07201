"""DICOM and NIfTI, as slices in their own unit and in the orientation that radiologists see.

pydicom and nibabel take long to import, so each is imported where it is needed.
"""

import hashlib
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fedjury.protocol.tensors import Array

HOUNSFIELD = (-1024.0, 3071.0)
MAX_VOXELS = 1 << 29


class Scan(NamedTuple):
    pixels: Array
    """By slice, row and column, and then perhaps by colour."""
    window: tuple[float, float] | None
    """The values that its file shows as darkest and brightest, if it says."""
    source: bytes
    inverted: bool = False
    spacing: tuple[float, float] | None = None
    """Millimetres between rows, and between columns."""


def is_nifti(path: Path) -> bool:
    return path.name.lower().endswith((".nii", ".nii.gz"))


def is_dicom(path: Path) -> bool:
    """Scanners often give their files no extension, or a number for one."""
    if (suffix := path.suffix.lower()[1:]) and not suffix.isdigit():
        return suffix in ("dcm", "dicom", "ima")
    if path.name.upper() == "DICOMDIR" or not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(132)[128:] == b"DICM"


def _hash(paths: Sequence[Path]) -> bytes:
    return hashlib.sha256(b"".join(hashlib.sha256(p.read_bytes()).digest() for p in paths)).digest()


def _dataset(path: Path, pixels: bool = True) -> Any:
    import pydicom

    return pydicom.dcmread(path, stop_before_pixels=not pixels, force=True)


def _tag(data: Any, group: str, name: str, frame: int = 0) -> Any:
    """An enhanced file keeps in groups, shared or for each frame, what others have at the top."""
    own = data.get("PerFrameFunctionalGroupsSequence") or []
    for groups in (*own[frame : frame + 1], *data.get("SharedFunctionalGroupsSequence", [])):
        if groups.get(group) and name in groups.get(group)[0]:
            return groups.get(group)[0].get(name)
    return data.get(name)


def _place(data: Any, frame: int = 0) -> float | None:
    """Along the slices' normal. Neither file names nor instance numbers need follow it."""
    axes = _tag(data, "PlaneOrientationSequence", "ImageOrientationPatient", frame)
    corner = _tag(data, "PlanePositionSequence", "ImagePositionPatient", frame)
    if not axes or not corner:
        return None
    normal = np.cross(*np.reshape(np.array(axes, float), (2, 3)))
    return float(normal @ np.array(corner, float) * np.sign(normal[np.abs(normal).argmax()]))


def identify(path: Path) -> tuple[str, str]:
    """A DICOM file's patient; and its series, if it is a slice of a volume."""
    with warnings.catch_warnings(action="ignore"):
        data = _dataset(path, pixels=False)
        series = data.get("SeriesInstanceUID") if _place(data) is not None else ""
        return str(data.get("PatientID") or ""), str(series or "")


def _frames(data: Any) -> Array:
    from pydicom.pixels import apply_color_lut, apply_modality_lut  # type: ignore[attr-defined]

    count = int(data.get("NumberOfFrames") or 1)
    if "Rows" not in data or count * data.Rows * data.Columns > MAX_VOXELS:
        raise ValueError("it holds no image, or one that is too large")
    pixels = data.pixel_array.reshape(count, data.Rows, data.Columns, -1)
    if data.PhotometricInterpretation == "PALETTE COLOR":
        colours = apply_color_lut(pixels[..., 0], data)[..., :3]
        return np.asarray(colours / (257 if colours.max() > 255 else 1))
    if pixels.shape[-1] > 1:
        return np.asarray(pixels * (255 / (2**data.BitsStored - 1)))
    if "ModalityLUTSequence" in data:
        return np.asarray(apply_modality_lut(pixels[..., 0], data))
    slope, intercept = (
        [_tag(data, "PixelValueTransformationSequence", name, k) or usual for k in range(count)]
        for name, usual in (("RescaleSlope", 1), ("RescaleIntercept", 0))
    )
    return np.asarray((pixels[..., 0].T * np.array(slope, "f4") + np.array(intercept, "f4")).T)


def read_dicom(paths: Sequence[Path]) -> Scan:
    """One file, or one series. Raises whatever pydicom does, and ValueError."""
    with warnings.catch_warnings(action="ignore"):
        files = [_dataset(path) for path in paths]
        slices = [(_place(f, k), plane) for f in files for k, plane in enumerate(_frames(f))]
        data = files[0]
        axes = _tag(data, "PlaneOrientationSequence", "ImageOrientationPatient")
        middle, width = (
            _tag(data, "FrameVOILUTSequence", f"Window{n}") for n in ("Center", "Width")
        )
        spacing = _tag(data, "PixelMeasuresSequence", "PixelSpacing") or data.get(
            "ImagerPixelSpacing"
        )
    if len(slices) > 1:
        if None in (places := {place for place, _ in slices}) or len(places) < len(slices):
            raise ValueError("its frames or files are not slices, each at a place of its own")
        slices.sort(key=lambda one: one[0] or 0)
        # Evenly, also where the slices vary in thickness or one is lacking.
        at = np.array([place for place, _ in slices], float)
        count = round(min(np.ptp(at) / np.diff(at).min(), 4 * len(at))) + 1
        nearest = np.rint(np.interp(np.linspace(at[0], at[-1], count), at, np.arange(len(at))))
        slices = [slices[int(place)] for place in nearest]
    pixels = np.stack([plane for _, plane in slices])
    if axes and float(axes[0]) < -0.7:
        pixels = pixels[:, :, ::-1]  # Stored from the patient's left to right.
    if axes and float(axes[4]) < -0.7:
        pixels = pixels[:, ::-1]
    window = HOUNSFIELD if data.get("Modality") == "CT" else None
    if pixels.ndim == 4:
        window = (0, 255)
    elif middle is not None and width and not window:
        middle, width = (float(np.ravel(np.array(value, float))[0]) for value in (middle, width))
        window = (middle - width / 2, middle + width / 2 - (width > 2))
    elif data.BitsStored <= 8 and "RescaleSlope" not in data:
        window = window or (0, 2**data.BitsStored - 1)
    inverted = data.PhotometricInterpretation == "MONOCHROME1"
    return Scan(pixels, window, _hash(paths), inverted, spacing and tuple(map(float, spacing)))


def read_nifti(path: Path) -> Scan:
    """Raises whatever nibabel does, and ValueError."""
    import nibabel

    image: Any = nibabel.load(path)
    if np.prod(image.shape[3:]) > 1 or np.prod(image.shape, dtype=float) > MAX_VOXELS:
        raise ValueError("it holds several volumes, or one that is too large")
    voxels = image.get_fdata(dtype=np.float32).reshape((*image.shape, 1)[:3])
    upright = nibabel.as_closest_canonical(nibabel.Nifti1Image(voxels, image.affine))  # type: ignore[no-untyped-call]
    # As in DICOM: slices go up, rows to the patient's back, and columns to the left.
    pixels = np.nan_to_num(np.asarray(upright.dataobj)).T[:, ::-1, ::-1]
    columns, rows, _ = map(float, upright.header.get_zooms())
    window = HOUNSFIELD if -4096 <= pixels.min() < -500 and pixels.max() < 1 << 15 else None
    return Scan(pixels, window, _hash([path]), spacing=(rows, columns))
