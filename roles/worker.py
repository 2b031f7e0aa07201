"""A site's worker: it hands each request to the trainer or the tester. It has data but no keys."""

from fedjury.protocol import work
from fedjury.roles import statistician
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

    def handle(self, request: work.Request) -> work.Answer:
        """Raises FedjuryError for what an operator can mend."""
        if request.workload.statistics:
            return statistician.handle(self.workspace, request)
        match request:
            case work.Prepare():
                return self.trainer.prepare(request)
            case work.CheckData():
                return self.trainer.check_data(request)
            case work.Train():
                return self.trainer.train(request)
            case work.Evaluate():
                return self.tester.evaluate(request)
            case work.CountClasses():
                return self.tester.count_classes(request)
            case work.Summarise():
                return self.tester.summarise(request)
            case work.Assess():
                return self.tester.assess(request)
