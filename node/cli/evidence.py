"""Options of the commands that read evidence."""

import re
from pathlib import Path
from typing import Annotated

import typer

from fedjury.node.audit.session import Options
from fedjury.protocol.errors import FedjuryError

Evidence = Annotated[Path, typer.Argument(metavar="DIR", help="A node's home, or a bundle.")]
Offline = Annotated[bool, typer.Option("--offline", help="Ask no member for what is not here.")]
BlockHash = Annotated[
    str, typer.Option("--block", metavar="HASH", help="A block's hash that a member has told you.")
]
LedgerUrl = Annotated[
    str, typer.Option("--ledger", metavar="URL", help="An external ledger to check against.")
]
Rules = Annotated[
    list[str] | None,
    typer.Option("--rules", metavar="FILE", help="Code that registers a job's own rules."),
]
Workloads = Annotated[
    list[str] | None,
    typer.Option("--workload", metavar="NAME=FILE:CLASS", help="A job's own workload."),
]


def options(
    offline: bool, block: str, ledger: str, rules: list[str] | None, workloads: list[str] | None
) -> Options:
    """Raises FedjuryError."""
    digits = block.strip().lower().removeprefix("0x")
    if block and not re.fullmatch("[0-9a-f]{64}", digits):
        raise FedjuryError("--block takes a block's whole hash, 64 hex digits; copy it again")
    pairs = [workload.partition("=") for workload in workloads or ()]
    if not all(name and code for name, _, code in pairs):
        raise FedjuryError("write --workload as NAME=file.py:Class")
    named = {name: code for name, _, code in pairs}
    return Options(offline, bytes.fromhex(digits) or None, ledger, rules or (), named)
