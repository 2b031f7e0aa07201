"""Workers in one process build each task's model once between them."""

from fedjury.protocol.evidence import Task
from fedjury.protocol.tensors import Model
from fedjury.roles.adversary import Adversary
from fedjury.roles.pytorch.task_models import TaskModels, read_whole
from fedjury.roles.runtime.config import WorkerConfig
from fedjury.roles.tester import Tester
from fedjury.roles.worker import Worker


class TaskCache:
    def __init__(self, max_bytes: int = 512 << 20) -> None:
        self._max_bytes = max_bytes
        self._bytes = 0
        self._models: dict[bytes, Model] = {}

    def worker(self, config: WorkerConfig, adversary: Adversary) -> Worker:
        """A worker that uses this cache. Calls to such workers must not overlap."""
        cached = self._cached

        class CachingTester(Tester):
            def task_model(self, models: TaskModels, key: bytes, task: Task) -> Model:
                return cached(key, super().task_model(models, key, task))

        worker = Worker(config, adversary)
        worker.tester = CachingTester(worker.workspace, adversary)
        return worker

    def _cached(self, key: bytes, lazy: Model) -> Model:
        if key in self._models:
            return self._models[key]
        model = self._models[key] = read_whole(lazy, lazy.layout)
        self._bytes += model.layout.data_bytes
        while self._bytes > self._max_bytes:
            self._bytes -= self._models.pop(next(iter(self._models))).layout.data_bytes
        return model
