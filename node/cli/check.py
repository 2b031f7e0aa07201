"""`fedjury check`."""

from pathlib import Path
from typing import Annotated

import typer
from msgspec.structs import replace

from fedjury.node.admin.draft import DEFAULT_RULES, read_draft
from fedjury.node.admin.job_selection import select_job
from fedjury.node.cli.options import Folder, JobSelector
from fedjury.node.cli.output import AsJson, say, show_json, show_table
from fedjury.node.config.home import Home
from fedjury.node.store.history import job_history, open_records
from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.job import WorkloadSpec
from fedjury.protocol.rules import resolve
from fedjury.roles import plugins


def check(
    folder: Folder,
    job_file: Annotated[
        Path | None,
        typer.Argument(metavar="JOB.toml", help="The job to try. [default: a submitted one]"),
    ] = None,
    job: JobSelector = "",
    as_json: AsJson = False,
) -> None:
    home = Home(folder)
    home.membership()
    spec, weights = _drafted(home, job_file) if job_file else (_submitted(home, job), None)
    from fedjury.roles import check as checking  # Imports torch: slow.

    found = checking.check(home.worker_setup(), spec, weights)
    if as_json:
        show_json(found)
    for line in (*found.notes, *found.problems):
        say(line, stderr=as_json or line in found.problems)
    if found.problems:
        raise FedjuryError("this site cannot run the job yet; mend the problems listed")
    if as_json:
        return
    if found.class_counts:
        show_table("Classes at this site", ("class", "examples"), found.class_counts.items())
    final = f", {found.final_examples} for the final figure" if found.final_examples else ""
    say(f"{found.train_examples} examples to train on, {found.test_examples} to test on{final}.")
    say(
        f"The model has {found.parameters:,} parameters, and an update takes "
        f"{found.update_bytes / 1e6:.2f} MB. One step took {found.step_seconds:.2f} s on "
        f"{found.device}."
    )
    say(
        "This site could submit the job. What the file leaves open comes from the submitter's "
        "data, so check a job that another site has submitted with --job."
        if job_file
        else "This site can run the job."
    )


def _drafted(home: Home, path: Path) -> tuple[WorkloadSpec, Path | None]:
    draft = read_draft(path)
    plugins.load_rules(map(home.locate_code, home.config().rules))
    for kind in DEFAULT_RULES:
        resolve(kind, draft.rule(kind))
    earlier = _submitted(home, draft.start).settings if draft.start else {}
    spec = replace(draft.spec, settings=earlier | draft.spec.settings)
    return spec, Path(draft.weights) if draft.weights else None


def _submitted(home: Home, selector: str) -> WorkloadSpec:
    with open_records(home) as (store, registry):
        job_entry = select_job(registry, store, home.membership().name, selector)
        return job_history(store, job_entry).job.workload
