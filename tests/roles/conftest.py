import pytest

from tests.roles.sites import digit_files


@pytest.fixture
def paths(tmp_path):
    return digit_files(tmp_path, 4)
