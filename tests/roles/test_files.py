"""Writing large files."""

import os
import random

from fedjury.roles.storage import files


def test_the_disk_is_started_once_on_each_full_stride(tmp_path, monkeypatch):
    ranges = []
    monkeypatch.setattr(files, "STRIDE", 100)
    monkeypatch.setattr(os, "POSIX_FADV_DONTNEED", 4, raising=False)
    monkeypatch.setattr(os, "posix_fadvise", lambda *a: ranges.append(a[1:3]), raising=False)
    chunks = [random.Random(size).randbytes(size) for size in (60, 40, 0, 99, 252, 30)]

    files.write(tmp_path / "model", chunks[:4])
    with (tmp_path / "model").open("ab") as resumed:
        for chunk in chunks[4:]:
            files.append(resumed, chunk)

    assert ranges == [(0, 100), (100, 300)]
    assert (tmp_path / "model").read_bytes() == b"".join(chunks)
