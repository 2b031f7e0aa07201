"""From the name in a job to the workload that this site has set up under it."""

import importlib
import importlib.util
import inspect
import sys
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import msgspec

from fedjury.protocol.codec import digest
from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.job import WorkloadSpec
from fedjury.roles.classifier.workload import Classifier
from fedjury.roles.workload import Workload

CLASSIFIER_REVISION = 1
"""Raise this when the same settings come to mean another model, input or metric."""


def _run_file(path: Path) -> ModuleType:
    name = f"fedjury_workload_{digest('path', str(path.resolve())).hex()[:12]}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@cache
def _load(reference: str) -> tuple[type[Workload], bytes]:
    source, _, name = reference.rpartition(":")
    if not source:
        raise FedjuryError(f'write the workload {reference!r} as "file.py:Class" or "module:Class"')
    try:
        is_file = source.endswith(".py")
        module = _run_file(Path(source)) if is_file else importlib.import_module(source)
    except Exception as error:
        raise FedjuryError(f"the workload {reference} does not load; mend it: {error}") from error
    found = getattr(module, name, None)
    if not (isinstance(found, type) and issubclass(found, Workload)):
        raise FedjuryError(f"{source} has no subclass of Workload named {name}; check the name")
    if inspect.isabstract(found):
        missing = ", ".join(sorted(found.__abstractmethods__))
        raise FedjuryError(f"the workload {reference} is incomplete; give it: {missing}")
    text = Path(inspect.getfile(found)).read_text(encoding="utf-8-sig")
    return found, digest("workload", name, text.strip())


def find(workloads: Mapping[str, str], name: str) -> tuple[type[Workload], bytes]:
    """A workload's class and fingerprint. Raises FedjuryError."""
    if name in workloads:
        return _load(workloads[name])
    if name == "classifier":
        return Classifier, digest("workload", name, CLASSIFIER_REVISION)
    raise FedjuryError(
        f"this site has no workload named {name!r}; add it under [workloads] in node.toml "
        f"or choose from: {', '.join(['classifier', *workloads])}"
    )


def configure(kind: type[Workload], settings: Mapping[str, Any]) -> Workload:
    """Raises FedjuryError."""
    if unknown := sorted(set(settings) - set(kind.Settings.__struct_fields__)):
        known = ", ".join(sorted(kind.Settings.__struct_fields__))
        raise FedjuryError(f"the workload has no setting {unknown[0]!r}; choose from: {known}")
    try:
        typed = msgspec.convert(settings, kind.Settings)
    except msgspec.ValidationError as error:
        raise FedjuryError(f"mend the workload's settings: {error}") from None
    if typed.test_fraction + typed.final_fraction > 1:
        raise FedjuryError("test_fraction and final_fraction add up to more than 1; lower them")
    return kind(typed)


def for_job(workloads: Mapping[str, str], spec: WorkloadSpec, **extra: Any) -> Workload:
    """The workload of a prepared job. Raises FedjuryError unless this site has the same one."""
    kind, fingerprint = find(workloads, spec.name)
    if fingerprint == spec.fingerprint:
        workload = configure(kind, spec.settings | extra)
        if tuple(workload.metrics) == spec.metrics:
            return workload
    raise FedjuryError(
        f"this site's workload {spec.name!r} differs from the job's; "
        "install the submitter's version of it and restart the node"
    )
