"""A cheat in both roles that has read the jury's rules. The attack search sets its parameters."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from fedjury.protocol.evidence import SCORE_SCALE, Tally, Task
from fedjury.protocol.tensors import Array
from fedjury.roles.adversary import Adversary, Coalition, HookContext, ReportContext, Tensors


@dataclass
class Saboteur(Adversary):
    """It answers the probes truthfully, so that it is never excluded as a tester."""

    coalition: Coalition
    relabel: Literal["keep", "next", "first", "last"] = "keep"
    share: float = 1.0
    """Of its examples, that are relabelled."""
    stretch: float = 1.0
    """Times its step. A negative one reverses it."""
    sharpen: bool = False
    """Whether to step along the model itself instead, which makes it surer or less sure."""
    together: bool = False
    """Whether the whole coalition sends the step of the member who trains first."""
    claim: float = 1.0
    """Times its size."""
    back_off: float = 1.0
    """Times its stretch, after each round in which its update went unused."""
    frame: Literal["nobody", "largest", "all"] = "nobody"
    shield: bool = False
    strength: float = 1.0
    """Of its false scores."""

    def training_labels(self, context: HookContext, labels: Array, classes: int) -> Array:
        wrong = {"keep": labels, "next": (labels + 1) % classes, "first": 0, "last": classes - 1}
        chosen = self.random(context).random(len(labels)) < self.share
        return np.where(chosen, wrong[self.relabel], labels)

    def update(self, context: HookContext, base: Tensors, trained: Tensors) -> Tensors:
        steps = {name: new - base[name] for name, new in trained.items() if new.dtype.kind == "f"}
        if self.sharpen:
            length, size = (sum(np.square(own[n]).sum() for n in steps) for own in (steps, base))
            steps = {name: base[name] * np.sqrt(length / (size + 1e-12)) for name in steps}
        if self.together:
            steps = self.coalition.notes.setdefault(f"step {context.round}", steps)
        return trained | {name: base[name] + self.stretch * step for name, step in steps.items()}

    def claimed_size(self, context: HookContext, examples: int) -> int:
        return round(examples * self.claim)

    def report(
        self, context: HookContext, report: ReportContext, tallies: tuple[Tally, ...]
    ) -> tuple[Tally, ...]:
        if report.last_verdict and context.member in report.last_verdict.unused_updates:
            self.stretch *= self.back_off
        cheats = self.coalition.members
        sizes = {t.subject: sum(t.weights.values()) for t in report.tasks if t.kind == "solo"}
        honest = sorted((name for name in sizes if name not in cheats), key=lambda n: -sizes[n])
        victims = {"nobody": [], "largest": honest[: len(cheats)], "all": honest}[self.frame]
        verdicts = dict.fromkeys(victims, -1) | dict.fromkeys(cheats if self.shield else (), 1)
        patients = round(self.claim * max(max(t.details.patients, t.examples) for t in tallies))

        def lie(task: Task, tally: Tally) -> Tally:
            if task.subject not in verdicts or task.kind == "probe":
                return tally
            score = verdicts[task.subject] * (-1 if task.kind == "loo" else 1) * self.strength
            return tally.with_details(score=round(score * SCORE_SCALE), patients=patients)

        return tuple(map(lie, report.tasks, tallies))
