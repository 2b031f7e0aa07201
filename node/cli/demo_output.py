"""The demo's result, for people and for programs."""

from statistics import fmean
from typing import Any

from fedjury.node.admin.job_selection import short
from fedjury.node.cli.output import say, show_table
from fedjury.node.demo.federation import Result
from fedjury.node.demo.plan import Plan
from fedjury.node.runtime.text import listed
from fedjury.node.store.history import JobHistory, RoundHistory
from fedjury.protocol.privacy.accounting import epsilon_of
from fedjury.protocol.submission import mode_of


def as_document(plan: Plan, result: Result) -> dict[str, Any]:
    history = result.history
    return {
        "job": history.job.id,
        "privacy": history.job.privacy,
        "epsilon": round(epsilon_of(history.job.privacy_cost), 3) or None,
        "out": str(plan.out),
        "report": str(plan.report),
        "rounds": [_round(round) for round in history.rounds],
        "final_test": _round(history.final_test) if history.final_test else None,
        "figures": history.final_figures,
        "planted": plan.planted,
        "holdout_accuracy": result.holdout_accuracy,
        "holdout_examples": result.holdout_examples,
    }


def _round(round: RoundHistory) -> dict[str, Any]:
    verdict = round.verdict
    return {
        "round": round.round,
        "aggregator": round.aggregator,
        "accuracy": round.accuracy,
        "quality": round.quality,
        "model": round.record.model,
        "excluded_testers": sorted(verdict.excluded_testers),
        "held_out_trainers": sorted(verdict.held_out_trainers),
        "unused_updates": verdict.unused_updates,
        "reasons": {"testers": verdict.excluded_testers, "trainers": verdict.held_out_trainers},
        "contributions": {name: c.value for name, c in verdict.contributions.items()},
        "credits": verdict.credits,
        "block": round.commit.entry.block,
        "transaction": round.commit.entry.transaction,
    }


def show(plan: Plan, result: Result) -> None:
    history = result.history
    header = ("round", "aggregator", "accuracy", "95% interval", "excluded", "held out", "unused")
    show_table("Rounds, as the sites measured them", header, map(_row, history.rounds))
    _show_exclusions(history)
    show_table(
        "Contributions: points of accuracy lost without the site, as a mean over the rounds",
        ("site", "planted as", "contribution", "updates used", "credit"),
        (_site(plan, history, name) for name in plan.names),
    )
    show_table(
        "Ledger: each record seals its model's hash, so only the job's sites can read it",
        ("round", "block", "transaction", "witnesses", "model"),
        map(_ledger_row, history.rounds),
    )
    settings = history.job.workload.settings
    if columns := settings.get("columns"):
        patient = settings.get("patient") or "none (name one with --patient)"
        say(f"Input columns: {listed(columns, 30)}. Patient column: {patient}.")
    say(f"Privacy: {mode_of(history.job)}. `fedjury privacy` shows a site's account.")
    say(f"The ledger also holds {len(history.job_entry.provenance)} records of trainers' updates.")
    say(f"All {plan.nodes} sites hold the same models and verdicts. Their homes are in {plan.out}")
    say(f"For charts and the evidence, open {plan.report}")
    say(
        f"Accuracy on {result.holdout_examples} examples that no site held: "
        f"{result.holdout_accuracy:.1%}"
    )


def _row(round: RoundHistory) -> tuple[object, ...]:
    accuracy = round.quality.get("accuracy")
    return (
        round.round,
        round.aggregator,
        f"{accuracy.value:.1%}" if accuracy else "-",
        f"{accuracy.low:.1%} to {accuracy.high:.1%}" if accuracy else "-",
        listed(round.verdict.excluded_testers) or "-",
        listed(round.verdict.held_out_trainers) or "-",
        listed(round.verdict.unused_updates) or "-",
    )


def _ledger_row(round: RoundHistory) -> tuple[object, ...]:
    entry, witnesses = round.commit.entry, len(round.commit.signers)
    return round.round, entry.block, short(entry.transaction), witnesses, short(round.record.model)


def _show_exclusions(history: JobHistory) -> None:
    firsts: dict[tuple[str, str], tuple[int, str]] = {}
    for round in history.rounds:
        for what, reasons in (
            ("report excluded", round.verdict.excluded_testers),
            ("update held out", round.verdict.held_out_trainers),
        ):
            for name, reason in reasons.items():
                firsts.setdefault((name, what), (round.round, reason))
    if firsts:
        rows = ((*who, *why) for who, why in firsts.items())
        show_table("Who was accused, and why", ("site", "what", "first in round", "why"), rows)
    else:
        say("No report was excluded and no update was held out.")
        say()


def _site(plan: Plan, history: JobHistory, name: str) -> tuple[object, ...]:
    verdicts = [round.verdict for round in history.rounds]
    points = [100 * v.contributions[name].value for v in verdicts if name in v.contributions]
    sources = [round.record.sources.get(name) for round in history.rounds]
    if history.final_test:
        verdicts.append(history.final_test.verdict)
    return (
        name,
        next((kind[:-1] for kind, names in plan.planted.items() if name in names), "honest"),
        f"{fmean(points):+.2f}" if points else "-",
        f"{sum(bool(source and source.weight) for source in sources)} of {len(history.rounds)}",
        sum(verdict.credits.get(name, 0) for verdict in verdicts),
    )
