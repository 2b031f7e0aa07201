"""`fedjury compare` and `evaluate`: what a model does for this site's own patients."""

import io
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedjury.node.admin.job_selection import short
from fedjury.node.admin.model_selection import choose
from fedjury.node.cli.models import Force, Positive, Threshold, check_target, usable
from fedjury.node.cli.options import Folder, ModelSelector
from fedjury.node.cli.output import AsJson, say, show_json, show_table
from fedjury.node.config.home import Home
from fedjury.node.deployment.deployments import retuned
from fedjury.node.store.database import Store
from fedjury.protocol.errors import FedjuryError
from fedjury.roles.deployment.headline import is_classifier
from fedjury.roles.storage import files

if TYPE_CHECKING:
    from fedjury.roles.deployment.evaluate import Group

NAMES = {
    "ppv": "positive predictive value",
    "npv": "negative predictive value",
    "auc": "ROC AUC",
    "error": "mean absolute error",
    "rmse": "root mean squared error",
    "bias": "bias (predicted less true)",
    "r2": "R²",
    "events": "share with the event",
}
UNMEASURED = {
    "sensitivity": "no patient is positive",
    "specificity": "no patient is negative",
    "ppv": "none is called positive",
    "npv": "none is called negative",
    "auc": "it needs both kinds of patient",
    "concordance": "it needs ten patients and five events",
    "r2": "it needs patients who differ",
}


def compare(folder: Folder, job: ModelSelector = "", as_json: AsJson = False) -> None:
    home = Home(folder)
    choice = choose(home, job, even_declined=True)
    choice.check_intact(home)
    if choice.deployment is None:
        raise FedjuryError("that job has not finished at this site; let its daemon finish it")
    from fedjury.roles.deployment import compare as comparing  # Imports torch: slow.

    found = comparing.compare(home.worker_setup(), choice.job, choice.model)
    with closing(Store(home.store)) as store:
        store.save_item(choice.job.id, "benefit", found)
    if as_json:
        show_json({"job": choice.job.id, "comparison": found, "conclusion": found.conclusion})
        return
    gains = {n: f"{g.value:+.3f} ({g.low:+.3f} to {g.high:+.3f})" for n, g in found.gains.items()}
    rows = [
        (str(name), f"{value:.3f}", gains.get(name, "")) for name, value in found.figures.items()
    ]
    rows.append(("the same answer for all", f"{found.common_answer:.3f}", ""))
    header = ("model", found.metric, "gain over own (95% interval)")
    show_table(
        f"Job {short(choice.job.id)}, on {found.patients:,} of this site's patients", header, rows
    )
    if found.cross_validated:
        say(
            "Too few are held out, so this is cross-validated. That favours the shared and adapted "
            "models, which trained on most of these patients."
        )
    say(found.conclusion)
    say(f"{found.proposal}: fedjury deploy {folder} --job {short(choice.job.id)}{found.option}")


def evaluate(
    folder: Folder,
    data: Annotated[
        Path | None, typer.Argument(help="Labelled examples. [default: the held-out patients]")
    ] = None,
    positive: Positive = "",
    threshold: Threshold = None,
    by: Annotated[
        str, typer.Option(metavar="COLUMN", help="Also by group, as in sex or age:50,65.")
    ] = "",
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE.png", help="Draw ROC and calibration curves.")
    ] = None,
    job: ModelSelector = "",
    force: Force = False,
    as_json: AsJson = False,
) -> None:
    home = Home(folder)
    choice = usable(home, job, even_declined=True)
    spec = choice.job.workload
    tuning = retuned(choice.tuning, spec, positive, threshold)
    if is_classifier(spec) and not tuning.positive:
        raise FedjuryError(
            f"name the class to find with --positive: {', '.join(spec.classes[:20])}"
        )
    if plot:
        check_target(plot, force)
        if not (tuning.positive or spec.name == "multilabel") or plot.suffix.lower() != ".png":
            raise FedjuryError("--plot draws a classifier's curves, into a file that ends in .png")
    from fedjury.roles.deployment import evaluate as evaluating  # Imports torch: slow.

    groups = evaluating.evaluate(home.worker_setup(), choice.job, choice.model, tuning, data, by)
    if plot:
        files.write(plot.absolute(), [_curves(groups)])
    if as_json:
        show_json({"job": choice.job.id, "model": choice.model, "tuning": tuning, "groups": groups})
        return
    say(f"Model {short(choice.model)}{tuning.described}, on {data or 'the held-out patients'}.")
    if seen := groups[0].trained_on:
        say(f"It has trained on {seen:,} of these examples, so the figures flatter it.")
    for group in groups:
        rows = [
            (NAMES.get(name, name), f"{f.value:.3f}", f"{f.low:.3f} to {f.high:.3f}", f.examples)
            if f
            else (NAMES.get(name, name), "-", UNMEASURED.get(name, "it needs two patients"), 0)
            for name, f in group.figures.items()
        ]
        header = ("figure", "value", "95% interval", "examples")
        show_table(f"{group.name}: {group.patients:,} patients", header, rows)


def _curves(groups: "list[Group]") -> bytes:
    from matplotlib.figure import Figure  # Slow to import.

    figure = Figure((10, 5), layout="constrained")
    roc, calibration = figure.subplots(1, 2)
    roc.set(title="ROC", xlabel="1 - specificity", ylabel="sensitivity")
    calibration.set(
        title="Calibration", xlabel="predicted probability", ylabel="share of positives"
    )
    for number, group in enumerate(groups):
        shares, colour = [share for _, share in group.calibration], f"C{number}"
        roc.plot([x for x, _ in group.roc], [y for _, y in group.roc], color=colour)
        predicted = [mean for mean, _ in group.calibration]
        label = f"{group.name} ({group.patients:,})".replace("$", r"\$")
        calibration.plot(predicted, [s.value for s in shares], "o-", color=colour, label=label)
        lows, highs = [s.low for s in shares], [s.high for s in shares]
        calibration.vlines(predicted, lows, highs, colour, alpha=0.3)
    for axes in (roc, calibration):
        axes.plot([0, 1], [0, 1], ":", color="grey")
    figure.legend(loc="outside right upper", title="patients")
    figure.savefig(image := io.BytesIO(), format="png")
    return image.getvalue()
