"""The tensors that a site trains for itself and never sends."""

from pathlib import Path

from fedjury.protocol.tensors import Model, serialise
from fedjury.roles.storage import files
from fedjury.roles.storage.models import ModelFile


class LocalTensors:
    """One job's, as they stood after each of the last rounds that this site trained in."""

    def __init__(self, state: Path, job: bytes, durable: bool = True) -> None:
        self._folder = state / "local" / job.hex()
        self._durable = durable

    def _rounds(self, up_to: int | None) -> list[Path]:
        saved = sorted(self._folder.glob("*.safetensors"))
        return [path for path in saved if up_to is None or int(path.stem) <= up_to]

    def latest(self, up_to: int | None = None) -> Model | None:
        saved = self._rounds(up_to)
        return ModelFile(saved[-1]) if saved else None

    def save(self, round: int, model: Model) -> None:
        files.write(self._folder / f"{round:08}.safetensors", serialise(model), self._durable)
        # The one before stays, so that this round can be trained again after a crash.
        for path in self._rounds(round)[:-2]:
            path.unlink()
