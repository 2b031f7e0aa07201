"""An exact report, as an open or summed job's testers make it."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from fedjury.protocol.evidence import BASE_WEIGHT, Tally, Task, scaled_score
from fedjury.protocol.tensors import Array
from fedjury.roles.metrics import spreads, tally
from fedjury.roles.progress import counted
from fedjury.roles.pytorch.evaluator import MOST_LOGITS, run_each
from fedjury.roles.runtime.workspace import LoadedWorkload
from fedjury.roles.scores import Scores, is_scored

LEAST_JUDGES = 500
"""A site with fewer test examples scores the others' updates on training examples too."""


def exact_report(
    loaded: LoadedWorkload,
    tested: Array,
    tasks: Sequence[Task],
    keys: Sequence[bytes],
    load: Callable[[Task], None],
) -> tuple[Tally, ...]:
    """Tally each task on the `tested` examples. Tasks with equal keys have equal models.

    A small site adds training examples for the scores and the probes. With none to test on, it uses
    those for all but the committed model, whose figure is published.
    """
    data, workload = loaded.data, loaded.workload
    average = next((c for c, task in enumerate(tasks) if task.kind == "global"), None)
    scoring = average is not None and len(tasks) > 1
    wanted = min(LEAST_JUDGES, workload.settings.max_test_examples or LEAST_JUDGES) * scoring
    added = loaded.reportable_training(max(0, wanted - len(tested)))
    examples = np.concatenate([tested, added])
    too_few = len(examples) < workload.settings.min_test_examples or tasks[0].kind != "base"
    if not len(tested) and too_few:
        return ()
    labels = data.y[examples[:MOST_LOGITS]]
    classes = len(workload.classes) * (labels.ndim == 1 and labels.dtype.kind in "iu")
    counts = np.bincount(labels, minlength=classes) if classes else np.zeros(0)
    scores = Scores(tasks, workload.metrics, labels, counts)

    def size(task: Task) -> int:
        if len(added) and task.kind != "base" and (task.kind == "probe" or not len(tested)):
            return len(examples)
        return loaded.reportable_size(tested, task.examples) if len(tested) else 0

    sizes = list(map(size, tasks))
    columns_of: dict[int, dict[bytes, list[int]]] = defaultdict(lambda: defaultdict(list))
    for column, task in sorted(enumerate(tasks), key=lambda pair: pair[1].kind != "base"):
        run_on = len(examples) if scoring and is_scored(task) else sizes[column]
        columns_of[run_on][keys[column]].append(column)
    values: dict[int, Array] = {}
    for count, alike in columns_of.items():
        loads = [partial(load, tasks[columns[0]]) for columns in alike.values()]
        found = run_each(loaded.evaluator(examples[:count]), loaded.network, loads)
        for columns, results in zip(counted(alike.values(), "testing: model"), found, strict=True):
            for column in columns:
                values[column] = results.values[:, : sizes[column]]
                if scoring and is_scored(tasks[column]):
                    scores.add(column, results)

    tallies = [tally(values[column]) for column in range(len(tasks))]
    for column, task in enumerate(tasks):
        own, patients = values[column], data.patients[examples[: sizes[column]]]
        if not sizes[column]:
            continue
        if column == 0 or task.kind == "base":
            tallies[column] = tallies[column].with_details(spreads=spreads(own, patients))
        elif (
            task.kind in ("loo", "with") and average is not None and sizes[average] == sizes[column]
        ):
            difference = own - values[average]
            tallies[column] = tallies[column].with_details(spreads=spreads(difference, patients))
    for columns, rows in (scores.gains(), scores.lessons()) if scoring else ():
        for column, total in zip(columns, rows.sum(axis=0), strict=True):
            score = total / (BASE_WEIGHT if tasks[column].kind == "base" else 1)
            count = round(scores.patients)
            tallies[column] = tallies[column].with_details(
                score=scaled_score(score, count), patients=count
            )
    return tuple(tallies)
