"""`fedjury draft`."""

from pathlib import Path
from typing import Annotated

import msgspec
import typer

from fedjury.node.admin.draft import read_draft
from fedjury.node.cli.models import Force, check_target
from fedjury.node.cli.options import Folder
from fedjury.node.cli.output import AsJson, answer
from fedjury.node.config.home import Home
from fedjury.node.config.tomlfile import read_toml
from fedjury.roles.data.job_file import job_file
from fedjury.roles.storage import files


def draft(
    folder: Folder,
    file: Annotated[Path, typer.Argument(metavar="JOB.toml", help="The job to fill in.")],
    out: Annotated[
        Path, typer.Option("--out", "-o", metavar="NEW.toml", help="The file to write.")
    ],
    force: Force = False,
    as_json: AsJson = False,
) -> None:
    given, setup = read_draft(file), Home(folder).worker_setup()
    check_target(out, force)
    from fedjury.roles.runtime.workspace import Workspace  # Imports torch: slow.
    from fedjury.roles.workloads import catalogue

    kind, _ = catalogue.find(setup.workloads, given.workload)
    workspace = Workspace(setup)
    spec = workspace.starting_from(Path(given.weights) if given.weights else None, given.spec)
    workload = catalogue.configure(kind, spec.settings)
    before, after = (
        msgspec.to_builtins(msgspec.structs.asdict(settings))
        for settings in (workload.settings, workload.complete(workspace.path(given.data)))
    )
    added = {key: value for key, value in after.items() if value != before[key]}
    # An export's dictionary stays in the export.
    dictionary = after.get("dictionary") if spec.settings == given.spec.settings else None
    if dictionary:
        added["dictionary"] = dictionary
    job = read_toml(file) | ({"weights": given.weights} if given.weights else {})
    files.write(out.absolute(), [job_file(job, added).encode()])
    doubts = {name: e["note"] for name, e in (dictionary or {}).items() if e.get("note")}
    answer(
        as_json,
        {"file": str(out), "questions": doubts},
        *(f"{name}: {doubt}" for name, doubt in doubts.items()),
        f"Wrote {out}. Read it before you submit it: every site will see what it holds.",
    )
