"""A site's worker: it hands each request to the trainer or the tester. It has data but no keys."""

from typing import overload

from fedjury.protocol.work import (
    Answer,
    Assess,
    Assessed,
    CheckData,
    CountClasses,
    Counted,
    DataChecked,
    Evaluate,
    Evaluated,
    Prepare,
    Prepared,
    Request,
    Summarise,
    Train,
    Trained,
)
from fedjury.roles.adversary import Adversary
from fedjury.roles.runtime.config import WorkerConfig
from fedjury.roles.runtime.workspace import Workspace
from fedjury.roles.tester import Tester
from fedjury.roles.trainer import Trainer


class Worker:
    """Calls must not overlap, even to different workers: torch's random state is the process's."""

    def __init__(self, config: WorkerConfig, adversary: Adversary | None = None) -> None:
        self.workspace, adversary = Workspace(config), adversary or Adversary()
        self.trainer = Trainer(self.workspace, adversary)
        self.tester = Tester(self.workspace, adversary)

    @overload
    def handle(self, request: Prepare) -> Prepared: ...
    @overload
    def handle(self, request: CheckData) -> DataChecked: ...
    @overload
    def handle(self, request: Train) -> Trained: ...
    @overload
    def handle(self, request: Evaluate) -> Evaluated: ...
    @overload
    def handle(self, request: CountClasses | Summarise) -> Counted: ...
    @overload
    def handle(self, request: Assess) -> Assessed: ...
    @overload
    def handle(self, request: Request) -> Answer: ...

    def handle(self, request: Request) -> Answer:
        """Raises FedjuryError for what an operator can mend."""
        match request:
            case Prepare():
                return self.trainer.prepare(request)
            case CheckData():
                return self.trainer.check_data(request)
            case Train():
                return self.trainer.train(request)
            case Evaluate():
                return self.tester.evaluate(request)
            case CountClasses():
                return self.tester.count_classes(request)
            case Summarise():
                return self.tester.summarise(request)
            case Assess():
                return self.tester.assess(request)
