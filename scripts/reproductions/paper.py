"""Both experiments of "Crowdsourcing-based Model Testing in Federated Learning", on CIFAR-100.

python -m fedjury.scripts.reproductions.paper CIFAR_FOLDER --out paper
"""

import logging
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from statistics import mean, stdev
from typing import Annotated

import typer

from fedjury.node.cli.output import say, show_table
from fedjury.node.cli.simulation_output import show_comparison
from fedjury.node.simulation.plots import MEASURES, draw_similarity
from fedjury.node.simulation.replay import (
    first_divergence,
    judge_named,
    only_tasks,
    replay,
    without_lies,
)
from fedjury.node.simulation.summary import RoundSummary, Summary, summarise
from fedjury.node.simulation.trace import Trace
from fedjury.protocol.errors import FedjuryError
from fedjury.scripts.reproductions.paper_runs import Setting, decode_images, played

DEPARTURES = (
    "sizes drawn with concentration 12, which gives the deviation that the paper states;",
    "every judge is a replay of one run, in which no update is held out;",
    "in experiment 2, recruitment ignores scores, and the liars sit in every exploiting round;",
    "there, ours also sees its probes, each update alone, and the loss, on which nobody lies.",
)


def variants(trace: Trace) -> Iterator[tuple[str, Trace]]:
    """The same reports under each judge. The paper's judges get only the paper's tasks."""
    narrow = only_tasks(trace, ("global", "loo"))
    yield "ours", replay(trace, judge_named("jury"))
    yield "no CA", replay(narrow, judge_named("none"))
    yield "published CA", replay(narrow, judge_named("published"))
    # The paper's threshold leaves hardly anyone in, so its method also gets a kinder one.
    kinder = judge_named({"name": "published", "threshold": 0})
    yield "published CA, threshold 0", replay(narrow, kinder)
    if trace.header.planted:
        yield "ours, no liars", replay(without_lies(trace), judge_named("jury"))
        yield "no CA, no liars", replay(without_lies(narrow), judge_named("none"))


def _figures(rounds: Sequence[RoundSummary], metric: str, measure: str) -> list[float]:
    found = (getattr(round.similarity.get(metric), measure, None) for round in rounds)
    return [value for value in found if value is not None]


def _mean(rounds: Sequence[RoundSummary], metric: str, measure: str) -> str:
    known = _figures(rounds, metric, measure)
    if not known:
        return "-"
    gaps = f" ({len(known)} rounds)" if len(known) < len(rounds) else ""
    return f"{mean(known):.{5 if measure == 'cosine' else 3}f}{gaps}"


def show(experiment: int, trace: Trace, summaries: Mapping[str, Summary], exploring: int) -> None:
    late = slice(exploring, trace.header.job.rounds)
    exploiting = {label: summary.rounds[late] for label, summary in summaries.items()}
    testers = [round.testers for round in exploiting["ours"]]
    show_table(
        f"Experiment {experiment}: pooled against the full test set, "
        f"as means over {len(testers)} rounds of exploitation",
        ("judge", "metric", *MEASURES.values()),
        (
            (label, metric, *(_mean(rounds, metric, measure) for measure in MEASURES))
            for metric in ("accuracy", "loss")
            for label, rounds in exploiting.items()
        ),
    )
    show_comparison([summary for label, summary in summaries.items() if "no liars" not in label])
    sizes = {n: r[0].examples for p in trace.rounds for n, r in p.evidence.reports.items()}
    say(
        f"Testers hold {mean(sizes.values()):.1f} examples, with a deviation of "
        f"{stdev(sizes.values()):.1f}; {min(testers)} to {max(testers)} were recruited. "
        f"Final accuracy: {summaries['ours'].final_holdout:.1%}"
    )
    for metric in ("accuracy", "loss") if trace.header.planted else ():
        ours, fair, plain = (
            _mean(exploiting[label], metric, "pearson")
            for label in ("ours", "ours, no liars", "no CA, no liars")
        )
        say(f"Pearson on {metric}: ours {ours}; with no liars {fair}, or {plain} plainly pooled.")


def reproduce(folder: Path, setting: Setting, only: int = 0) -> None:
    """Raises FedjuryError."""
    setting.out.mkdir(parents=True, exist_ok=True)
    decode_images(folder, setting)
    for experiment, (exploring, _) in enumerate(setting.lengths, start=1):
        if only not in (0, experiment):
            continue
        trace = played(setting, experiment)
        judged = dict(variants(trace))
        summaries = {label: summarise(variant) for label, variant in judged.items()}
        draw_similarity(setting.out / f"figure-{experiment + 1}.png", summaries, exploring)
        show(experiment, trace, summaries, exploring)
        for label, variant in judged.items():
            if round := first_divergence(trace, variant):
                say(f"From round {round} on, {label} would have averaged with other weights.")
    say("Unlike the paper:")
    for departure in DEPARTURES:
        say(f"  {departure}")
    say(f"The figures are in {setting.out}")


def main(
    folder: Annotated[Path, typer.Argument(help="CIFAR-100, as train/CLASS and test/CLASS.")],
    out: Annotated[Path, typer.Option(help="For traces and figures. Finished runs are reused.")],
    seed: Annotated[int, typer.Option(min=0)] = Setting.seed,
    epochs: Annotated[int, typer.Option(min=1, help="The paper has 50.")] = Setting.epochs,
    rounds: Annotated[
        tuple[int, int, int, int],
        typer.Option(min=1, help="Exploring and exploiting rounds, for each experiment."),
    ] = (25, 25, 10, 30),
    only: Annotated[int, typer.Option(min=0, max=2, help="One experiment; 0 for both.")] = 0,
) -> None:
    logging.getLogger("fedjury").setLevel(logging.ERROR)
    try:
        reproduce(folder, Setting(out, seed, epochs, lengths=(rounds[:2], rounds[2:])), only)
    except FedjuryError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    typer.run(main)
