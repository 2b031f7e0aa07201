"""Dishonest sites, ready to plug into a node."""

from fedjury.protocol.evidence import Tally, Task
from fedjury.protocol.tensors import Array
from fedjury.roles.adversary import Adversary, Coalition, HookContext, ReportContext
from fedjury.roles.attacks.reports import Attack, AttackContext, Noise


class LyingTester(Adversary):
    """Trains honestly, and reports as the attack says: by default with noise of 0.2."""

    def __init__(self, coalition: Coalition | None = None, attack: Attack | None = None) -> None:
        super().__init__(coalition)
        self.attack = attack or Noise(0.2)
        self._tasks: dict[int, tuple[Task, ...]] = {}

    def test_subset(self, context: HookContext, examples: int) -> Array | None:
        if self.attack.effort == 1:
            return None
        tested = max(1, round(examples * self.attack.effort))
        return self.random(context).permutation(examples)[:tested]

    def report(
        self, context: HookContext, report: ReportContext, tallies: tuple[Tally, ...]
    ) -> tuple[Tally, ...]:
        last_tasks = self._tasks.get(context.round - 1, ())
        self._tasks = {
            context.round - 1: last_tasks,
            context.round: report.all_tasks or report.tasks,
        }
        known = AttackContext(
            context.round,
            report.metrics,
            report.tasks,
            tallies,
            last_tasks,
            report.last_verdict,
            frozenset(self.coalition.members),
        )
        return self.attack(known, self.random(context))


class LabelFlipper(Adversary):
    """Tests honestly, and trains each example as the next class."""

    def training_labels(self, context: HookContext, labels: Array, classes: int) -> Array:
        flipped: Array = (labels + 1) % classes
        return flipped
