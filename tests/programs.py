"""Outside programs that some tests need."""

import os
import shutil

import pytest


def require(program, remedy):
    """Return the program's path. Without it the test is skipped, except in CI, where it fails."""
    if found := shutil.which(program):
        return found
    if os.environ.get("CI"):
        pytest.fail(f"{program} is missing: {remedy}")
    pytest.skip(f"{program} is missing: {remedy}")
