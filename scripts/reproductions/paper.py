"""Both experiments of "Crowdsourcing-based Model Testing in Federated Learning", on CIFAR-100.

python -m fedjury.scripts.reproductions.paper CIFAR_FOLDER --out paper
"""

import logging
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from statistics import mean, stdev
from typing import Annotated

import typer

from fedjury.node.cli.output import say, show_table
from fedjury.node.simulation import tables
from fedjury.node.simulation.plots import MEASURES, draw_likeness
from fedjury.node.simulation.replay import judge_named, only_tasks, parting, replay, without_lies
from fedjury.node.simulation.summary import Summary, summarise
from fedjury.node.simulation.trace import Trace
from fedjury.protocol.errors import FedjuryError
from fedjury.scripts.reproductions.paper_runs import Setting, decode_images, played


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
        yield "no liars", replay(without_lies(narrow), judge_named("none"))


def _row(label: str, summary: Summary, metric: str, exploring: int) -> list[object]:
    rounds = summary.rounds[exploring:-1]
    cells: list[object] = [label, metric]
    for measure in MEASURES:
        found = [getattr(round.likeness.get(metric), measure, None) for round in rounds]
        known = [value for value in found if value is not None]
        cells.append(f"{mean(known):.{5 if measure == 'cosine' else 3}f}" if known else "-")
    return [*cells, f"{sum(metric in round.likeness for round in rounds)} of {len(rounds)}"]


def show(experiment: int, trace: Trace, summaries: Mapping[str, Summary], exploring: int) -> None:
    show_table(
        f"Experiment {experiment}: pooled against the full test set, as means while exploiting",
        ("judge", "metric", *MEASURES.values(), "rounds with a figure"),
        (
            _row(label, summary, metric, exploring)
            for metric in ("accuracy", "loss")
            for label, summary in summaries.items()
        ),
    )
    tables.show_comparison(list(summaries.values())[:4], [None] * 4)
    sizes = {n: r[0].examples for p in trace.rounds for n, r in p.evidence.reports.items()}
    testers = [len(played.evidence.reports) for played in trace.rounds[exploring:-1]]
    say(
        f"Testers hold {mean(sizes.values()):.1f} examples, with a deviation of "
        f"{stdev(sizes.values()):.1f}; {min(testers)} to {max(testers)} were recruited. "
        f"Final accuracy: {summaries['ours'].final_holdout:.1%}"
    )


def reproduce(folder: Path, setting: Setting) -> None:
    """Raises FedjuryError."""
    setting.out.mkdir(parents=True, exist_ok=True)
    decode_images(folder, setting)
    for experiment, (exploring, _) in enumerate(setting.lengths, start=1):
        trace = played(setting, experiment)
        judged = dict(variants(trace))
        summaries = {label: summarise(variant) for label, variant in judged.items()}
        draw_likeness(setting.out / f"figure-{experiment + 1}.png", summaries, exploring)
        show(experiment, trace, summaries, exploring)
        for label, variant in judged.items():
            if round := parting(trace, variant):
                say(f"From round {round} on, {label} would have averaged with other weights.")
    say(f"Local epochs: {setting.epochs}, where the paper has 50. The figures are in {setting.out}")


def main(
    folder: Annotated[Path, typer.Argument(help="CIFAR-100, as train/CLASS and test/CLASS.")],
    out: Annotated[Path, typer.Option(help="For traces and figures. Finished runs are reused.")],
    seed: Annotated[int, typer.Option(min=0)] = Setting.seed,
    epochs: Annotated[int, typer.Option(min=1, help="The paper has 50.")] = Setting.epochs,
) -> None:
    logging.getLogger("fedjury").setLevel(logging.ERROR)
    try:
        reproduce(folder, Setting(out, seed, epochs))
    except FedjuryError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    typer.run(main)
