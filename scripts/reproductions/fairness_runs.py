"""One run of the fair sampler's experiment: three sites, and a test set that none of them has."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace

from fedjury.node.admin.commands import SubmitJob
from fedjury.node.admin.draft import Draft
from fedjury.node.cli.output import say
from fedjury.node.config.home import Home
from fedjury.node.harness import Site, in_memory
from fedjury.node.launcher.homes import make_homes
from fedjury.node.launcher.processes import Daemon, await_job, read_history, running
from fedjury.node.store.history import JobHistory
from fedjury.protocol.codec import Value, digest
from fedjury.protocol.job import Job, Privacy
from fedjury.protocol.work import Summarise
from fedjury.roles.runtime.config import WorkerConfig
from fedjury.roles.worker import Worker
from fedjury.roles.workloads.classifier import completion, reading
from fedjury.roles.workloads.classifier.settings import ClassifierSettings
from fedjury.roles.workloads.classifier.summary import Summary, summarise
from fedjury.roles.workloads.pretrained.backbone import backbone
from fedjury.roles.workloads.pretrained.workload import PREFIX

SITES = 3


@dataclass(frozen=True)
class Setting:
    out: Path
    model: str
    size: int
    rounds: int
    epochs: int
    per_site: int
    daemons: bool
    weights: Path | None
    privacy: Privacy = "open"


class Run(Value, frozen=True):
    classes: tuple[str, ...]
    rounds: tuple[Summary, ...]
    """Each committed model on the test set."""
    held_out: int
    excluded: int
    """Like `held_out`, summed over the rounds. Every site is honest."""


def decoded(folder: Path, setting: Setting) -> Path:
    """All the images as one file, each once. Raises FedjuryError."""
    path = setting.out / f"images-{setting.size}.npz"
    if not path.exists():
        draft = ClassifierSettings(image_size=setting.size, channels=1)
        found = reading.named_examples(completion.complete(draft, folder), folder)
        unique = {example.x.tobytes(): example for example in completion.sound(found, folder)}
        np.savez(path, x=[e.x for e in unique.values()], y=[e.y for e in unique.values()])
    return path


@contextmanager
def kept_features(setting: Setting) -> Iterator[None]:
    """A pretrained model's, from one call of the script to the next. They take most of its time."""
    if not setting.model.startswith(PREFIX):
        yield
        return
    model = backbone(setting.model.removeprefix(PREFIX))
    path = setting.out / f"features-{model.hash[:12]}.npz"
    if path.exists():
        with np.load(path) as kept:
            model.known.update(zip(map(bytes, kept["keys"]), kept["features"], strict=True))
    before = len(model.known)
    try:
        yield
    finally:
        if len(model.known) > before:
            keys = [np.frombuffer(key, np.uint8) for key in model.known]
            np.savez(path, keys=keys, features=list(model.known.values()))


def _partition(images: Path, setting: Setting, seed: int, folder: Path) -> list[Path]:
    """Even shares, as in the paper. The last is the test set."""
    with np.load(images) as data:
        x, y = data["x"], data["y"]
    shares = np.array_split(np.random.default_rng(seed).permutation(len(y)), SITES + 1)
    paths = [folder / f"share-{number}.npz" for number in range(SITES + 1)]
    for path, share in zip(paths, shares, strict=True):
        rows = share if path == paths[-1] else share[: setting.per_site or None]
        np.savez(path, x=x[rows], y=y[rows])
    return paths


async def _in_process(data: list[Path], draft: Draft, folder: Path) -> tuple[JobHistory, Path]:
    sites = [Site(path) for path in data]
    async with in_memory(sites, seed=draft.seed, share=True, folder=folder) as federation:
        return await federation.run(**msgspec.to_builtins(draft)), folder / "models"


async def _with_daemons(data: list[Path], draft: Draft, folder: Path) -> tuple[JobHistory, Path]:
    homes = [Home(folder / f"site-{number}") for number in range(SITES)]
    own = [{"dashboard": "off", "threads": 1, "data": {"main": str(path)}} for path in data]
    await make_homes({h.folder.name: (h, s) for h, s in zip(homes, own, strict=True)})
    daemons = [Daemon(home) for home in homes]
    with running(daemons):
        job = await daemons[0].request(SubmitJob(draft, digest("fairness", draft.seed)), Job)
        await await_job(daemons, job.id)
    return read_history(homes[0], job.id), homes[0].models


def play(images: Path, setting: Setting, seed: int, balance: bool, folder: Path) -> Run:
    """Raises FedjuryError."""
    *data, test = _partition(images, setting, seed, folder)
    settings: dict[str, Any] = {
        "model": setting.model,
        "balance": balance,
        "epochs": setting.epochs,
    }
    if not setting.model.startswith(PREFIX):
        settings |= {"optimizer": "adam", "learning_rate": 0.001}
    if setting.privacy == "private":  # The rare class is too rare for a private census to name.
        with np.load(test) as labelled:
            settings["classes"] = np.unique(labelled["y"]).tolist()
    weights = str(setting.weights or "")
    draft = Draft(
        rounds=setting.rounds,
        privacy=setting.privacy,
        settings=settings,
        seed=seed,
        weights=weights,
    )
    federate = _with_daemons if setting.daemons else _in_process
    history, models = asyncio.run(federate(data, draft, folder))

    for verdict in (past.verdict for past in history.rounds):
        for site, why in (*verdict.held_out_trainers.items(), *verdict.excluded_testers.items()):
            say(f"Round {verdict.round}, {site}: {why}", stderr=True)

    job = history.job
    spec = replace(job.workload, settings=job.workload.settings | {"test_fraction": 1})
    classes = tuple(spec.settings["classes"])
    setup = WorkerConfig(
        member="test", models=str(models), state=str(folder), data={"main": str(test)}, salt=b""
    )
    worker = Worker(setup)
    counts = [
        worker.tester.summarise(Summarise(job.id, spec, r.record.model)).values
        for r in history.rounds
    ]
    return Run(
        classes,
        tuple(summarise(values, len(classes)) for values in counts),
        sum(len(r.verdict.held_out_trainers) for r in history.rounds),
        sum(len(r.verdict.excluded_testers) for r in history.rounds),
    )
