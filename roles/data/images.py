"""Where images and texts are, and whose they are."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import combinations
from pathlib import Path
from typing import NamedTuple

from fedjury.roles.data import scans
from fedjury.roles.data.folders import entries, files_under
from fedjury.roles.data.labels import label_key
from fedjury.roles.data.problems import DataError, Problem, quoted, reading

SUFFIXES = frozenset(
    {".png", ".jpg", ".jpeg", ".jfif", ".tif", ".tiff", ".bmp", ".webp", ".gif"}
    | {".pgm", ".ppm", ".jp2"}
    # Not decoded, but listed so that they are reported and not passed over.
    | {".heic", ".avif", ".nrrd", ".mha", ".svs"}
)
_MASK = re.compile(
    r"(?<![a-z])(mask(s|en?)?|seg|segmentations?|labels?|annotations?|gt|ground.?truth|rois?"
    r"|overlays?|thumb(nail)?s?)(?![a-z])"
)
SPLITS = {"train": False, "training": False} | dict.fromkeys(
    ("test", "testing", "val", "valid", "validation"), True
)


Wanted = Callable[[Path], bool]


class Picture(NamedTuple):
    path: Path
    label: str = ""
    group: str = ""
    test: bool | None = None
    series: tuple[Path, ...] = ()
    """All its files, if it is a DICOM series."""


def is_image(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES or scans.is_nifti(path) or scans.is_dicom(path)


def is_text(path: Path) -> bool:
    return path.suffix.lower() in (".txt", ".md")


def images_under(path: Path, wanted: Wanted = is_image) -> Iterator[Path]:
    return filter(wanted, files_under(path))


def _stem(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).stem


def _says_mask(name: str) -> bool:
    return bool(_MASK.search(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()))


def _without_masks(folder: Path, files: list[Path]) -> tuple[list[Path], list[Path]]:
    """The examples; and the files that are named like masks, but fit none of them."""
    paths = {file: str(file.relative_to(folder)) for file in files}
    if not (plain := [file for file in files if not _says_mask(paths[file])]):
        return files, []
    stems = {"", *map(_stem, plain)}
    numbers = {tuple(re.findall(r"\d+", paths[file])) for file in plain} - {()}

    def fits(file: Path) -> bool:
        bare = _MASK.sub("", _stem(file)).strip(" _-.")
        return (
            _says_mask(os.path.dirname(paths[file]))
            or bool({bare, re.sub(r"[ _-]+\d$", "", bare)} & stems)
            or tuple(re.findall(r"\d+", paths[file])) in numbers
        )

    return plain, [file for file in files if _says_mask(paths[file]) and not fits(file)]


def _classes(folder: Path, test: bool | None, wanted: Wanted) -> Iterator[Picture | Problem]:
    mirrored, names = [], [entry.name.lower() for entry in entries(folder) if entry.is_dir()]
    if {"images", "imgs", "imagestr"} & {*names} and any(map(_MASK.match, names)):
        text = "it has folders of images and of masks, and not of classes; give the images' path"
        yield Problem(str(folder), text)
    for entry in entries(folder):
        if entry.is_dir() and (found := list(images_under(entry, wanted))):
            files, doubtful = _without_masks(entry, found)
            for file in doubtful:
                yield Problem(str(file), "it is named like a mask of no image; rename or remove it")
            yield from (Picture(file, entry.name, test=test) for file in files)
            inside = defaultdict(set)
            for file in files:
                inside[file.parent.name].add(_stem(file))
            # Numbered folders are patients or visits.
            pairs = combinations([name for name in inside if not re.search(r"\d", name)][:9], 2)
            mirrored.append({(a, b) for a, b in pairs if inside[a] == inside[b]})
        elif wanted is is_image and is_image(entry):
            yield Problem(str(entry), "it is in no class's folder; move it into one")
    if len(mirrored) > 1 and (pair := min(set.intersection(*mirrored), default=None)):
        text = (
            f"in every class, the folders {pair[0]!r} and {pair[1]!r} hold files of the same names"
        )
        yield Problem(str(folder), f"{text}; remove one, or list the examples in a label table")


def _is_test(name: str) -> bool | None:
    """For "train", "seg_train", "Test set" and the like; None for other names."""
    return next((SPLITS[w] for w in re.findall("[a-z]+", name.lower()) if w in SPLITS), None)


def _filled(folder: Path, wanted: Wanted) -> list[Path]:
    return [
        entry for entry in entries(folder) if entry.is_dir() and any(images_under(entry, wanted))
    ]


def class_folders(folder: Path, wanted: Wanted = is_image) -> Iterator[Picture | Problem]:
    """`folder/CLASS/...`, or `folder/train/CLASS/...` beside `test` or `val`."""
    parts = {entry: _is_test(entry.name) for entry in _filled(folder, wanted)}
    # A folder named "train" with no folders in it is itself a class, as in CIFAR-100.
    if not any(test is False and _filled(part, wanted) for part, test in parts.items()):
        yield from _classes(folder, None, wanted)
    elif odd := next((part for part, test in parts.items() if test is None), None):
        yield Problem(str(odd), "it stands beside `train` but is not `test` or `val`; move it")
    else:
        for part, test in parts.items():
            # Training images alone are no split.
            yield from _classes(part, test if any(parts.values()) else None, wanted)


class Finder:
    """Resolves a label table's entries: paths, or names with or without their extension."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._named: dict[str, list[Path]] | None = None

    def matches(self, entry: str) -> list[Path]:
        direct = self._folder / entry.replace("\\", "/")
        if len(entry) > 4000 or "\0" in entry:
            return []
        if os.path.isfile(direct) and is_image(direct):
            return [direct]
        if entry and os.path.isdir(direct) and any(map(scans.is_dicom, entries(direct))):
            return [direct]
        if self._named is None:
            self._named = defaultdict(list)
            for file in images_under(self._folder):
                for name in {file.name.lower(), _stem(file)}:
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
        raise DataError(Problem(where, text, "several images" if found else "no image"))


def identified(
    found: Iterable[Picture | Problem], volumes: bool, patients: bool
) -> Iterator[Picture | Problem]:
    """With DICOM's `patients` where none is given, and with `volumes`, a series as one picture."""
    series: dict[tuple[str, str], list[Picture]] = defaultdict(list)
    for item in found:
        if isinstance(item, Problem) or not (item.path.is_dir() or scans.is_dicom(item.path)):
            yield item
            continue
        for file in images_under(item.path, scans.is_dicom):
            try:
                with reading(file, "remove it"):
                    patient, uid = scans.identify(file)
            except DataError as error:
                yield from error.problems
                continue
            one = item._replace(path=file, group=item.group or label_key(patient) * patients)
            if uid and volumes:
                series[uid, item.label].append(one)
            else:
                yield one
    for members in series.values():
        yield members[0]._replace(series=tuple(member.path for member in members))
