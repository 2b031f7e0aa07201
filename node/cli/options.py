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
