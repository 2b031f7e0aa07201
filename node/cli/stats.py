"""`fedjury stats`."""

from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np
import typer
from msgspec.structs import replace

from fedjury.node.admin.commands import SubmitJob
from fedjury.node.admin.draft import read_draft
from fedjury.node.admin.job_selection import jobs_of, matching, short
from fedjury.node.cli.models import Force, check_target
from fedjury.node.cli.options import Folder, job_option
from fedjury.node.cli.output import AsJson, answer, say, show_json, show_table
from fedjury.node.config.home import Home
from fedjury.node.config.tomlfile import read_toml
from fedjury.node.dispatch import ask
from fedjury.node.store.history import open_records
from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.job import Job
from fedjury.protocol.privacy.accounting import MAX_EPSILON, MIN_EPSILON
from fedjury.protocol.privacy.secure_sum import cohort
from fedjury.protocol.submission import mode_of
from fedjury.roles.data.job_file import job_file
from fedjury.roles.storage import files
from fedjury.roles.workloads.classifier.settings import ClassifierSettings
from fedjury.roles.workloads.classifier.statistics import Line, Pool


def stats(
    folder: Folder,
    file: Annotated[
        Path | None,
        typer.Argument(metavar="JOB.toml", help="Propose to pool this job's statistics."),
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option("--out", "-o", metavar="NEW.toml", help="Instead, fill it in from the pool."),
    ] = None,
    epsilon: Annotated[
        float, typer.Option(min=MIN_EPSILON, max=MAX_EPSILON, help="If the job is private.")
    ] = 2.0,
    job: Annotated[str, job_option("Which statistics to use. [default: the latest]")] = "",
    force: Force = False,
    as_json: AsJson = False,
) -> None:
    if file and not out:
        return _propose(folder, file, epsilon, as_json)
    home = Home(folder)
    pooled, pool = _pool(home, job)
    if out:
        if not file:
            raise FedjuryError("name the job to fill in: fedjury stats DIR JOB.toml -o NEW.toml")
        check_target(out, force)
        weights = {"weights": weights_file} if (weights_file := read_draft(file).weights) else {}
        text = job_file(read_toml(file) | weights, pool.job_settings(), _HEAD)
        files.write(out.absolute(), [text.encode()])
        return answer(as_json, {"file": str(out)}, f"Wrote {out}. Read it before you submit it.")
    path = home.worker_setup().data.get(pooled.workload.data)
    lines = list(
        pool.lines(Path(path) if path and home.membership().name in cohort(pooled) else None)
    )
    if as_json:
        return show_json(
            {"job": pooled.id, "sites": pool.sites, "noise": pool.noise, "lines": lines}
        )
    title = f"{pooled.name}: {pool.sites} of {len(cohort(pooled))} sites, {mode_of(pooled)}"
    show_table(title, ("column", "figure", "here", "pool"), map(_row, lines))
    if pool.noise:
        say(f"Noise moves each pooled count by about {pool.noise:.0f}, and hides rare values.")
    for line in (line for line in lines if line.stands_out):
        say(f"Stands out at this site: {line.column}, {line.figure}: {line.stands_out}")
    return None


_HEAD = (
    "# Filled in from the sites' pooled statistics. Answer each question by editing what follows.\n"
)


def _row(line: Line) -> tuple[str, ...]:
    form = ",.0f" if not line.column else ".4g" if line.figure in ("mean", "deviation") else ".0%"
    cells = (
        v if isinstance(v, str) else "-" if v is None else format(v, form)
        for v in (line.here, line.pool)
    )
    return line.column, line.figure, *cells


def _propose(folder: Path, file: Path, epsilon: float, as_json: bool) -> None:
    given = read_draft(file)
    draft = replace(
        given,
        name=f"{given.name[:58]}-stats",
        statistics=True,
        epsilon=epsilon if given.is_private else None,
        weights="",
        start="",
        patience=0,
    )
    job = ask(folder, SubmitJob(draft), Job)
    answer(
        as_json,
        {"id": job.id, "job": job},
        f"Proposed {job.name} ({mode_of(job)}).",
        f"At the other sites, run: fedjury approve DIR --job {job.id.hex()[:16]}",
        "Once all have, each sees the result with: fedjury stats DIR",
    )


def _pool(home: Home, selector: str) -> tuple[Job, Pool]:
    with open_records(home) as (store, registry):
        entries = matching(jobs_of(registry, home.membership().name), store.job, selector)
        jobs = [
            job for entry in entries if (job := store.job(entry.id)) and job.workload.statistics
        ]
        if not jobs:
            raise FedjuryError(
                "no statistics were pooled; propose that: fedjury stats DIR JOB.toml"
            )
        job, total = jobs[-1], store.item(jobs[-1].id, "statistics", tuple[int, ...])
    if not total:
        why = "has no result here yet" if total is None else "had too few sites' counts to open"
        raise FedjuryError(f"job {short(job.id)} {why}; see `fedjury status` and the daemon's log")
    try:
        settings = msgspec.convert(job.workload.settings, ClassifierSettings)
    except msgspec.ValidationError as error:
        raise FedjuryError(f"job {short(job.id)} has malformed settings: {error}") from None
    return job, Pool(settings, np.array(total), len(cohort(job)), job.privacy_cost)
