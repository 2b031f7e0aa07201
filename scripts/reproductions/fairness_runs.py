"""One run of the fair sampler's experiment: three sites, and a test set that none of them has."""

import asyncio
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace

from fedjury.node.admin.commands import MakeInvitation, SubmitJob
from fedjury.node.admin.control import command
from fedjury.node.admin.draft import Draft
from fedjury.node.admin.founding import found, join
from fedjury.node.admin.invitation import Invitation
from fedjury.node.cli.output import say
from fedjury.node.config.home import Home
from fedjury.node.config.settings import Config, Consent
from fedjury.node.demo.daemons import LOOK_SECONDS, open_daemons
from fedjury.node.harness import Site, in_memory
from fedjury.node.store.history import JobHistory, job_history, open_records
from fedjury.node.transport.endpoints import free_loopback_endpoints
from fedjury.protocol.codec import Value, digest
from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.job import Job
from fedjury.protocol.work import Summarise
from fedjury.roles.runtime.config import WorkerConfig
from fedjury.roles.worker import Worker
from fedjury.roles.workloads.classifier import completion, reading
from fedjury.roles.workloads.classifier.settings import ClassifierSettings
from fedjury.roles.workloads.classifier.summary import Summary, summarise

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


def _deal(images: Path, setting: Setting, seed: int, folder: Path) -> list[Path]:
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
    founder = homes[0]
    async with open_daemons() as daemons:
        for home, path, endpoint in zip(homes, data, free_loopback_endpoints(SITES), strict=True):
            config = Config(
                format=1,
                listen=endpoint,
                advertise=(endpoint,),
                dashboard="off",
                threads=1,
                data={"main": str(path)},
                consent=Consent(submitters=(founder.folder.name,)),
            )
            if home is founder:
                await found(home, home.folder.name, config)
            else:
                token = await command(founder, MakeInvitation(home.folder.name), str)
                await join(home, Invitation.from_token(token), home.folder.name, config)
            await daemons.start(home)
            await daemons.status(home)
        job = await command(founder, SubmitJob(draft, digest("fairness", draft.seed)), Job)
        while not any(
            s.state == "finished" and not s.phase for s in (await daemons.status(founder)).jobs
        ):
            if halted := [s.halted for s in (await daemons.status(founder)).jobs if s.halted]:
                raise FedjuryError(f"the job has halted: {halted[0]}")
            await asyncio.sleep(10 * LOOK_SECONDS)
    with open_records(founder) as (store, registry):
        return job_history(store, registry.jobs[job.id]), Path(founder.worker_setup().models)


def play(images: Path, setting: Setting, seed: int, balance: bool, folder: Path) -> Run:
    """Raises FedjuryError."""
    *data, test = _deal(images, setting, seed, folder)
    settings: dict[str, Any] = {
        "model": setting.model,
        "balance": balance,
        "epochs": setting.epochs,
        "optimizer": "adam",
        "learning_rate": 0.001,
    }
    weights = str(setting.weights or "")
    draft = Draft(rounds=setting.rounds, settings=settings, seed=seed, weights=weights)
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
    counts = [worker.handle(Summarise(job.id, spec, r.record.model)).values for r in history.rounds]
    return Run(
        classes,
        tuple(summarise(values, len(classes)) for values in counts),
        sum(len(r.verdict.held_out_trainers) for r in history.rounds),
        sum(len(r.verdict.excluded_testers) for r in history.rounds),
    )
