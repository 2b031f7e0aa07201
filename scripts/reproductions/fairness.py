"""The fair sampler's experiment of "Blockchain-based Trustworthy Federated Learning Architecture".

python -m fedjury.scripts.reproductions.fairness CLASS_FOLDERS --out fairness
"""

import sys
import tempfile
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np
import typer

from fedjury.node.cli.output import say, show_table
from fedjury.node.simulation.plots import figure
from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.tensors import Array
from fedjury.scripts.reproductions.fairness_runs import Run, Setting, decoded, kept_features, play

ARMS = {"without the sampler": False, "with the sampler": True}


def _file_name(model: str) -> str:
    return model.replace(":", "-").replace("/", "-")


def _played(images: Path, setting: Setting, seed: int, balance: bool) -> Run:
    parts: tuple[object, ...] = (
        setting.size,
        setting.rounds,
        setting.epochs,
        setting.per_site,
        seed,
        balance,
    )
    parts += ("private",) * (setting.privacy == "private")
    name = "-".join(map(str, (_file_name(setting.model), *parts, bool(setting.weights))))
    path = setting.out / f"{name}.json"
    if not path.exists():
        say(f"Seed {seed}, {'with' if balance else 'without'} the sampler", stderr=True)
        with tempfile.TemporaryDirectory(dir=setting.out) as folder:
            path.write_bytes(
                msgspec.json.encode(play(images, setting, seed, balance, Path(folder)))
            )
    return msgspec.json.decode(path.read_bytes(), type=Run)


def _measures(runs: list[Run]) -> dict[str, Array]:
    """In percent, by seed and round."""
    confusion = np.array([[summary.confusion for summary in run.rounds] for run in runs])
    right, counts = confusion.diagonal(axis1=2, axis2=3), confusion.sum(axis=3)
    rarest = counts.sum(axis=(0, 1)).argmin()
    return {
        "accuracy": 100 * right.sum(axis=2) / counts.sum(axis=2),
        "balanced accuracy": 100 * (right / counts).mean(axis=2),
        f"recall of {runs[0].classes[rarest]}": 100 * (right / counts)[..., rarest],
    }


def draw(path: Path, arms: dict[str, list[Run]]) -> None:
    with figure(path, 10, 7) as page:
        top, bottom = page.subfigures(2, squeeze=False)[:, 0]
        curves, matrices = top.subplots(1, 3), bottom.subplots(1, len(arms), squeeze=False)[0]
        for (arm, runs), matrix in zip(arms.items(), matrices, strict=True):
            for axes, (name, values) in zip(curves, _measures(runs).items(), strict=True):
                rounds = np.arange(1, values.shape[1] + 1)
                axes.plot(rounds, values.mean(axis=0), label=arm)
                axes.fill_between(rounds, values.min(axis=0), values.max(axis=0), alpha=0.2)
                axes.set(title=f"{name} (%)", xlabel="round")
            confusion = np.sum([run.rounds[-1].confusion for run in runs], 0)
            classes = runs[0].classes
            shares = confusion / confusion.sum(axis=1, keepdims=True)
            matrix.imshow(shares, cmap="Blues", vmin=0, vmax=1)
            for (row, column), count in np.ndenumerate(confusion):
                colour = "white" if shares[row, column] > 0.5 else "black"
                matrix.text(column, row, count, ha="center", va="center", color=colour)
            matrix.set_xticks(range(len(classes)), classes)
            matrix.set_yticks(range(len(classes)), classes)
            matrix.set(title=arm, xlabel="answer", ylabel="truth")
            matrix.grid(False)
        curves[0].legend()


def show(arms: dict[str, list[Run]]) -> None:
    rows = []
    for arm, runs in arms.items():
        last = {name: values[:, -1] for name, values in _measures(runs).items()}
        spans = [f"{v.mean():.1f} ({v.min():.1f} to {v.max():.1f})" for v in last.values()]
        rows.append((arm, *spans, sum(r.held_out for r in runs), sum(r.excluded for r in runs)))
    show_table("The last model on the test set", ("", *last, "held out", "excluded"), rows)


def main(
    folder: Annotated[Path, typer.Argument(help="Class folders, also inside train, val and test.")],
    out: Annotated[Path, typer.Option(help="For results and figures. Finished runs are reused.")],
    model: str = "cnn",
    size: Annotated[int, typer.Option(min=16, help="Of the images.")] = 32,
    rounds: Annotated[int, typer.Option(min=1)] = 10,
    epochs: Annotated[int, typer.Option(min=1)] = 3,
    seeds: Annotated[int, typer.Option(min=1)] = 3,
    per_site: Annotated[int, typer.Option(min=0, help="Images; 0 for a quarter of all.")] = 0,
    daemons: Annotated[bool, typer.Option(help="Run each site as a process.")] = False,
    baseline: Annotated[bool, typer.Option(help="Also run without the sampler.")] = True,
    weights: Annotated[Path | None, typer.Option(help="Starting weights.")] = None,
    private: Annotated[bool, typer.Option(help="At the default epsilon.")] = False,
) -> None:
    out.mkdir(parents=True, exist_ok=True)
    weights = weights and weights.absolute()
    setting = Setting(
        out.absolute(),
        model,
        size,
        rounds,
        epochs,
        per_site,
        daemons,
        weights,
        "private" if private else "open",
    )
    try:
        images = decoded(folder, setting)
        with kept_features(setting):
            arms = {
                arm: [_played(images, setting, seed, balance) for seed in range(seeds)]
                for arm, balance in ARMS.items()
                if balance or baseline
            }
    except FedjuryError as error:
        sys.exit(str(error))
    show(arms)
    draw(out / f"{_file_name(model)}{'-private' * private}.png", arms)


if __name__ == "__main__":
    typer.run(main)
