"""The manual's links and the harness's example."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    assert [
        page.name for page in PAGES[1:] if f"docs/{page.name}" not in PAGES[0].read_text()
    ] == []


async def test_the_harness_example_runs(tmp_path):
    [example] = re.findall(r"```python\n(.*?)```", (ROOT / "docs/harness.md").read_text(), re.S)
    names = {}
    exec(example, names)
    await names["test_a_partition_heals"](tmp_path)
