"""The manual's links and paths, its tutorial and the harness's example."""

import os
import re
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(text, language):
    return re.findall(rf"```{language}\n(.*?)```", text, re.S)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@each_page
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target), f"{target.name} has no #{anchor}"


@each_page
def test_every_source_path_exists(page):
    pattern = r"(?<![\w/.])(?:contracts|examples|node|protocol|roles|scripts|tests)/[\w/.-]*[\w/]"
    paths = re.findall(pattern, page.read_text("utf-8"))
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text("utf-8")
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []


def test_the_tutorial_prints_what_it_shows(tmp_path):
    page = (ROOT / "docs/tutorial.md").read_text("utf-8")
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        free = {"7471": a.getsockname()[1], "7472": b.getsockname()[1]}
    page = re.sub("747[12]", lambda port: str(free[port[0]]), page)
    assert blocks(page, "toml") == [(ROOT / "examples/table/job.toml").read_text("utf-8")]
    _install, *steps = blocks(page, "sh")

    (tmp_path / "examples").symlink_to(ROOT / "examples")
    for name, options in (("python", ""), ("fedjury", "-m fedjury.node")):
        (tmp_path / name).write_text(f'#!/bin/sh\nexec "{sys.executable}" {options} "$@"\n')
        (tmp_path / name).chmod(0o700)
    path = f"{tmp_path}{os.pathsep}{os.environ['PATH']}"
    with (tmp_path / "printed").open("w") as output:
        shell = subprocess.Popen(
            ["bash", "-e", "-c", "".join(steps)],
            cwd=tmp_path,
            # Cached bytecode spares each of some twenty processes from compiling fedjury.
            env=os.environ | {"PATH": path, "PYTHONDONTWRITEBYTECODE": ""},
            stdin=subprocess.DEVNULL,
            stdout=output,
            start_new_session=True,
        )
    try:
        assert shell.wait() == 0
    finally:
        with suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)  # A failed step leaves the daemons running.
        shell.wait()

    rest = (tmp_path / "printed").read_text("utf-8")
    for shown in filter(None, map(str.strip, "...".join(blocks(page, "text")).split("..."))):
        assert shown in rest
        rest = rest.partition(shown)[2]


async def test_the_harness_example_runs(tmp_path):
    [example] = blocks((ROOT / "docs/harness.md").read_text("utf-8"), "python")
    names = {}
    exec(example, names)
    await names["test_a_partition_heals"](tmp_path)
