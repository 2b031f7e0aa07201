"""`fedjury backup` and `fedjury restore`."""

import time
from pathlib import Path
from typing import Annotated

import typer

from fedjury.node.cli.options import Folder
from fedjury.node.cli.output import AsJson, answer
from fedjury.node.config.home import Home
from fedjury.node.maintenance import backup as backups


def backup(
    folder: Folder,
    out: Annotated[Path, typer.Argument(metavar="FILE", help="A new file, outside the home.")],
    as_json: AsJson = False,
) -> None:
    made = backups.back_up(Home(folder), out)
    answer(
        as_json,
        made,
        f"Wrote {made.member}'s home to {out}: {made.files} files, {made.size / 2**20:.1f} MiB.",
        "It holds the site's keys, so keep it as private as the home. The data is not in it.",
    )


def restore(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty folder.")],
    source: Annotated[Path, typer.Argument(metavar="FILE", help="What `fedjury backup` wrote.")],
    as_json: AsJson = False,
) -> None:
    made = backups.restore(source, folder)
    answer(
        as_json,
        made,
        f"Restored {made.member}'s home in {folder}, as it was on {time.ctime(made.time)}.",
        "Jobs that were unfinished then count in full against its privacy budget.",
        f"See that the old home is stopped for good. `fedjury doctor {folder}` checks this one.",
    )
