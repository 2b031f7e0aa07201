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


SLOWEST = ("test_drills.py", "test_every_ledger.py", "test_demo.py", "test_docs.py")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """In a parallel run a file's tests share a worker and its fixtures. Slow files go first."""
    items.sort(key=lambda item: item.path.name not in SLOWEST)
    for item in items:
        if not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(item.nodeid.partition("::")[0]))
