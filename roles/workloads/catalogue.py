"""From the name in a job to the workload that this site has set up under it."""

import inspect
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import msgspec

from fedjury.protocol.codec import digest
from fedjury.protocol.errors import PermanentError
from fedjury.protocol.job import WorkloadSpec
from fedjury.roles.plugins import files_beside, load_class, source_text
from fedjury.roles.workload import Workload
from fedjury.roles.workloads.classifier.workload import Classifier
from fedjury.roles.workloads.outcomes.multilabel import MultiLabel
from fedjury.roles.workloads.outcomes.regressor import Regressor
from fedjury.roles.workloads.outcomes.survival import Survival
from fedjury.roles.workloads.pretrained.workload import PREFIX, WITH_BACKBONE
from fedjury.roles.workloads.segmenter.workload import Segmenter

BUILT_IN: dict[str, type[Workload]] = {
    "classifier": Classifier,
    "regressor": Regressor,
    "multilabel": MultiLabel,
    "survival": Survival,
    "segmenter": Segmenter,
}
CLASSIFIER_REVISION = 1
"""Raise this when the same settings come to mean another model, input or metric."""


@cache
def _load(reference: str) -> tuple[type[Workload], bytes, bytes]:
    """Its class, its fingerprint, and that of its own file alone, which jobs of 0.1.0 carry."""
    found = load_class(reference, Workload)
    if inspect.isabstract(found):
        missing = ", ".join(sorted(found.__abstractmethods__))
        raise PermanentError(f"the workload {reference} is incomplete; give it: {missing}")
    file = Path(inspect.getfile(found)).resolve()
    root = file.parents[found.__module__.count(".") + (file.stem == "__init__")]
    own = found.__name__, source_text(file)
    beside = [(p.relative_to(root).as_posix(), source_text(p)) for p in files_beside(file, root)]
    named = Path(reference.rpartition(":")[0]).resolve()
    if named.suffix == ".py" and named != file and named.is_file():  # It only imports the class.
        beside += [("", source_text(p)) for p in (named, *files_beside(named, named.parent))]
    return found, digest("workload", *own, *beside), digest("workload", *own)


def find(workloads: Mapping[str, str], name: str) -> tuple[type[Workload], bytes]:
    """A workload's class and fingerprint. Raises PermanentError."""
    if name in workloads:
        return _load(workloads[name])[:2]
    if name in BUILT_IN:
        return BUILT_IN[name], digest("workload", name, CLASSIFIER_REVISION)
    raise PermanentError(
        f"this site has no workload named {name!r}; add it under [workloads] in node.toml "
        f"or choose from: {', '.join([*BUILT_IN, *workloads])}"
    )


def _fits(kind: type[Workload], settings: Mapping[str, Any]) -> bool:
    with suppress(msgspec.ValidationError):
        return bool(msgspec.convert(settings, kind.Settings))
    return False


def configure(kind: type[Workload], settings: Mapping[str, Any]) -> Workload:
    """Raises PermanentError."""
    if unknown := sorted(set(settings) - set(kind.Settings.__struct_fields__)):
        known = ", ".join(sorted(kind.Settings.__struct_fields__))
        raise PermanentError(f"the workload has no setting {unknown[0]!r}; choose from: {known}")
    try:
        typed = msgspec.convert(settings, kind.Settings)
    except msgspec.ValidationError as error:
        text = str(error)
        if table := re.search(r"`\$\.(\w+)\[\.\.\.\]", text):  # msgspec does not say which key.
            own = settings[table[1]]
            key = next(k for k in own if not _fits(kind, {table[1]: {k: own[k]}}))
            text = text.replace("[...]", f"[{key!r}]", 1)
        raise PermanentError(f"mend the workload's settings: {text}") from None
    if typed.test_fraction + typed.final_fraction > 1:
        raise PermanentError("test_fraction and final_fraction add up to more than 1; lower them")
    pretrained = kind in WITH_BACKBONE and settings.get("model", "").startswith(PREFIX)
    chosen: type[Workload] = WITH_BACKBONE[kind] if pretrained else kind
    return chosen(typed)


def for_job(workloads: Mapping[str, str], spec: WorkloadSpec) -> Workload:
    """The workload of a prepared job. Raises PermanentError unless this site has the same one."""
    kind, fingerprint = find(workloads, spec.name)
    known = _load(workloads[spec.name])[1:] if spec.name in workloads else (fingerprint,)
    if spec.fingerprint in known:
        workload = configure(kind, spec.settings)
        declared = (tuple(workload.metrics), tuple(workload.classes), workload.wants_class_counts)
        timed = isinstance(workload, Survival) == spec.survival
        if timed and declared == (spec.metrics, spec.classes, spec.wants_class_counts):
            return workload
    raise PermanentError(
        f"this site's workload {spec.name!r} differs from the job's; "
        "install the submitter's version of it and restart the node"
    )
