"""Telling cheaply whether data has changed since it was read."""

import hashlib
import os
from pathlib import Path


def stamp(path: Path) -> bytes:
    """Changes whenever a file at or under the path is written, added or removed."""
    hasher = hashlib.sha256()
    under = (os.path.join(folder, name) for folder, _, names in os.walk(path) for name in names)
    for name in sorted(under) if path.is_dir() else [str(path)]:
        # A dangling link is the reader's to report.
        if os.path.exists(name):
            status = os.stat(name)
            hasher.update(ascii((name, status.st_size, status.st_mtime_ns)).encode())
    return hasher.digest()
