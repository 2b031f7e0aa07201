"""Signals daemons at an exact point of a round. The sites are otherwise honest."""

import json
import os
import time
from pathlib import Path
from typing import Any

from fedjury.protocol.codec import digest
from fedjury.protocol.evidence import Tally
from fedjury.protocol.messages import (
    Assignment,
    Commitment,
    Message,
    Proposal,
    Report,
    Update,
    UpdateCommitment,
)
from fedjury.roles.adversary import Adversary, HookContext, ReportContext

PHASES = ("training", "assigning", "testing", "closing", "revealing", "recording")
RELEASE_PHASES = ("training", "committing", "updating", "reporting", "revealing")
"""Before, between and after the steps in which an update and a report leave their site."""
FOLDER = "FEDJURY_DRILL_FAILPOINTS"
OPTIONS = ("--adversary", f"{__name__}:Failpoints")


def arm(folder: Path, round: int, phase: str, pids: list[int], signal: int) -> Path:
    """Return the file that will hold the time at which it fired."""
    draft, failpoint = folder / "draft", folder / f"{round}-{phase}"
    failpoint.with_suffix(".fired").unlink(missing_ok=True)
    draft.write_text(json.dumps([pids, signal]))
    draft.rename(failpoint)
    return failpoint.with_suffix(".fired")


def _fire(turn: HookContext, phase: str) -> None:
    failpoint = Path(os.environ[FOLDER], f"{turn.round}-{phase}")
    try:
        pids, signal = json.loads(failpoint.rename(failpoint.with_suffix(".taken")).read_text())
    except FileNotFoundError:  # There is none, or another site got here first.
        return
    failpoint.with_suffix(".fired").write_text(str(time.monotonic()))
    for pid in sorted(pids, key=lambda pid: pid in (os.getpid(), os.getppid())):
        os.kill(pid, signal)


class Failpoints(Adversary):
    def update(
        self, turn: HookContext, base: dict[str, Any], trained: dict[str, Any]
    ) -> dict[str, Any]:
        _fire(turn, "training")
        return trained

    def report(
        self, turn: HookContext, testing: ReportContext, tallies: tuple[Tally, ...]
    ) -> tuple[Tally, ...]:
        _fire(turn, "testing")
        return tallies

    def message(self, turn: HookContext, peer: str, message: Message) -> Message:
        """The message has been saved, and not yet sent."""
        if isinstance(message, Update | Report):
            charge = f"{turn.member} {turn.round} {type(message).__name__}"
            Path(os.environ[FOLDER], f"{charge} {digest('sent', message).hex()}.sent").touch()
        match message:
            case UpdateCommitment():
                _fire(turn, "committing")
            case Update():
                _fire(turn, "updating")
            case Commitment():
                _fire(turn, "reporting")
            case Assignment():
                _fire(turn, "assigning")
            case Report():
                _fire(turn, "revealing")
            case Proposal(stage):
                _fire(turn, "closing" if stage == "close" else "recording")
        return message
