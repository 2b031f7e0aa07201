"""Loading code that a site's own operator names. No such name ever comes from the network."""

import importlib
import importlib.util
import sys
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

from fedjury.protocol.codec import digest
from fedjury.protocol.errors import FedjuryError
from fedjury.roles.adversary import Adversary


def load_module(source: str) -> ModuleType:
    """Run "file.py" or import "module", once. Raises FedjuryError."""
    try:
        return (
            _run_file(Path(source)) if source.endswith(".py") else importlib.import_module(source)
        )
    except Exception as error:
        raise FedjuryError(f"{source} does not load; mend it: {error}") from error


def load_class(reference: str, base: type) -> Any:
    """The subclass of `base` named by "file.py:Class" or "module:Class". Raises FedjuryError."""
    source, _, name = reference.rpartition(":")
    if not source:
        raise FedjuryError(f'write {reference!r} as "file.py:Class" or "module:Class"')
    found = getattr(load_module(source), name, None)
    if not (isinstance(found, type) and issubclass(found, base)):
        raise FedjuryError(
            f"{source} has no subclass of {base.__name__} named {name}; check the name"
        )
    return found


def load_rules(sources: Iterable[str]) -> None:
    """Run each file or module, so that its rules register themselves. Raises FedjuryError."""
    for source in sources:
        load_module(source)


def adversary(reference: str) -> Adversary:
    """Build the one named by "file.py:Class" or "module:Class"; with no name, an honest site's."""
    if not reference:
        return Adversary()
    kind: type[Adversary] = load_class(reference, Adversary)
    return kind()


def _run_file(path: Path) -> ModuleType:
    name = f"fedjury_plugin_{digest('path', str(path.resolve())).hex()[:12]}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec and spec.loader
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
