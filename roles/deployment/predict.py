"""A model's answers for files or folders, as a table."""

import csv
import io
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import torch

from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.job import WorkloadSpec
from fedjury.protocol.tensors import Array
from fedjury.protocol.tuning import PLAIN, Tuning
from fedjury.roles.deployment.tuning import answers as tuned
from fedjury.roles.deployment.tuning import restore
from fedjury.roles.progress import counted
from fedjury.roles.pytorch.evaluator import forward_of, make_batch, size_of
from fedjury.roles.runtime.config import WorkerConfig
from fedjury.roles.runtime.workspace import Workspace, existing
from fedjury.roles.workload import Example, Problem

Prediction = dict[str, str | float]
"""Keys: "input", "patient" if it is known, the workload's columns, and "problem"."""

_NUMBER = re.compile(r"-?\d+(\.\d+)?")


def predict(
    config: WorkerConfig,
    job: bytes,
    spec: WorkloadSpec,
    model: bytes,
    inputs: Sequence[Path],
    tuning: Tuning = PLAIN,
) -> list[Prediction]:
    """A row for each input. One that cannot be read has a "problem" and no answer.

    Raises FedjuryError.
    """
    workspace = Workspace(config)
    workload = workspace.workload(spec)
    network = workspace.network(workload)
    restore(workspace, network, job, model, tuning)
    forward = forward_of(workload, network.module)

    def answers_for(x: Array) -> Iterator[Prediction]:
        while len(x):
            with torch.no_grad():
                ready = make_batch(workload, x, np.zeros(len(x)), workspace.device)
                outputs = forward(ready[0])
                if tuning.rereads_logits:
                    chances, given = tuned(outputs.cpu().double(), tuning, spec.classes)
                    columns = workload.answers(chances.log())
                    columns["prediction"] = [spec.classes[k] for k in given.tolist()]
                else:
                    columns = workload.answers(outputs)
            for row in zip(*columns.values(), strict=True):
                yield dict(zip(columns, row, strict=True))
            x = x[size_of(ready) :]

    def answered(batch: list[Example | Problem]) -> Iterator[Prediction]:
        answers = answers_for(
            np.array([np.asarray(e.x)[()] for e in batch if isinstance(e, Example)])
        )
        for item in batch:
            if isinstance(item, Problem):
                yield {"input": item.where, "problem": item.text}
            else:
                patient = {"patient": item.group} if item.group else {}
                yield {"input": item.where, **patient, **next(answers)}

    rows: list[Prediction] = []
    for path in inputs:
        found, before = counted(workload.unlabelled(existing(path)), "input"), len(rows)
        while batch := list(itertools.islice(found, max(16, workload.settings.batch_size))):
            rows += answered(batch)
        if len(rows) == before:
            raise FedjuryError(f"there is nothing to predict from in {path}; check the path")
        for number, row in enumerate(rows[before:], 1):
            row["input"] = row["input"] or f"{path}, example {number}"
    return rows


def _cell(value: str | float) -> str:
    if not isinstance(value, str):
        return f"{value:.6g}"
    # Control characters are spelled out, since a terminal that shows the file would obey them.
    value = "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in value)
    # A spreadsheet would run such a cell as a formula.
    formula = value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if formula and not _NUMBER.fullmatch(value) else value


def as_csv(rows: Iterable[Prediction]) -> str:
    """Text that is safe to open in a spreadsheet."""
    rows = list(rows)
    columns = sorted(dict.fromkeys(key for row in rows for key in row), key="problem".__eq__)
    text = io.StringIO()
    # All is quoted, so that a spreadsheet that splits at semicolons finds no formula either.
    writer = csv.writer(text, quoting=csv.QUOTE_ALL, lineterminator="\n")
    writer.writerow(map(_cell, columns))
    writer.writerows([_cell(row.get(column, "")) for column in columns] for row in rows)
    return text.getvalue()
