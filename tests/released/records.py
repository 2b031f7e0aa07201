"""The released outputs, and what it means to agree with them."""

import json
import re
from pathlib import Path

import pytest

DATA = Path(__file__).parent / "data"
USER_CODE = Path(__file__).parent / "user_code"

SITE = re.compile(r"north|south|west|site-\d+|[a-e]")
PLACE = re.compile(r"\S+, \w+ \d+")


def read(name):
    return json.loads((DATA / name).read_text(encoding="utf-8"))


OUTPUTS = read("outputs.json")
"""By command line, its exit status and what it printed with `--json`."""


def assert_agrees(now, released, where="output"):
    """New keys may appear and sentences may be reworded. Everything else must stay."""
    if isinstance(released, dict):
        assert isinstance(now, dict), where
        assert released.keys() - now.keys() == set(), where
        assert [key for key in now.keys() - released.keys() if SITE.fullmatch(key)] == [], where
        for key in released:
            assert_agrees(now[key], released[key], f"{where}.{key}")
    elif isinstance(released, list):
        assert isinstance(now, list) and len(now) == len(released), where
        for index, pair in enumerate(zip(now, released, strict=True)):
            assert_agrees(*pair, f"{where}[{index}]")
    elif isinstance(released, float):
        # Torch's last bits depend on the CPU. The audit holds verdicts and models to the bit.
        assert now == pytest.approx(released, rel=1e-5, abs=1e-5), where
    elif isinstance(released, str) and " " in released and not PLACE.fullmatch(released):
        assert isinstance(now, str) and now, where
    else:
        assert now == released, where


def assert_audit_agrees(now, released):
    """The released rules are retired, so an audit says that it recomputes no verdict."""
    notes = [note for note in now["notes"] if "fedjury 0.1.0 recomputes" not in note]
    assert len(now["notes"]) - len(notes) == len(now["jobs"])
    jobs = [job | {"verdicts": 0} for job in released["jobs"]]
    assert_agrees(now | {"notes": notes}, released | {"jobs": jobs})
