"""Membership inference: can one site of a demo pick out another's patients from its own files?

The table has the shape of a radiomics export. The attacker knows each candidate's row and label,
and is scored at a threshold that flags 1% of fresh patients from the same population.
"""

import argparse
import asyncio
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
from safetensors.numpy import load_file

from fedjury.node.config.home import Home
from fedjury.node.demo.federation import run_demo
from fedjury.node.demo.plan import Plan
from fedjury.node.store.history import JobHistory
from fedjury.protocol.tensors import Array
from fedjury.roles.data.examples import gather
from fedjury.roles.workloads import catalogue
from fedjury.scripts.privacy.accuracy import privacy_of, write_tables
from fedjury.scripts.privacy.peer import Tensors, steps

PATIENTS, FRESH = 450, 5000
COLUMNS = [f"f{column:03}" for column in range(600)]
FALSE_ALARMS = 0.01


def patients(count: int, seed: int) -> tuple[Array, Array]:
    """Twenty of the columns tell a little of the class."""
    random = np.random.default_rng([seed, count])
    y = random.integers(2, size=count)
    x = random.normal(size=(count, len(COLUMNS)))
    x[:, :20] += 0.3 * y[:, None]
    return x.round(4), y


def write_patients(folder: Path, seed: int) -> Path:
    return write_tables(folder, [*COLUMNS, "label"], [np.column_stack(patients(PATIENTS, seed))])[0]


def picked_out(
    models: Path, history: JobHistory, victims: dict[str, Path], seed: int
) -> dict[str, list[float]]:
    """By attack: for each victim, the share of its training patients who are flagged."""
    workload = catalogue.for_job({}, history.job.workload)
    module, fraction = workload.model(), workload.settings.test_fraction
    fresh_x, fresh_y = patients(FRESH, seed)
    by_name, no_flag = dict(zip(COLUMNS, fresh_x.T, strict=True)), np.zeros(FRESH)
    features = workload.preprocessing()["features"]
    fresh_x = np.column_stack([by_name.get(name, no_flag) for name in features])
    found = defaultdict(list)
    for victim, path in victims.items():
        data = gather(workload.read(path), path, path.parent, fraction)
        x = workload.inputs(torch.from_numpy(np.concatenate([data.x[data.train], fresh_x])))
        y = np.concatenate([data.y[data.train], fresh_y])
        member = np.arange(len(y)) < len(data.train)

        def margins(tensors: Tensors, x: torch.Tensor = x, y: Array = y) -> Array:
            module.load_state_dict({name: torch.tensor(t) for name, t in tensors.items()})
            logits = module(x).detach().numpy()
            margins: Array = (logits[:, 1] - logits[:, 0]) * (2 * y - 1)
            # Each class by itself, so that a model's lean to one is no help and no hindrance.
            margins -= np.array([margins[y == k].mean() for k in (0, 1)])[y]
            return margins

        pairs = [(margins(base), margins(new)) for base, new in steps(models, history, victim)]
        gains = [new - base for base, new in pairs]
        scores = {
            "the last model": margins(load_file(models / f"{history.model.hex()}.safetensors"))
        }
        for number, (base, new) in enumerate(pairs, 1):
            scores[f"the model before round {number}"] = base
            scores[f"update {number}"] = new
            scores[f"update {number} less its base"] = new - base
        scores["all updates less their bases"] = np.sum(gains, 0)
        scores["the same, each scaled alike"] = np.sum([g / (g.std() or 1) for g in gains], 0)
        for attack, score in scores.items():
            threshold = np.quantile(score[~member], 1 - FALSE_ALARMS)
            found[attack].append(float((score[member] > threshold).mean()))
    return found


def attack_demo(mode: str, seed: int) -> dict[str, list[float]]:
    with tempfile.TemporaryDirectory(prefix="fedjury-") as temporary:
        folder = Path(temporary)
        table = write_patients(folder, seed)
        plan = Plan(3, 8, 0, 0, seed, folder / "demo", table, **privacy_of(mode))
        history = asyncio.run(run_demo(plan, lambda _: None)).history
        victims = {name: plan.out / "data" / f"{name}.csv" for name in plan.names[1:]}
        models = Path(Home(plan.out / plan.names[0]).worker_setup().models)
        return picked_out(models, history, victims, seed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--modes", nargs="+", default=["4", "open"], help="open, or an ε")
    parser.add_argument("--seeds", type=int, default=5)
    options = parser.parse_args()
    for mode in options.modes:
        runs = [attack_demo(mode, seed) for seed in range(options.seeds)]
        attacks = {attack for run in runs for attack in run}
        means = {a: np.mean([x for run in runs for x in run.get(a, ())]) for a in attacks}
        for attack in [*sorted(means, key=lambda a: -means[a])[:3], "the last model"]:
            print(f"{mode}: {means[attack]:.1%} by {attack}", flush=True)


if __name__ == "__main__":
    main()
