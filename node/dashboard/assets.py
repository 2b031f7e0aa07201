"""The pages' templates, style and script, and the policy that lets a browser use those alone."""

import base64
import hashlib
from functools import cache
from importlib.resources import files


@cache
def text(name: str) -> str:
    return (files("fedjury.node.dashboard") / "templates" / name).read_text(encoding="utf-8")


def report_policy() -> str:
    """A report has no script."""
    return (
        f"default-src 'none'; style-src {_hash('style.css')}; img-src data:; "
        "base-uri 'none'; form-action 'none'"
    )


@cache
def live_policy() -> str:
    return (
        f"{report_policy()}; script-src {_hash('live.js')}; connect-src 'self'; "
        "frame-ancestors 'none'"
    )


def _hash(name: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text(name).encode()).digest()).decode()}'"
