import os

import pytest

# Before torch loads: threads only slow the tests' small models down.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Or each of the many processes that the tests start would compile fedjury again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


@pytest.fixture(scope="session")
def five_sites(tmp_path_factory):
    from fedjury.node.harness import digit_sites

    return tuple(digit_sites(tmp_path_factory.mktemp("digits"), 5))
