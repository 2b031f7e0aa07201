"""Arguments and options that several commands share."""

import os
from pathlib import Path
from typing import Annotated, Any

import typer

from fedjury.node.config.settings import Access
from fedjury.protocol.errors import FedjuryError

BeyondPolicy = Annotated[
    bool,
    typer.Option("--beyond-policy", help="Consent to this one job even if [policy] refuses it."),
]
Folder = Annotated[Path, typer.Argument(metavar="DIR", help="The node's home.")]
LedgerUrl = Annotated[
    str,
    typer.Option(
        "--ledger",
        metavar="URL",
        envvar="FEDJURY_LEDGER",
        help="An external ledger's JSON-RPC URL. A bearer token goes in FEDJURY_LEDGER_TOKEN.",
    ),
]


def ledger_access(url: str) -> Access | None:
    return Access(1, url, os.environ.get("FEDJURY_LEDGER_TOKEN", "")) if url else None


def job_option(help: str) -> Any:
    return typer.Option("--job", metavar="JOB", help=help)


JobSelector = Annotated[
    str, job_option("A job's name, or the start of its id. [default: the latest]")
]
ModelSelector = Annotated[
    str,
    job_option(
        "A job's name for the model deployed under it, or the start of a job's id for that "
        "job's latest. [default: the model deployed last]"
    ),
]


def check_unused(out: Path | None) -> None:
    """Raises FedjuryError."""
    if out and out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise FedjuryError(f"{out} is not an empty folder; choose another with --out")
