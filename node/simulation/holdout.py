"""Testing a run's models on examples that only the simulator has."""

from collections.abc import Mapping, MutableMapping, Sequence
from pathlib import Path

from msgspec.structs import replace

from fedjury.protocol.codec import digest
from fedjury.protocol.evidence import Tally, Task
from fedjury.protocol.job import Job
from fedjury.protocol.work import CheckData, Evaluate
from fedjury.roles.runtime.config import WorkerConfig
from fedjury.roles.worker import Worker

Scores = MutableMapping[bytes, Tally]
"""Results by model. Runs with one hold-out and one workload may share them."""

_WHOLE = {"test_fraction": 1, "final_fraction": 0, "min_test_examples": 1, "max_test_examples": 0}


class Holdout:
    def __init__(
        self, job: Job, path: Path, folder: Path, workloads: Mapping[str, str], scores: Scores
    ) -> None:
        """`folder` is the federation's. Raises FedjuryError."""
        config = WorkerConfig(
            member="holdout",
            models=str(folder / "models"),
            state=str(folder / "holdout"),
            data={job.workload.data: str(path)},
            salt=b"holdout",
            workloads=dict(workloads),
            durable=False,
        )
        self._worker, self._job, self._scores = Worker(config), job.id, scores
        self._spec = replace(job.workload, settings=job.workload.settings | _WHOLE)
        self._worker.handle(CheckData(self._job, self._spec))

    def test(self, base: bytes, updates: Mapping[str, bytes], tasks: Sequence[Task]) -> list[Tally]:
        """The tasks must have no noise."""
        keys = [
            digest("mean", [(updates[t], n) for t, n in task.weights.items()] or base)
            for task in tasks
        ]
        if new := {k: task for k, task in zip(keys, tasks, strict=True) if k not in self._scores}:
            request = Evaluate(self._job, self._spec, 0, base, dict(updates), tuple(new.values()))
            self._scores.update(
                zip(new, self._worker.tester.evaluate(request).tallies, strict=True)
            )
        return [self._scores[key] for key in keys]
