"""`fedjury report`."""

from pathlib import Path
from typing import Annotated

import typer

from fedjury.node.cli.options import Folder, JobSelector
from fedjury.node.cli.output import AsJson, answer
from fedjury.node.config.home import Home
from fedjury.node.dashboard.report import write_report
from fedjury.protocol.errors import FedjuryError


def report(
    folder: Folder,
    out: Annotated[Path, typer.Option("-o", "--out", metavar="FILE", help="The page to write.")],
    job: JobSelector = "",
    local: Annotated[
        bool, typer.Option("--local", help="Add this site's findings, which are not for others.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    if out.exists() and not _is_report(out):
        raise FedjuryError(f"{out} exists and is not an earlier report; give a new file name")
    written = write_report(Home(folder), out, job, local=local)
    document = {"job": written.id, "name": written.name, "file": str(out.absolute())}
    answer(as_json, document, f"Wrote the report on {written.name} ({written.id[:12]}) to {out}")


def _is_report(path: Path) -> bool:
    """An empty file will do too, as `mktemp` leaves it."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(400)
    return not start or b'<meta name="generator" content="fedjury">' in start
