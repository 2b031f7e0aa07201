"""What version 0.1.0 wrote, and what its manual showed, must go on working.

These tests use only the commands and imports of that manual. `data/` and `user_code/` are frozen:
when a test fails, mend the code. `user_code/` holds the release's examples and the manual's
snippets, as a user would have copied them.
"""

import pytest

pytest.register_assert_rewrite("tests.released.records")
