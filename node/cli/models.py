"""`fedjury export`, `predict` and `deploy`: using a finished job's model."""

from contextlib import closing
from enum import StrEnum, auto
from pathlib import Path
from typing import Annotated

import typer
from msgspec.structs import replace

from fedjury.node.admin.job_selection import short
from fedjury.node.admin.model_selection import SelectedModel, choose
from fedjury.node.cli.options import Folder, ModelSelector, job_option
from fedjury.node.cli.output import AsJson, answer, figure, say, show_json, show_table
from fedjury.node.config.home import Home
from fedjury.node.deployment.deployments import Deployments, retuned
from fedjury.node.deployment.pooled import class_auc, noise, pooled_headline
from fedjury.node.store.database import Store
from fedjury.node.store.history import final_figures
from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.privacy.figures import Figures
from fedjury.protocol.tuning import Tuning
from fedjury.roles.deployment.findings import Benefit
from fedjury.roles.deployment.rates import Figure, rates
from fedjury.roles.storage import files

Force = Annotated[bool, typer.Option("--force", help="Replace the file if it exists.")]
Positive = Annotated[
    str, typer.Option(metavar="CLASS", help="The class to find, such as a disease.")
]
Threshold = Annotated[
    float | None, typer.Option(metavar="P", help="Answer with it from this probability on.")
]


class Format(StrEnum):
    safetensors = auto()
    onnx = auto()
    transformers = auto()


def check_target(path: Path, force: bool) -> None:
    if path.is_dir():
        raise FedjuryError(f"{path} is a folder; give -o a file's name")
    if path.exists() and not force:
        raise FedjuryError(f"{path} exists; choose another name, or add --force to replace it")


def usable(home: Home, job: str, even_declined: bool = False) -> SelectedModel:
    choice = choose(home, job, even_declined)
    choice.check_intact(home)
    if choice.warning:
        say(f"fedjury: {choice.warning}", stderr=True)
    return choice


def export(
    folder: Folder,
    out: Annotated[Path, typer.Option("--out", "-o", metavar="FILE", help="The file to write.")],
    job: ModelSelector = "",
    kind: Annotated[
        Format, typer.Option("--format", help="For transformers, -o is a new folder.")
    ] = Format.safetensors,
    as_used: Annotated[
        bool | None,
        typer.Option("--as-used/--shared", help="With or without what this site has changed."),
    ] = None,
    force: Force = False,
    as_json: AsJson = False,
) -> None:
    home = Home(folder)
    choice = usable(home, job)
    if as_used is None and choice.tuning.changes_answers:
        raise FedjuryError(
            f"the model in use is the job's{choice.tuning.described}; add --as-used for that, "
            "which tells of this site's patients without noise, or --shared for the plain model"
        )
    tuning = choice.tuning if as_used else Tuning()
    if kind is Format.transformers and out.exists():
        raise FedjuryError(f"{out} exists; give -o the name of a new folder")
    check_target(out, force)
    from fedjury.roles.deployment import export as exporting  # Imports torch: slow.
    from fedjury.roles.deployment import formats

    origin = {
        "name": choice.job.name,
        "round": choice.round,
        "chain_id": choice.domain.chain_id,
        "registry": choice.domain.registry.hex(),
    }
    setup = home.worker_setup()
    chosen = setup, choice.job.id, choice.job.workload, choice.model, out
    if kind is Format.safetensors:
        exporting.export(*chosen, origin, tuning)
    else:
        (formats.to_onnx if kind is Format.onnx else formats.to_transformers)(*chosen, tuning)
    document = {"file": str(out), "job": choice.job.id, "model": choice.model} | origin
    if tuning.rereads_logits and kind is Format.safetensors:
        say("fedjury: to answer as this site does, apply the file's `tuning` metadata", stderr=True)
    what = f"model {short(choice.model)}{tuning.described}, of {choice.job.name}"
    answer(as_json, document, f"Wrote {out}: {what}.")


def predict(
    folder: Folder,
    inputs: Annotated[list[Path], typer.Argument(metavar="INPUT...", help="Files or folders.")],
    out: Annotated[
        Path | None, typer.Option("--out", "-o", metavar="FILE", help="Write the CSV here.")
    ] = None,
    job: ModelSelector = "",
    force: Force = False,
    as_json: AsJson = False,
) -> None:
    home = Home(folder)
    choice = usable(home, job)
    if out and out.suffix.lower() in (".xlsx", ".xls", ".ods", ".parquet"):
        raise FedjuryError(f"predictions are written as CSV; give -o {out.with_suffix('.csv')}")
    if out:
        check_target(out, force)
    from fedjury.roles.deployment import predict as predicting  # Imports torch: slow.

    setup = home.worker_setup()
    rows = predicting.predict(
        setup, choice.job.id, choice.job.workload, choice.model, inputs, choice.tuning
    )
    if out:
        files.write(out.absolute(), [predicting.as_csv(rows).encode("utf-8-sig")])
    if as_json:
        show_json({"job": choice.job.id, "model": choice.model, "predictions": rows})
    elif not out:
        for line in predicting.as_csv(rows).splitlines():
            say(line)
    if problems := [row["problem"] for row in rows if row.get("problem")]:
        raise FedjuryError(f"{len(problems)} of {len(rows)} inputs have no answer: {problems[0]}")


