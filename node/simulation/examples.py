"""A data set in memory, whatever kind of file it came from."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace

from fedjury.protocol.tensors import Array
from fedjury.roles.data.examples import group_of
from fedjury.roles.runtime.workspace import existing
from fedjury.roles.workloads import catalogue
from fedjury.roles.workloads.classifier import reading
from fedjury.roles.workloads.classifier.completion import sound
from fedjury.roles.workloads.classifier.settings import ClassifierSettings
from fedjury.roles.workloads.classifier.workload import Classifier


@dataclass(frozen=True)
class Examples:
    x: Array
    y: Array
    """Indexes among the job's classes."""
    groups: Array
    """Examples with one number, such as a patient's, stay together."""

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, chosen: Array) -> "Examples":
        return Examples(self.x[chosen], self.y[chosen], self.groups[chosen])


def completed(settings: Mapping[str, Any], path: Path) -> ClassifierSettings:
    """From the whole source: the founder's part may lack a class. Raises FedjuryError."""
    workload = catalogue.configure(Classifier, settings)
    assert isinstance(workload, Classifier)
    return workload.complete(existing(path))


def read_examples(settings: ClassifierSettings, path: Path) -> Examples:
    """Raises FedjuryError."""
    examples = list(sound(reading.examples(settings, existing(path)), path))
    # By content, so that neither the files' order nor their names decide the partition.
    keys = [group_of(example) for example in examples]
    numbers = {key: number for number, key in enumerate(sorted(set(keys)))}
    return Examples(
        np.stack([example.x for example in examples]),
        np.array([example.y for example in examples]),
        np.array([numbers[key] for key in keys]),
    )


def for_arrays(settings: ClassifierSettings, given: Collection[str] = ()) -> dict[str, Any]:
    """The same job's settings, for data that has been decoded into arrays."""
    plain = replace(
        settings,
        label="",
        patient=None,
        image="",
        columns=(),
        ignore=(),
        categories={},
        dictionary={},
    )
    # What was given stays so, even at its default: a job's other defaults depend on that.
    kept = {name: getattr(plain, name) for name in given if getattr(plain, name) is not None}
    found: dict[str, Any] = msgspec.to_builtins(kept) | msgspec.to_builtins(plain)
    return found


def write_part(
    path: Path, settings: ClassifierSettings, train: Examples, test: Examples | None
) -> Path:
    names = np.array(settings.class_names)
    arrays: dict[str, Any] = {"x": train.x, "y": names[train.y]}
    if test is not None:
        arrays |= {"x_test": test.x, "y_test": names[test.y]}
    np.savez(path, **arrays)
    return path
