from contextlib import ExitStack, closing

import pytest

from tests.node.dashboard.browser import chromium
from tests.node.dashboard.made_up import MadeUp


@pytest.fixture(scope="package")
def browser():
    with chromium() as opened:
        yield opened


@pytest.fixture
def made_up(tmp_path):
    with ExitStack() as stack:

        def make(sites=("a", "b", "c"), **job):
            return stack.enter_context(closing(MadeUp(tmp_path / "home", sites, **job)))

        yield make
