"""What a site keeps between rounds and never sends: its own tensors, and its loop's state."""

import io
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from fedjury.protocol.tensors import Model, serialise
from fedjury.roles.storage import files
from fedjury.roles.storage.models import ModelFile


class LocalTensors:
    """One job's, as they stood after each of the last rounds that this site trained in."""

    def __init__(self, state: Path, job: bytes, durable: bool = True) -> None:
        self._folder = state / "local" / job.hex()
        self._durable = durable

    def _rounds(self, up_to: int | None, suffix: str = ".safetensors") -> list[Path]:
        saved = sorted(self._folder.glob(f"*{suffix}"))
        return [path for path in saved if up_to is None or int(path.stem) <= up_to]

    def latest(self, up_to: int | None = None) -> Model | None:
        saved = self._rounds(up_to)
        return ModelFile(saved[-1]) if saved else None

    def save(self, round: int, model: Model) -> None:
        self._write(round, ".safetensors", serialise(model))

    def state(self, up_to: int) -> dict[str, Any]:
        # Any object will do: only this site's own workload writes the file.
        saved = self._rounds(up_to, ".state")
        return dict(torch.load(saved[-1], weights_only=False)) if saved else {}

    def save_state(self, round: int, state: dict[str, Any]) -> None:
        if state or self._rounds(round, ".state"):
            torch.save(state, buffer := io.BytesIO())
            self._write(round, ".state", [buffer.getvalue()])

    def _write(self, round: int, suffix: str, parts: Iterable[Any]) -> None:
        files.write(self._folder / f"{round:08}{suffix}", parts, self._durable)
        # The one before stays, so that this round can be trained again after a crash.
        for path in self._rounds(round, suffix)[:-2]:
            path.unlink()
