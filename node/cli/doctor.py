"""`fedjury doctor`."""

import asyncio
from typing import Annotated

import typer

from fedjury.node.cli.options import Folder
from fedjury.node.cli.output import AsJson, answer
from fedjury.node.config.home import Home
from fedjury.node.maintenance import doctor as doctors

EXIT_FAILED = 3


def doctor(
    folder: Folder,
    repair: Annotated[
        bool, typer.Option("--repair", help="Have damaged models and ledger files fetched again.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    home = Home(folder)
    repairs = asyncio.run(doctors.repair(home)) if repair else []
    checks = asyncio.run(doctors.Doctor(home).examine())
    passed = all(check.state != "failed" for check in checks)
    lines = (f"{check.state.upper():8}{check.subject}: {check.detail}" for check in checks)
    answer(as_json, {"passed": passed, "checks": checks, "repairs": repairs}, *repairs, *lines)
    if not passed:
        raise typer.Exit(EXIT_FAILED)