def deploy(
    folder: Folder,
    job: Annotated[str, job_option("Use the model of this finished job.")] = "",
    rollback: Annotated[
        bool, typer.Option("--rollback", help="Return to the model that was in use before.")
    ] = False,
    adapted: Annotated[
        bool, typer.Option("--adapted", help="Use the copy that `fedjury compare` has adapted.")
    ] = False,
    own: Annotated[
        bool, typer.Option("--own", help="Use the model that `fedjury compare` has trained here.")
    ] = False,
    positive: Positive = "",
    threshold: Threshold = None,
    as_json: AsJson = False,
) -> None:
    home = Home(folder)
    choice, tunes = choose(home, job, even_declined=True), bool(positive) or threshold is not None
    if (chosen := choice.deployment) is None:
        raise FedjuryError("that job has not finished at this site; let its daemon finish it")
    if adapted and own:
        raise FedjuryError("give --adapted or --own, not both")
    if rollback and (adapted or own or tunes):
        raise FedjuryError("roll back first, and then adapt that model or set its threshold")
    if tunes and not (job or adapted or own) and chosen.state != "deployed":
        raise FedjuryError(choice.warning)
    with closing(Store(home.store)) as store:
        deployments = Deployments(store)
        if rollback:
            chosen = deployments.roll_back(chosen.name)
        elif job or adapted or own or tunes:
            tuning = chosen.tuning if tunes else Tuning()
            if adapted or own:
                if (found := store.item(chosen.job, "benefit", Benefit)) is None:
                    raise FedjuryError("run `fedjury compare` first, which makes that model")
                if adapted and not found.adaptation:
                    raise FedjuryError("only a classifier can be adapted")
                tuning = found.own if own else Tuning(found.adaptation)
                tuning = replace(tuning, positive=chosen.tuning.positive)
            tuning = retuned(tuning, choice.job.workload, positive, threshold)
            chosen = replace(chosen, state="deployed", reason="by the operator", tuning=tuning)
            deployments.save(chosen)
        store.flush()
        every, figures = deployments.all(), final_figures(store, chosen.job)
        its_job = store.job(chosen.job) or choice.job
        pooled = pooled_headline(store, its_job)
        rows = [
            (d.name, short(d.job), short(d.model), deployments.use_of(d), d.reason) for d in every
        ]
    quality = choose(home, chosen.job.hex()).last.verdict.quality
    if as_json:
        deployed = chosen if chosen.state == "deployed" else None
        show_json({"deployed": deployed, "quality": quality, "figures": figures, "models": every})
        return
    show_table("This site's models", ("name", "job", "model", "state", "why"), rows)
    if chosen.tuning.changes_answers:
        say("These figures are the shared model's; `fedjury evaluate` measures the one in use.")
    if pooled and pooled.name not in quality:
        say(f"Headline: {pooled}")
    if pooled and pooled.constant is not None:
        say(f"Always giving the same answer scores {pooled.constant:.3f} in {pooled.name}.")
    for metric, estimate in quality.items():
        say(f"Pooled {metric}: {estimate.value:.3f} ({estimate.low:.3f} to {estimate.high:.3f})")
    if figures and figures.classes:
        if not pooled or pooled.name in quality:
            say(f"Balanced accuracy: {figure(figures.balanced_accuracy)}")
        _show_classes(figures, noise(its_job))


def _show_classes(figures: Figures, variance: float) -> None:
    def cell(found: Figure | None) -> str:
        return f"{found.value:.3f} ({found.low:.3f} to {found.high:.3f})" if found else "-"

    rows = (
        (
            name,
            sum(figures.confusion[k]),
            cell(rates(figures.confusion, k, noise=variance).sensitivity),
            cell(class_auc(figures, k, variance)),
        )
        for k, name in enumerate(figures.classes)
    )
    title = "By class, at all sites" + ", with privacy noise" * bool(variance)
    show_table(title, ("class", "examples", "recall", "ROC AUC"), rows)
