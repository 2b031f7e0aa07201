"""A job in words, for those who submit it or consent to it."""

import json

from fedjury.node.cli.disclosure import disclosure, verdict
from fedjury.node.cli.output import say, show_table
from fedjury.node.config.home import Home
from fedjury.node.deployment.unmeasured import unmeasured
from fedjury.node.store.account import Terms
from fedjury.protocol.job import Job
from fedjury.protocol.submission import mode_of, tolerance
from fedjury.protocol.work import DataChecked


def show_job(
    job: Job, submitter: str, home: Home, terms: Terms, size: DataChecked | None = None
) -> None:
    workload, rules = job.workload, job.rules
    data = home.config().data.get(workload.data, "")
    say(f"Job {job.name}, from {submitter}")
    facts = {
        "id": job.id.hex(),
        "reason": job.reason,
        "follows": job.parent.hex() if job.parent else "",
        "privacy": mode_of(job),
        "workload": f"{workload.name}, with a model of {job.model_bytes:,} bytes",
        "data": f"{workload.data}, which here is {data or 'not set in node.toml'}",
        "rounds": f"{job.rounds}, and one that only tests"
        if job.rounds
        else "one, which only tests",
        "settings": _settings(workload.settings),
        "rules": "; ".join(
            f"{kind} by {rule.name} {rule.version} {_settings(rule.params)}".strip()
            for kind in rules.__struct_fields__
            for rule in [getattr(rules, kind)]
        ),
    }
    if workload.statistics:
        facts |= {"workload": f"{workload.name}, statistics only", "rounds": "", "rules": ""}
    for label, fact in facts.items():
        if fact:
            say(f"  {label:9} {fact}")
    show_table(
        "",
        ("site", "roles"),
        ((participant.member, ", ".join(participant.roles)) for participant in job.roster),
    )
    membership = home.membership()
    for line in disclosure(job, membership.name, home.config().policy, terms, size):
        say(line)
    if not workload.statistics:
        say("What the job will not measure (`fedjury evaluate` gives a site its own figures):")
        for clause in unmeasured(job):
            say(f"  - {clause[0].upper()}{clause[1:]}.")
        say(tolerance(job, membership.host_name))
    if refusal := verdict(terms):
        say(refusal)


def _settings(settings: dict[str, object]) -> str:
    given = {name: value for name, value in settings.items() if value not in ("", [], (), {})}
    return ", ".join(f"{name} = {_value(value)}" for name, value in given.items())


def _value(value: object) -> str:
    if isinstance(value, list | tuple) and len(value) > 12:
        return f"[{len(value)} values]"  # --json has them all.
    text = json.dumps(value, ensure_ascii=False, default=repr)
    return text if len(text) <= 200 else f"{text[:200]}…"
