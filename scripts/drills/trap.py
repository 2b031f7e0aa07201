"""Strikes daemons at an exact point of a round. The sites that carry it are otherwise honest."""

import json
import os
import time
from pathlib import Path
from typing import Any

from fedjury.protocol.evidence import Tally
from fedjury.protocol.messages import Assignment, Message, Proposal, Report
from fedjury.roles.adversary import Adversary, HookContext, ReportContext

PHASES = ("training", "assigning", "testing", "closing", "revealing", "recording")
FOLDER = "FEDJURY_DRILL_TRAPS"
OPTIONS = ("--adversary", f"{__name__}:Trap")


def set_trap(folder: Path, round: int, phase: str, pids: list[int], signal: int) -> Path:
    """Return the file that will hold the time of the strike."""
    draft, trap = folder / "draft", folder / f"{round}-{phase}"
    trap.with_suffix(".sprung").unlink(missing_ok=True)
    draft.write_text(json.dumps([pids, signal]))
    draft.rename(trap)
    return trap.with_suffix(".sprung")


def _spring(turn: HookContext, phase: str) -> None:
    trap = Path(os.environ[FOLDER], f"{turn.round}-{phase}")
    try:
        pids, signal = json.loads(trap.rename(trap.with_suffix(".taken")).read_text())
    except FileNotFoundError:  # There is none, or another site got here first.
        return
    trap.with_suffix(".sprung").write_text(str(time.monotonic()))
    for pid in sorted(pids, key=lambda pid: pid in (os.getpid(), os.getppid())):
        os.kill(pid, signal)


class Trap(Adversary):
    def update(
        self, turn: HookContext, base: dict[str, Any], trained: dict[str, Any]
    ) -> dict[str, Any]:
        _spring(turn, "training")
        return trained

    def report(
        self, turn: HookContext, testing: ReportContext, tallies: tuple[Tally, ...]
    ) -> tuple[Tally, ...]:
        _spring(turn, "testing")
        return tallies

    def message(self, turn: HookContext, peer: str, message: Message) -> Message:
        """The message has been saved, and not yet sent."""
        match message:
            case Assignment():
                _spring(turn, "assigning")
            case Report():
                _spring(turn, "revealing")
            case Proposal(stage):
                _spring(turn, "closing" if stage == "close" else "recording")
        return message
