"""Arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated, Any

import typer

from fedjury.protocol.errors import FedjuryError

BeyondPolicy = Annotated[
    bool,
    typer.Option("--beyond-policy", help="Consent to this one job even if [policy] refuses it."),
]
Folder = Annotated[Path, typer.Argument(metavar="DIR", help="The node's home.")]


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
