"""Loading code that a site's own operator names. No such name ever comes from the network."""

import ast
import importlib
import importlib.util
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from fedjury.protocol.codec import digest
from fedjury.protocol.errors import FedjuryError
from fedjury.roles.adversary import Adversary

_meant: dict[str, str] = {}
"""The text of each module that a loaded file imports from beside it, now or when it runs."""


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


def source_text(path: Path) -> str:
    """The same, whichever system the file was saved on."""
    return importlib.util.decode_source(path.read_bytes()).strip()


def _imported(file: Path, root: Path) -> Iterator[Path]:
    """Each place under the root that one of the file's import statements could mean."""
    for node in ast.walk(ast.parse(file.read_bytes(), file)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            level, module = getattr(node, "level", 0), getattr(node, "module", None) or ""
            for alias in node.names:
                place = file.parents[level - 1] if level else root
                for part in filter(None, f"{module}.{alias.name}".split(".")):
                    place /= part
                    yield from (place / "__init__.py", place.with_suffix(".py"))


def files_beside(file: Path, root: Path) -> list[Path]:
    """Those in or under its folder that it imports, directly or not. Imports start at the root."""
    found = [file]
    for each in found:
        for place in _imported(each, root):
            if place not in found and place.is_relative_to(file.parent) and place.is_file():
                found.append(place)
    return sorted(found[1:])


def _allow_imports_beside(file: Path) -> None:
    """As for a script. But one process runs all of a site's files, so a name may be taken."""
    folder = file.parent
    for other in (beside := files_beside(file, folder)):
        name = ".".join(other.relative_to(folder).with_suffix("").parts).removesuffix(".__init__")
        taken = getattr(sys.modules.get(name), "__file__", None) or ""
        same = taken.endswith(".py") and source_text(Path(taken)) == source_text(other)
        text = source_text(other)
        if (name in sys.modules and not same) or _meant.setdefault(name, text) != text:
            raise ImportError(f"another module named {name} is loaded already, so rename {other}")
    if beside:
        sys.path.insert(0, str(folder))


def _run_file(path: Path) -> ModuleType:
    name = f"fedjury_plugin_{digest('path', str(path.resolve())).hex()[:12]}"
    if name not in sys.modules:
        _allow_imports_beside(path.resolve())
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec and spec.loader
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
