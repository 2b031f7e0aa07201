"""A dry run of a job on one site's data, before anyone else is involved."""

import dataclasses
import time
import traceback
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from fedjury.protocol.codec import Value
from fedjury.protocol.errors import FedjuryError, PermanentError
from fedjury.protocol.job import WorkloadSpec
from fedjury.roles.data.census import Census
from fedjury.roles.data.examples import Dataset
from fedjury.roles.data.problems import MAX_PROBLEMS, DataError
from fedjury.roles.loop import Round
from fedjury.roles.privacy.refusals import check_private
from fedjury.roles.pytorch.evaluator import Evaluator
from fedjury.roles.pytorch.training import exact_loop
from fedjury.roles.pytorch.weights import load_weights
from fedjury.roles.runtime.config import WorkerConfig
from fedjury.roles.runtime.workspace import Workspace
from fedjury.roles.workload import Workload


class Checked(Value, frozen=True, omit_defaults=False):
    """For the site's own operator: it holds class counts."""

    problems: tuple[str, ...] = ()
    """Each would stop the job at this site, and names its file and row."""
    notes: tuple[str, ...] = ()
    workload: WorkloadSpec | None = None
    """With its blanks filled in."""
    train_examples: int = 0
    test_examples: int = 0
    final_examples: int = 0
    class_counts: dict[str, int] = {}
    parameters: int = 0
    update_bytes: int = 0
    device: str = ""
    step_seconds: float = 0.0
    train_patients: int = 0
    test_patients: int = 0
    unsubmittable: str = ""
    """Why this site could run the drafted job, but not submit it."""


def _notes(
    workload: Workload, data: Dataset, counts: dict[str, int], min_patients: int
) -> tuple[str, ...]:
    """With `min_patients` of 0 the job is private, and every site reports."""
    settings, notes = workload.settings, []
    if settings.test_all:
        notes.append("Every example is tested, and none is trained on.")
    elif not len(data.train):
        notes.append("This site has no training examples.")
    elif (patients := data.count_patients(data.train)) < min_patients:
        notes.append(
            f"With {patients} training patients, fewer than its `policy.min_patients` of "
            f"{min_patients}, this site will train on none of them."
        )
    tests = {"test": data.test} | ({"final": data.final} if settings.holds_back else {})
    for name, indexes in tests.items() if min_patients else ():
        if len(indexes) < settings.min_test_examples:
            notes.append(
                f"With {len(indexes)} {name} examples, fewer than {settings.min_test_examples}, "
                f"this site will not report on them; raise {name}_fraction or add data."
            )
        elif (patients := data.count_patients(indexes)) < min_patients:
            notes.append(
                f"With {patients} {name} patients, fewer than its `policy.min_patients` of "
                f"{min_patients}, this site will not report on them; raise {name}_fraction."
            )
    if unused := len(data.y) - len(data.train) - len(data.test) - len(data.final):
        notes.append(f"{unused} test examples are left out, as their duplicates are trained on.")
    if absent := [name for name, count in counts.items() if not count]:
        notes.append(f"This site has no examples of: {', '.join(absent)}.")
    return tuple(notes)


def _unused(draft: WorkloadSpec) -> Iterator[str]:
    names = ("epochs", "batch_size", "optimizer", "learning_rate", "momentum")
    if given := [f"`{name}`" for name in names if draft.settings.get(name)]:
        yield f"A private job sets its own steps and rate, and does not use {', '.join(given)}."


def _why_not_submitted(workspace: Workspace, draft: WorkloadSpec, cost: float) -> str:
    """Fill in a private job's settings as `submit` would. Nothing leaves, so nothing is charged."""
    try:
        workspace.complete(draft, private=True, census=Census(workspace.gate, cost))
    except PermanentError as error:
        return str(error)
    return ""


def _run(
    workspace: Workspace, given: WorkloadSpec, weights: Path | None, cost: float, job: bytes
) -> Checked:
    private, drafted = bool(cost), not given.fingerprint
    given = workspace.starting_from(weights, given) if drafted else given
    spec = workspace.complete(given, private, trial=True) if drafted else given
    workload = workspace.workload(spec)
    data = workspace.read(workload, *workspace.paths(spec, job))
    if not private:
        data = dataclasses.replace(data, test=data.unseen(data.test), final=data.unseen(data.final))
    network = workspace.network(workload)
    if weights:
        load_weights(network, weights, workload)
    if private:
        check_private(workload, network, data)

    rows = np.arange(min(len(data.y), workload.settings.batch_size))
    started = time.perf_counter()
    batch = dataclasses.replace(data, train=rows)
    next(
        exact_loop(workload)(workload, network, batch, data.y[rows]).fit(
            network.module, Round(1, 1)
        ),
        None,
    )
    seconds = time.perf_counter() - started
    network.check_finite()
    Evaluator(workload, data, rows, workspace.device).tally(network.module)

    counts = {name: int((data.y == index).sum()) for index, name in enumerate(workload.classes)}
    return Checked(
        notes=(
            *(_unused(given) if private and drafted else ()),
            *workload.notes(workspace.path(spec.data), data.x),
            *_notes(workload, data, counts, 0 if private else workspace.config.min_patients),
        ),
        workload=spec,
        unsubmittable=_why_not_submitted(workspace, given, cost) if private and drafted else "",
        train_examples=len(data.train),
        test_examples=len(data.test),
        final_examples=len(data.final),
        class_counts=counts,
        parameters=sum(tensor.size for tensor in network.of_kind("parameter")),
        update_bytes=network.layout.of_update(bytes(32)).file_bytes,
        device=str(workspace.device),
        step_seconds=seconds,
        train_patients=data.count_patients(data.train),
        test_patients=data.count_patients(data.test),
    )


def check(
    config: WorkerConfig,
    spec: WorkloadSpec,
    weights: Path | None = None,
    privacy_cost: float = 0.0,
    job: bytes = b"",
) -> Checked:
    """Read all the data, train on one batch and test on it. The spec may be a draft or a job's."""
    try:
        return _run(Workspace(config), spec, weights, privacy_cost, job)
    except DataError as error:
        cut = ("Only the first problems of each kind are listed; there may be more.",)
        return Checked(tuple(map(str, error.problems)), cut * (len(error.problems) >= MAX_PROBLEMS))
    except FedjuryError as error:
        return Checked((str(error),))
    # Whatever a user's own workload raises is a finding, and its line is the useful part.
    except Exception as error:
        source = config.workloads.get(spec.name, "").rpartition(":")[0]
        if not source:
            raise
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if Path(frame.filename).name == Path(source).name]
        frame = (own or frames)[-1]
        return Checked((f"{frame.filename}, line {frame.lineno}: {type(error).__name__}: {error}",))
