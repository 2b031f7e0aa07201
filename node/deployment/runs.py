"""A site's jobs side by side: what each changed, and what came of it."""

import json
from collections.abc import Iterable

from fedjury.node.deployment.deployments import Deployments
from fedjury.node.deployment.pooled import Pooled, pooled_headline
from fedjury.node.store.database import Store
from fedjury.protocol.codec import Digest, Value
from fedjury.protocol.evidence import Estimate
from fedjury.protocol.job import Job
from fedjury.protocol.submission import mode_of

LONGEST = 40
"""Characters of a setting that a summary spells out."""


class Run(Value, frozen=True, omit_defaults=False):
    id: Digest
    name: str
    state: str
    quality: dict[str, Estimate]
    """Pooled in its latest round; the first metric only."""
    use: str
    """What this site has done with its model."""
    changes: dict[str, tuple[str, str]]
    """Each setting that differs from the last job of its name, or else its workload: old, new."""
    headline: Pooled | None

    @property
    def result(self) -> str:
        if self.headline and self.headline.constant is not None:
            return f"{self.headline}, against {self.headline.constant:.3f} for a constant answer"
        return str(self.headline or "not measured")

    @property
    def summary(self) -> str:
        return "; ".join(
            name if len(old + new) > LONGEST else f"{name} {old} → {new}"
            for name, (old, new) in self.changes.items()
        )


def compare_runs(store: Store, jobs: Iterable[tuple[Job, str]]) -> list[Run]:
    """Takes each job with its state, oldest first."""
    deployments, runs = Deployments(store), []
    by_name: dict[str, dict[str, str]] = {}
    by_workload: dict[str, dict[str, str]] = {}
    for job, state in jobs:
        if job.workload.statistics:
            continue
        now = _settings(job)
        before = by_name.get(job.name) or by_workload.get(job.workload.name) or now
        by_name[job.name] = by_workload[job.workload.name] = now
        pairs = {name: (before.get(name, "none"), now.get(name, "none")) for name in before | now}
        last, deployment = store.last_outcome(job.id), deployments.of(job.id)
        quality, first = last.verdict.quality if last else {}, job.workload.metrics[:1]
        runs.append(
            Run(
                job.id,
                job.name,
                state,
                {metric.name: quality[metric.name] for metric in first if metric.name in quality},
                deployments.use_of(deployment) if deployment else "",
                {name: (old, new) for name, (old, new) in pairs.items() if old != new},
                pooled_headline(store, job),
            )
        )
    return runs


def _settings(job: Job) -> dict[str, str]:
    rules = {kind: getattr(job.rules, kind) for kind in job.rules.__struct_fields__}
    plain = {name: getattr(job, name) for name in ("rounds", "seed", "testing", "patience")}
    settings = (
        job.workload.settings
        | plain
        | {
            "workload": job.workload.name,
            "data": job.workload.data,
            "privacy": mode_of(job),
            "sites": [site.member for site in job.roster],
            "starting model": job.model.hex(),
            **{kind: [rule.name, rule.version, rule.params] for kind, rule in rules.items()},
        }
    )
    return {
        name: value if isinstance(value, str) else json.dumps(value, sort_keys=True, default=repr)
        for name, value in settings.items()
    }
