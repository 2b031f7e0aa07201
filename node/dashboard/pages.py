"""Fills the templates from a site's records. One thread owns a Pages, as it owns the Store."""

import shlex
import time
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from typing import Any

import jinja2
from markupsafe import Markup

from fedjury.node.config.home import Home
from fedjury.node.dashboard import assets, charts, entries, wording
from fedjury.node.dashboard.classes import Classes
from fedjury.node.dashboard.snapshot import JobSnapshot, Snapshot
from fedjury.node.dashboard.timeline import RoundSpan, SiteActivity, Timeline
from fedjury.node.deployment.deployments import Deployments
from fedjury.node.deployment.pooled import class_counts, noise, pooled_headline
from fedjury.node.deployment.runs import compare_runs
from fedjury.node.deployment.unmeasured import why_not_pooled
from fedjury.node.runtime.text import listed, printable
from fedjury.node.store.database import Outcome, Store
from fedjury.node.store.history import final_figures
from fedjury.protocol.submission import mode_of
from fedjury.roles.deployment.findings import Benefit

LEDGER_PAGE = 50
REPORT_ENTRIES = 300
REPORT_ROWS = 1000
"""A report spells out the latest rounds that fit in so many rows, of one site each."""


@dataclass(frozen=True)
class Incident:
    site: str
    role: str
    span: RoundSpan


class Pages:
    def __init__(self, home: Home, store: Store) -> None:
        self._home = home
        self._store = store
        self._timelines: dict[str, Timeline] = {}

    def page(self, snapshot: Snapshot, job: JobSnapshot | None, view: str, at: int | None) -> str:
        """`at` picks a model by its round, or a page of the ledger by its last entry."""
        variables = self._variables(snapshot, job)
        timeline = variables.get("timeline")
        if view == "ledger":
            last = min(at or snapshot.entries, snapshot.entries)
            variables["rows"] = entries.window(
                self._home.mirror, last, LEDGER_PAGE, _names(snapshot)
            )
            variables["page_size"] = LEDGER_PAGE
        elif view == "job-ledger" and job:
            variables |= self._entries_of(snapshot, job)
        elif view == "jobs":
            states = [(j.job, "failed" if j.failed else j.state) for j in snapshot.jobs if j.job]
            variables["runs"] = compare_runs(self._store, states)
        elif view == "lineage" and timeline and timeline.rounds:
            latest = len(timeline.trained) or 1
            variables["outcomes"] = self._outcomes(
                timeline, [min(at or latest, len(timeline.rounds))]
            )
        if job:
            variables |= self._own_findings(job)
        template, folder = _templates().get_template("live.html"), self._home.folder.absolute()
        return template.render(variables, view=view, live=True, folder=shlex.quote(str(folder)))

    def report(
        self, snapshot: Snapshot, job: JobSnapshot, note: str = "", local: bool = False
    ) -> str:
        """Only a `local` one, which is not for others, has what this site has found for itself."""
        variables = self._variables(snapshot, job)
        if timeline := variables["timeline"]:
            fitting = max(2, REPORT_ROWS // len(job.job_entry.roles))
            variables["outcomes"] = self._outcomes(
                timeline, (r.number for r in timeline.rounds[-fitting:])
            )
        variables |= self._entries_of(snapshot, job) | {"note": note, "local": local}
        variables |= self._own_findings(job) | {"folder": "DIR"} if local else {"deployment": None}
        template = _templates().get_template("report.html")
        return template.render(
            variables, live=False, written=time.time(), policy=assets.report_policy()
        )

    def _own_findings(self, job: JobSnapshot) -> dict[str, Any]:
        """They rest on this site's exact figures."""
        deployments = Deployments(self._store)
        return {
            "deployment": deployments.of(job.job_entry.id),
            "in_use": deployments.current(job.name),
            "benefit": self._store.item(job.job_entry.id, "benefit", Benefit),
        }

    def _entries_of(self, snapshot: Snapshot, job: JobSnapshot) -> dict[str, Any]:
        mirror, names = self._home.mirror, _names(snapshot)
        rows, count = entries.of_job(mirror, job.job_entry.id, REPORT_ENTRIES, names)
        return {"rows": rows, "row_count": count}

    def _variables(self, snapshot: Snapshot, job: JobSnapshot | None) -> dict[str, Any]:
        variables: dict[str, Any] = {"site": snapshot, "job": job, "outcomes": {}}
        if job is None:
            return variables
        timeline = self._timeline(job)
        figures = final_figures(self._store, job.job_entry.id)
        classes = (
            Classes(figures, noise(job.job)) if figures and figures.classes and job.job else None
        )
        pooled = pooled_headline(self._store, job.job) if job.job else None
        counts = class_counts(timeline.verdict, figures) if timeline else ()
        headline = wording.headline(job, timeline, wording.ByClass(counts, classes, pooled))
        variables |= {"timeline": timeline, "headline": headline, "counts": counts}
        if timeline:
            variables |= {
                "metrics": timeline.job.workload.metrics,
                "trainers": _ranked(timeline.trainers.values()),
                "testers": _ranked(timeline.testers.values()),
                "incidents": _incidents(timeline),
                "faults": self._store.faults(job.job_entry.id)[::-1],
                "classes": classes,
                "figures": figures,
                "pooled": pooled,
                "why_not_pooled": why_not_pooled(timeline.job),
            }
        return variables

    def _timeline(self, job: JobSnapshot) -> Timeline | None:
        if job.job is None:
            return None
        if job.id not in self._timelines:
            self._timelines[job.id] = Timeline(job.job, job.job_entry)
        self._timelines[job.id].catch_up(self._store, job.rounds_done)
        return self._timelines[job.id]

    def _outcomes(self, timeline: Timeline, rounds: Iterable[int]) -> dict[int, Outcome | None]:
        return {number: self._store.outcome(timeline.job_entry.id, number) for number in rounds}


def _names(snapshot: Snapshot) -> dict[bytes, str]:
    return {job.job_entry.id: job.job.name for job in snapshot.jobs if job.job}


def _ranked(activities: Iterable[SiteActivity]) -> list[SiteActivity]:
    """Best first; those without a score last."""
    return sorted(activities, key=lambda c: (0, -mean.value) if (mean := c.mean) else (1, 0))


def _incidents(timeline: Timeline) -> list[Incident]:
    """Latest first."""
    incidents = [
        Incident(activity.site, role, span)
        for role, activities in (("trainer", timeline.trainers), ("tester", timeline.testers))
        for activity in activities.values()
        for span in activity.spans
        if span.status == "out"
    ]
    return sorted(incidents, key=lambda incident: (-incident.span.last, incident.span.first))


def _shown(value: object) -> object:
    """Escaping stops markup. This stops the control characters that hide or reorder text."""
    is_plain = isinstance(value, str) and not isinstance(value, Markup)
    return printable(str(value)) if is_plain else value


@cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.FunctionLoader(assets.text),
        autoescape=True,
        finalize=_shown,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.globals |= {"wording": wording, "charts": charts, "asset": _asset, "mode_of": mode_of}
    templates.globals["listed"] = listed
    return templates


def _asset(name: str) -> Markup:
    return Markup(assets.text(name))
