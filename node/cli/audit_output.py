"""Audits and traces, as people read them."""

import datetime
from collections.abc import Iterable, Sequence
from itertools import groupby

from fedjury.node.audit.findings import Finding, Unchecked
from fedjury.node.audit.jobs import Audit
from fedjury.node.audit.trace import MemberEvidence, MemberTrace, Metrics, Trace, UpdateTrace
from fedjury.node.cli.output import figure, say, show_table
from fedjury.node.runtime.text import listed
from fedjury.protocol.privacy.accounting import DELTA
from fedjury.protocol.work import DataVersion

NONE = "-"
SIGNED = "+.3f"


def short(name: bytes | None) -> str:
    return name.hex()[:12] if name else NONE


def spans(rounds: Iterable[int]) -> str:
    """1, 2, 3, 5 as "1-3, 5"."""
    runs = ([n for _, n in run] for _, run in groupby(enumerate(rounds), lambda x: x[1] - x[0]))
    return ", ".join(f"{r[0]}-{r[-1]}" if len(r) > 1 else f"{r[0]}" for r in runs) or NONE


def version(data: DataVersion) -> str:
    text = f"{short(data.root)}, {data.examples} examples"
    try:
        return f"{text}, read {datetime.datetime.fromtimestamp(data.time, datetime.UTC):%F %R} UTC"
    except (OverflowError, ValueError, OSError):  # The time is the trainer's word.
        return text


def _metrics(metrics: Metrics) -> str:
    return ", ".join(f"{name} {value:.3f}" for name, value in metrics.items()) or NONE


def _first(metrics: Metrics) -> str:
    return f"{metrics.get('accuracy', next(iter(metrics.values()))):.3f}" if metrics else NONE


def show_findings(findings: Sequence[Finding], unchecked: Sequence[Unchecked]) -> None:
    for finding in findings:
        name = finding.name[:12] if len(finding.name) == 64 else finding.name
        artifact = finding.artifact.replace("letter", "message")
        place = [
            f"job {short(finding.job)}" if finding.job else "",
            f"round {finding.round}" if finding.round else "",
            f"{artifact} {name}".strip() + f" by {finding.member}" * bool(finding.member),
        ]
        say(f"{finding.kind.upper()}: {', '.join(filter(None, place))}")
        say(f"    {finding.detail}. Answerable: {listed(finding.answerable, 20)}")
    rounds: dict[tuple[bytes | None, str], list[int]] = {}
    for step in unchecked:
        rounds.setdefault((step.job, step.what), []).extend([step.round] if step.round else [])
    for (job, what), numbers in rounds.items():
        place = [
            f"job {short(job)}" if job else "",
            f"round {spans(sorted(set(numbers)))}" if numbers else "",
        ]
        say(f"NOT CHECKED: {', '.join(filter(None, (*place, what)))}")


def show_audit(audit: Audit) -> None:
    domain = audit.domain
    say(f"Ledger: {audit.entries} entries of registry 0x{domain.registry.hex()}")
    for job in audit.jobs:
        say(f"Job {job.name} ({short(job.id)}), {job.state}, with model {short(job.model)}")
        say(
            f"    Of {job.rounds} rounds, {job.verdicts} verdicts and {job.global_models} global "
            "models were recomputed bit for bit."
        )
        say(
            f"    Checked {job.updates} updates, {job.messages} signed messages and "
            f"{job.provenance} provenance entries."
        )
        for site, released in job.released.items():
            say(
                f"    {site} spent ε = {released.epsilon:.3g} at δ = {DELTA:g} "
                f"(updates: {released.updates}, reports: {released.reports})."
            )
        if job.block_hash:
            say(f"    Its last block is {job.block}: {job.block_hash.hex()}")
    if not audit.jobs:
        say("No job has started here.")
    for note in audit.notes:
        say(f"Note: {note}")
    show_findings(audit.findings, audit.unchecked)
    kinds = [finding.kind for finding in audit.findings]
    counts = [f"{kinds.count(kind)} {kind}" for kind in sorted(set(kinds))]
    counts += [f"{len(audit.unchecked)} not checked"] * bool(audit.unchecked)
    say("The audit passed." if audit.passed else f"The audit failed: {', '.join(counts)}.")


def show_trace(trace: Trace, again: str) -> None:
    """`again` is the command that was given."""
    what = f"{trace.trainer}'s update in" if trace.trainer else "the global model of"
    place = f"{what} round {trace.round}" if trace.round else "the starting model"
    say(f"Model {trace.model.hex()}")
    say(f"is {place} of job {trace.name} ({short(trace.job)}).")
    if trace.round:
        say(f"It builds on {short(trace.base)}, and the job started from {short(trace.start)}.")
    if trace.unverifiable:
        say(f"The ledger cannot vouch for its site-local tensors: {listed(trace.unverifiable)}.")
    for name, x in trace.quality.items() if not trace.trainer else ():
        say(f"The sites measured its {name} as {x.value:.3f} ({x.low:.3f} to {x.high:.3f}).")
    say()
    if trace.evidence:
        member = next(m for m in trace.members if m.member == trace.evidence.member)
        _show_member(trace.evidence, member)
    else:
        _show_round(trace)
        _show_members(trace.members, again)
    show_findings(trace.findings, trace.unchecked)


