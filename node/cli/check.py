"""`fedjury check`."""

from pathlib import Path
from typing import Annotated

import typer
from msgspec.structs import asdict, replace

from fedjury.node.admin.draft import DEFAULT_RULES, Draft, read_draft
from fedjury.node.admin.job_selection import select_job
from fedjury.node.cli.disclosure import disclosure, verdict
from fedjury.node.cli.options import Folder, JobSelector
from fedjury.node.cli.output import AsJson, say, show_json, show_table
from fedjury.node.config.home import Home
from fedjury.node.store.history import job_history, open_account, open_records
from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.job import Job, WorkloadSpec
from fedjury.protocol.registry import Registry
from fedjury.protocol.rules import resolve
from fedjury.protocol.work import DataChecked, Prepared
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
    name = home.membership().name
    source = read_draft(job_file) if job_file else _submitted(home, job)
    if isinstance(source, Draft):
        spec, weights = _drafted(home, source), Path(source.weights) if source.weights else None
    else:
        spec, weights = source.workload, None
    if spec.statistics:
        raise FedjuryError(
            "that job only pools statistics; see `fedjury approve --show` or `stats`"
        )
    from fedjury.roles import check as checking  # Imports torch: slow.

    job_id = b"" if isinstance(source, Draft) else source.id
    found = checking.check(home.worker_setup(), spec, weights, source.privacy_cost, job_id)
    with open_account(home) as account:
        if isinstance(source, Draft):
            source = _as_job(home, source, found.workload or spec, account.registry)
        terms = account.terms(source)
    if as_json:
        show_json(asdict(found) | {"terms": terms})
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
    size = DataChecked(found.train_patients, found.parameters)
    for line in disclosure(source, name, account.policy, terms, size):
        say(line)
    if refusal := verdict(terms):
        say(refusal)
    elif found.unsubmittable:
        say(f"This site could run the job, but not submit it: {found.unsubmittable}.")
    elif job_file:
        say(
            "This site could submit the job. What the file leaves open comes from the submitter's "
            "data, so check a job that another site has submitted with --job."
        )
    else:
        say("This site can run the job.")


def _drafted(home: Home, draft: Draft) -> WorkloadSpec:
    plugins.load_rules(map(home.locate_code, home.config().rules))
    for kind in DEFAULT_RULES:
        resolve(kind, draft.rule(kind))
    earlier = _submitted(home, draft.start).workload.settings if draft.start else {}
    return replace(draft.spec, settings=earlier | draft.spec.settings)


def _as_job(home: Home, draft: Draft, spec: WorkloadSpec, registry: Registry) -> Job:
    """As this site would submit it. A site that has yet to join is taken to be like this one."""
    own = home.identity().profile(home.config().advertise)
    members = dict.fromkeys((home.membership().name, *draft.sites), own) | registry.profiles()
    return draft.job(draft.roster(members), Prepared(spec, bytes(32), 0), b"")


def _submitted(home: Home, selector: str) -> Job:
    with open_records(home) as (store, registry):
        job_entry = select_job(registry, store, home.membership().name, selector)
        return job_history(store, job_entry).job
