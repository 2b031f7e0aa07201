"""Dishonest sites, ready to plug into a node."""

from typing import Any

from numpy.typing import NDArray

from fedjury.protocol.evidence import Tally, Task
from fedjury.roles.adversary import Adversary, Coalition, HookContext, ReportContext
from fedjury.roles.attacks.reports import Attack, AttackContext, Noise


class LyingTester(Adversary):
    """Trains honestly, and reports as the attack says: by default with noise of 0.2."""

    def __init__(self, coalition: Coalition | None = None, attack: Attack | None = None) -> None:
        super().__init__(coalition)
        self.attack = attack or Noise(0.2)
        self._tasks: dict[int, tuple[Task, ...]] = {}

    def test_subset(self, context: HookContext, examples: int) -> NDArray[Any] | None:
        if self.attack.effort == 1:
            return None
        return self.random(context).permutation(examples)[
            : max(1, round(examples * self.attack.effort))
        ]

    def report(
        self, context: HookContext, report: ReportContext, tallies: tuple[Tally, ...]
    ) -> tuple[Tally, ...]:
        last_tasks = self._tasks.get(context.round - 1, ())
        self._tasks = {context.round - 1: last_tasks, context.round: report.tasks}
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

    def training_labels(
        self, context: HookContext, labels: NDArray[Any], classes: int
    ) -> NDArray[Any]:
        flipped: NDArray[Any] = (labels + 1) % classes
        return flipped
