"""A private job's report: the tallies of an exact one, from a few noisy sums.

The held-out patients give the first task's figure. All patients give the scores, and how far the
probes move the first metric. The other tasks' sums merely repeat that figure.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace

from fedjury.protocol.evidence import BASE_WEIGHT, Details, ReportCosts, Tally, Task, scaled_score
from fedjury.protocol.privacy.accounting import rough
from fedjury.protocol.tensors import Array
from fedjury.protocol.work import Evaluate
from fedjury.roles.data.examples import Dataset
from fedjury.roles.metrics import Results, bounded
from fedjury.roles.privacy.counts import held_out
from fedjury.roles.privacy.gate import Gate, safe_rows
from fedjury.roles.privacy.per_example import measurements
from fedjury.roles.progress import counted
from fedjury.roles.pytorch.network import Network
from fedjury.roles.scores import Scores, is_scored
from fedjury.roles.workload import Workload

MOST_PATIENTS = 2048
"""More would sharpen no verdict."""
CHUNK_VALUES = 1 << 20


def judges(data: Dataset) -> Array:
    """The examples of about `MOST_PATIENTS`, each of whom is drawn whoever else is there."""
    return np.flatnonzero(data.groups % np.uint64(_sample(data)[1]) == 0)


def _sample(data: Dataset) -> tuple[int, int]:
    """Its rough size, and one in how many patients it takes. Both follow from a public count."""
    patients = rough(data.count_patients(np.arange(len(data.y))))
    one_in = -(-patients // MOST_PATIENTS)
    return patients // one_in, one_in


@dataclass(frozen=True)
class PrivateReporter:
    gate: Gate
    costs: ReportCosts
    workload: Workload
    network: Network
    data: Dataset
    load: Callable[[Task], None]
    """Puts a task's model into the network."""

    def report(self, request: Evaluate, member: str, examples: Array) -> tuple[Tally, ...]:
        """`examples` are those of the `judges`."""
        tasks = request.tasks
        figure = self._figure(tasks[0], request.final)
        if not (self.costs.harm and any(task.kind == "global" for task in tasks)):
            return (figure,) * len(tasks)
        counts = self._class_counts(examples, request.class_counts, request.round)
        noise = self.costs.classes**-0.5 / request.round
        scores = Scores(tasks, self.workload.metrics, self.data.y[examples], counts, noise)
        first, *rest = self._scored(tasks, member, figure, examples, scores)
        return first.with_details(classes=tuple(counts.astype(np.int64).tolist())), *rest

    def _figure(self, task: Task, final: bool) -> Tally:
        """One release: the number of held-out patients, and each metric on a scale of -1 to 1."""
        data, ceilings = self.data, np.array([[m.ceiling] for m in self.workload.metrics])
        side = data.final if final and self.workload.settings.holds_back else data.test
        examples = np.intersect1d(side, held_out(data))
        shares = self._results(task, examples).values / ceilings
        rows = np.vstack([np.ones(len(examples)), 2 * shares - 1]).T
        count, *sums = self._sum(rows, examples, self.costs.figure, rows.shape[1] ** 0.5)
        patients = max(round(count), 1)
        totals = np.rint((np.array(sums) + patients) / 2 * ceilings[:, 0])
        return Tally(patients, tuple(totals.astype(np.int64).tolist()))

    def _class_counts(self, examples: Array, earlier: Sequence[int], round: int) -> Array:
        """The earlier estimate, mended by a new draw. Each weighs as much as it has cost."""
        classes = len(self.workload.classes)
        if not classes or self.data.y.ndim != 1 or self.data.y.dtype.kind not in "iu":
            return np.zeros(0)
        drawn = self._sum(np.eye(classes)[self.data.y[examples]], examples, self.costs.classes)
        before = np.array(earlier) if len(earlier) == classes else drawn
        return np.asarray(np.rint(before + (drawn - before) / round**2))

    def _scored(
        self, tasks: Sequence[Task], member: str, figure: Tally, examples: Array, scores: Scores
    ) -> tuple[Tally, ...]:
        """A tally for each task. The site does not test its own update."""
        metrics, costs = self.workload.metrics, self.costs
        firsts = {}
        ordered = sorted(enumerate(tasks), key=lambda pair: pair[1].kind != "base")
        for column, task in counted(ordered, "testing: model"):
            if task.kind == "probe" or (is_scored(task) and task.subject != member):
                results = self._results(task, examples, logits=scores.has_classes)
                firsts[column] = results.values[0] / metrics[0].ceiling
                if is_scored(task):
                    scores.add(column, results)

        size = _sample(self.data)[0]
        patients = round(scores.patients) if scores.has_classes else size
        level = np.clip(np.array(figure.sums) / figure.examples, 0, [m.ceiling for m in metrics])
        plain = Tally(size, tuple(np.rint(level * size).astype(np.int64).tolist()), Details(0))
        tallies = [figure, *[plain] * (len(tasks) - 1)]
        solos = sum(task.kind == "solo" for task in tasks)
        for (columns, rows), cost, scale in (
            (scores.gains(), costs.harm, 1.0),
            (scores.lessons(), costs.lesson, ReportCosts.lesson_scale(solos)),
        ):
            for column, total in zip(columns, self._sum(rows, examples, cost, scale), strict=True):
                score = total / (BASE_WEIGHT if tasks[column].kind == "base" else 1)
                tallies[column] = tallies[column].with_details(
                    score=scaled_score(score, patients), patients=patients
                )
        average = next(column for column, task in enumerate(tasks) if task.kind == "global")
        probed = 0 if tasks[average].testers else average  # Panels probe the committed model.
        probes = [column for column, task in enumerate(tasks) if column and task.kind == "probe"]
        moves = np.array([firsts[column] - firsts[probed] for column in probes])
        rows = moves.reshape(len(probes), len(examples)).T
        for column, move in zip(probes, self._sum(rows, examples, costs.probe), strict=True):
            moved = plain.sums[0] + round(move * metrics[0].ceiling)
            tallies[column] = replace(plain, sums=(moved, *plain.sums[1:]))
        return tuple(tallies)

    def _sum(self, rows: Array, examples: Array, cost: float, scale: float = 1.0) -> Array:
        """Rows count in full up to the length `scale`."""
        if not rows.shape[1]:
            return np.zeros(0)
        scaled, patients = torch.from_numpy(rows / scale), self.data.patients[examples]
        sums = self.gate.noisy_sum(lambda at: scaled[at], patients, rows.shape[1], cost)
        return np.asarray(sums.numpy() * scale)

    def _results(self, task: Task, examples: Array, logits: bool = False) -> Results:
        """Each example is run by itself, so that none can change another's."""
        workload, data, count = self.workload, self.data, len(self.workload.metrics)
        width = count + logits * len(workload.classes)

        def row(outputs: Any, y: torch.Tensor) -> torch.Tensor:
            parts = (*workload.measure(outputs, y), *(outputs if logits else ()))
            return torch.cat([part.float() for part in parts])

        def rows(chunk: Array) -> torch.Tensor:
            return measurements(workload, self.network, row, data.x[chunk], data.y[chunk])

        self.load(task)
        step = max(1, CHUNK_VALUES // data.x[0].size)
        chunks = (examples[start : start + step] for start in range(0, len(examples), step))
        found = [safe_rows(rows, chunk, width).cpu() for chunk in chunks]
        table = torch.cat([torch.zeros(0, width), *found]).numpy()
        values = bounded(table[:, :count].T, workload.metrics)
        return Results(values, table[:, count:] if logits else None)
