"""web3 and py-evm raise the recursion limit as they load, past what the C stack can hold.

Deeply nested JSON from anywhere would then crash the process instead of raising RecursionError.
The registry makes no nested calls, so the usual limit is ample.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def recursion_limit_kept() -> Iterator[None]:
    """Import either library inside this."""
    limit = sys.getrecursionlimit()
    try:
        yield
    finally:
        sys.setrecursionlimit(limit)
