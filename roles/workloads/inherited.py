"""The settings that a job takes from the export that it starts from.

Weights mean something only for inputs that are read and scaled as they were in training.
"""

import json
from pathlib import Path

from msgspec.structs import replace

from fedjury.protocol.errors import PermanentError
from fedjury.protocol.job import WorkloadSpec
from fedjury.roles.pytorch.weights import export_metadata
from fedjury.roles.settings import Settings

SIZES = ("image_size", "channels", "slices")
INPUTS = (
    *("columns", "categories", "dictionary", "words", "shape", "center", "spread"),
    *(*SIZES, "bits", "window", "spacing"),
)
"""A built-in workload's. They hold for a job of another built-in workload too."""
TRAINING = (*Settings.__struct_fields__, "balance", "class_counts")


def with_settings_of(
    weights: Path | None, spec: WorkloadSpec, built_in: bool, validates: bool
) -> WorkloadSpec:
    """Unchanged, unless the weights are an export. A setting of the job stands."""
    if not (weights and (metadata := export_metadata(weights))):
        return spec
    exported, given = json.loads(metadata["workload"]), spec.settings
    stored = {
        key: value
        for key, value in exported["settings"].items()
        if key not in TRAINING and (exported["name"] == spec.name or (built_in and key in INPUTS))
    }
    if not built_in:
        return replace(spec, settings=stored | given)
    if any(given.get(key, stored.get(key)) != stored.get(key) for key in SIZES):
        stored.pop("shape", None)
    renamed = any(given.get(key, stored.get(key)) != stored.get(key) for key in ("label", "time"))
    if renamed and not validates:  # Another outcome is to be learned.
        stored = {key: value for key, value in stored.items() if not key.startswith("label_")}
    # The job's may be the sketch from which the export's was filled in.
    whole = {key: stored[key] for key in ("dictionary", "categories") if stored.get(key)}
    return replace(spec, settings=stored | given | whole)


def check_described(spec: WorkloadSpec) -> None:
    """Raise PermanentError if a built-in workload would fit a finished model to the submitter."""
    given = spec.settings
    if not (given.get("dictionary") or (given.get("center") and given.get("spread"))):
        raise PermanentError(
            "a model is validated on inputs scaled as in its training; give an export as "
            "`weights`, or the model's `classes` and its `dictionary` or `center` and `spread`"
        )
    needed = ["label_center", "label_spread"] * (spec.name in ("regressor", "survival"))
    needed += ["feature_center", "feature_spread"] * str(given.get("model")).startswith("hf:")
    if missing := [key for key in needed if given.get(key) is None]:
        raise PermanentError(
            f"a model is validated as trained; give an export as `weights`, or `{missing[0]}`"
        )
