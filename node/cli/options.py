"""Arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

Folder = Annotated[Path, typer.Argument(metavar="DIR", help="The node's home.")]
JobSelector = Annotated[
    str,
    typer.Option(
        "--job", metavar="JOB", help="A job's name, or the start of its id. [default: the latest]"
    ),
]
ModelSelector = Annotated[
    str,
    typer.Option(
        "--job",
        metavar="JOB",
        help="A job's name for the model deployed under it, or the start of a job's id for that "
        "job's latest. [default: the model deployed last]",
    ),
]