def _show_round(trace: Trace) -> None:
    if trace.updates:
        show_table(
            f"Updates of round {trace.round}",
            ("trainer", "update", "weight", "share", "data version", "provenance"),
            (
                (
                    update.trainer,
                    short(update.model),
                    update.weight,
                    f"{update.share:.1%}",
                    f"{short(update.data.root)} ({update.data.examples})",
                    short(update.provenance.hash) if update.provenance else NONE,
                )
                for update in trace.updates
            ),
        )
        show_table(
            "Local epochs, as each trainer measured them",
            ("trainer", "epoch", "model", "metrics"),
            (
                (update.trainer, number, short(epoch.model), _metrics(epoch.metrics))
                for update in trace.updates
                for number, epoch in enumerate(update.epochs, 1)
            ),
        )
    if trace.testers:
        show_table(
            "Testers",
            ("tester", "report", "agreement", "excluded because"),
            (
                (t.tester, short(t.report), figure(t.agreement, SIGNED), t.excluded or NONE)
                for t in trace.testers
            ),
        )
    for update in trace.updates:
        if update.held_out is not None:
            say(f"Held out: {update.trainer}: {update.held_out}")
    for name, made in trace.transactions.items():
        witnesses = f", witnessed by {listed(made.witnesses)}" if made.witnesses else ""
        say(f"{name.capitalize()}: block {made.block}, by {made.author}{witnesses}")
        say(f"    transaction {made.hash.hex()}")
    say()


def _show_members(members: Sequence[MemberTrace], again: str) -> None:
    header = ("member", "registry count", "in this model", "held out", "excluded", "contribution")
    rows = []
    for m in members:
        lists = map(spans, (m.used, m.held_out, m.excluded))
        rows.append((m.member, m.count, *lists, figure(m.contribution, SIGNED)))
    show_table("Members, over the whole job", header, rows)
    for member in sorted(members, key=lambda m: (-len(m.held_out), -len(m.excluded))):
        faults = {"update was held out": member.held_out, "report was excluded": member.excluded}
        for what, rounds in faults.items():
            if rounds:
                say(f"{member.member}'s {what} in round {spans(rounds)}.")
    say(f"For a member's registry list and the evidence: {again} --member NAME")


def _show_member(evidence: MemberEvidence, member: MemberTrace) -> None:
    show_table(
        f"{member.member}'s list in the registry: {member.count} entries",
        ("index", "job", "round", "data version", "model", "transaction"),
        (
            (
                item.index,
                short(item.job),
                item.round,
                short(item.data.root) if item.data else "sealed",
                short(item.model) if item.model else "sealed",
                short(item.transaction.hash),
            )
            for item in member.registry
        ),
    )
    for data, updates in groupby(evidence.updates, lambda update: update.data):
        say(f"Data in round {spans(update.round for update in updates)}: {version(data)}")
    say(f"Its updates that are in this model: round {spans(member.used)}")
    say()
    if evidence.updates:
        show_table(
            "Its updates, each tested alone beside the median of the others",
            ("round", "update", "weight", "alone", "others", "contribution"),
            (
                (
                    update.round,
                    short(update.model),
                    "held out" if update.held_out is not None else update.weight,
                    _first(update.alone),
                    _first(update.others_alone),
                    figure(update.contribution.value, SIGNED) if update.contribution else NONE,
                )
                for update in evidence.updates
            ),
        )
    if first := next((u for u in evidence.updates if u.held_out is not None), None):
        _show_evidence(first)
    for report in evidence.reports:
        if report.excluded:
            say(f"Report {short(report.report)} of round {report.round}: {report.excluded}")


def _show_evidence(update: UpdateTrace) -> None:
    say(f"First held out in round {update.round}: {update.held_out}")
    say(f"    the update {update.model.hex()}")
    say(f"    signed by {update.trainer} in message {short(update.message_id)}")
    if update.provenance:
        say(f"    entered in transaction {update.provenance.hash.hex()}")
    say(f"    kept by {listed(update.keepers)}")
    say()
    if update.tester_results:
        title, rows = "What each tester signed of that update alone", []
        for t in update.tester_results:
            tester = t.tester + " (excluded)" * t.excluded
            rows.append((tester, short(t.report), t.examples, _metrics(t.metrics)))
        show_table(title, ("tester", "report", "examples", "metrics"), rows)
