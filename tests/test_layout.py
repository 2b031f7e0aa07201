"""Which folder may import what."""

import ast
from collections import defaultdict
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
MAY_IMPORT = {
    "protocol": {"protocol"},
    "contracts": {"protocol", "contracts"},
    "roles": {"protocol", "roles"},
    "node": {"protocol", "contracts", "roles", "node"},
}
IMPURE = {
    *("socket", "ssl", "asyncio", "aiohttp", "os", "pathlib", "sqlite3", "tempfile", "shutil"),
    *("time", "datetime", "random", "secrets", "torch", "web3"),
}


def imports(folder):
    for path in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from ((path, alias.name.split(".")) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert node.level == 0, f"{path} hides an import behind a relative name"
                yield from ((path, [*node.module.split("."), a.name]) for a in node.names)


def module_of(name):
    """The module that holds an imported name, as a path from the root."""
    path = ROOT.joinpath(*name[1:])
    while not (path.with_suffix(".py").is_file() or (path / "__init__.py").is_file()):
        path = path.parent
    return path.relative_to(ROOT).parts


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_a_folder_imports_only_those_below_it(folder):
    ours = [(path, name) for path, name in imports(folder) if name[0] == "fedjury"]
    assert ours
    assert [(path, name) for path, name in ours if name[1] not in MAY_IMPORT[folder]] == []


def test_the_protocol_has_no_socket_disk_clock_or_hidden_randomness():
    assert [(path, name) for path, name in imports("protocol") if name[0] in IMPURE] == []


@pytest.mark.parametrize("depth", [None, 2], ids=["modules", "second-level folders"])
def test_no_imports_go_in_a_circle(depth):
    """Those inside functions and under TYPE_CHECKING count too."""
    graph = defaultdict(set)
    for folder in MAY_IMPORT:
        for path, name in imports(folder):
            if name[0] == "fedjury":
                importer = path.parent if path.stem == "__init__" else path.with_suffix("")
                source = importer.relative_to(ROOT).parts[:depth]
                graph[source] |= {module_of(name)[:depth]} - {source}
    assert any(graph.values())
    TopologicalSorter(graph).prepare()  # Raises CycleError, which names the circle.
