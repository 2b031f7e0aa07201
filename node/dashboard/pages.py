"""Fills the templates from a site's records. One thread owns a Pages, as it owns the Store."""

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
from fedjury.node.dashboard.course import Conduct, Course, Spell
from fedjury.node.dashboard.snapshot import JobSnapshot, Snapshot
from fedjury.node.deployment.deployments import Deployments
from fedjury.node.runtime.text import printable
from fedjury.node.store.database import Outcome, Store
from fedjury.node.store.history import final_figures

LEDGER_PAGE = 50
REPORT_ENTRIES = 300
REPORT_ROWS = 1000
"""A report spells out the latest rounds that fit in so many rows, of one site each."""


@dataclass(frozen=True)
class Incident:
    site: str
    role: str
    spell: Spell


class Pages:
    def __init__(self, home: Home, store: Store) -> None:
        self._home = home
        self._store = store
        self._courses: dict[str, Course] = {}

    def page(self, snapshot: Snapshot, job: JobSnapshot | None, view: str, at: int | None) -> str:
        """`at` picks a model by its round, or a page of the ledger by its last entry."""
        facts = self._facts(snapshot, job)
        course = facts.get("course")
        if view == "ledger":
            last = min(at or snapshot.entries, snapshot.entries)
            facts["lines"] = entries.window(self._home.mirror, last, LEDGER_PAGE, _names(snapshot))
            facts["page_size"] = LEDGER_PAGE
        elif view == "lineage" and course and course.rounds:
            latest = len(course.trained) or 1
            facts["outcomes"] = self._outcomes(course, [min(at or latest, len(course.rounds))])
        return _templates().get_template("live.html").render(facts, view=view, live=True)

    def report(self, snapshot: Snapshot, job: JobSnapshot) -> str:
        facts = self._facts(snapshot, job)
        if course := facts["course"]:
            fitting = max(2, REPORT_ROWS // len(job.job_entry.roles))
            facts["outcomes"] = self._outcomes(course, (r.number for r in course.rounds[-fitting:]))
        facts["lines"], facts["line_count"] = entries.of_job(
            self._home.mirror, job.job_entry.id, REPORT_ENTRIES, _names(snapshot)
        )
        template = _templates().get_template("report.html")
        return template.render(
            facts, live=False, written=time.time(), policy=assets.report_policy()
        )

    def _facts(self, snapshot: Snapshot, job: JobSnapshot | None) -> dict[str, Any]:
        facts: dict[str, Any] = {"site": snapshot, "job": job, "outcomes": {}}
        if job is None:
            return facts
        course = self._course(job)
        facts |= {"course": course, "headline": wording.headline(job, course)}
        if course:
            facts |= {
                "metrics": course.job.workload.metrics,
                "trainers": _ranked(course.trainers.values()),
                "testers": _ranked(course.testers.values()),
                "incidents": _incidents(course),
                "faults": self._store.faults(job.job_entry.id)[::-1],
                "classes": self._classes(job),
                "deployment": Deployments(self._store).of(job.job_entry.id),
                "in_use": Deployments(self._store).current(course.job.name),
            }
        return facts

    def _course(self, job: JobSnapshot) -> Course | None:
        if job.job is None:
            return None
        if job.id not in self._courses:
            self._courses[job.id] = Course(job.job, job.job_entry)
        self._courses[job.id].catch_up(self._store, job.rounds_done)
        return self._courses[job.id]

    def _outcomes(self, course: Course, rounds: Iterable[int]) -> dict[int, Outcome | None]:
        return {number: self._store.outcome(course.job_entry.id, number) for number in rounds}

    def _classes(self, job: JobSnapshot) -> Classes | None:
        figures = final_figures(self._store, job.job_entry.id)
        return Classes(figures) if figures else None


def _names(snapshot: Snapshot) -> dict[bytes, str]:
    return {job.job_entry.id: job.job.name for job in snapshot.jobs if job.job}


def _ranked(conducts: Iterable[Conduct]) -> list[Conduct]:
    """Best first; those without a score last."""
    return sorted(conducts, key=lambda c: (0, -mean.value) if (mean := c.mean) else (1, 0))


def _incidents(course: Course) -> list[Incident]:
    """Latest first."""
    incidents = [
        Incident(conduct.site, role, spell)
        for role, conducts in (("trainer", course.trainers), ("tester", course.testers))
        for conduct in conducts.values()
        for spell in conduct.spells
        if spell.standing == "out"
    ]
    return sorted(incidents, key=lambda incident: (-incident.spell.last, incident.spell.first))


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
    templates.globals |= {"say": wording, "charts": charts, "asset": _asset}
    return templates


def _asset(name: str) -> Markup:
    return Markup(assets.text(name))
