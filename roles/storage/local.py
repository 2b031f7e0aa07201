"""What a site keeps and never sends: its own tensors and model, and its loop's state."""

import io
import pickle
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import cloudpickle
import torch
from safetensors.torch import load, save

from fedjury.protocol.codec import digest
from fedjury.protocol.errors import FedjuryError, PermanentError
from fedjury.protocol.tensors import Model, serialise
from fedjury.roles.storage import files
from fedjury.roles.storage.models import ModelFile, hash_file


def _parts(module: torch.nn.Module) -> dict[str, object]:
    """A state refers to these by name. With copies, a kept optimiser would train nothing."""
    return dict(module.named_modules()) | dict(module.named_parameters())


def _hash_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.hash")


def _checked(path: Path) -> Path:
    """Raises FedjuryError. 0.1.0 saved no hash, and a crash can come before it."""
    saved = _hash_path(path).read_bytes() if _hash_path(path).exists() else b""
    if saved and saved != hash_file(path).digest():
        raise FedjuryError(
            f"{path} is damaged, and no other site has it; check the disk, and restore the file, "
            "or delete it to go on from the round before"
        )
    return path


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
        return ModelFile(_checked(saved[-1])) if saved else None

    def save(self, round: int, model: Model) -> None:
        self._write(round, ".safetensors", serialise(model))

    def state(self, up_to: int, module: torch.nn.Module) -> dict[str, Any]:
        if not (saved := self._rounds(up_to, ".state")):
            return {}

        class Reader(pickle.Unpickler):  # Only this site's own workload writes the file.
            persistent_load = _parts(module).__getitem__

        with _checked(saved[-1]).open("rb") as file:
            return dict(Reader(file).load())

    def save_state(self, round: int, state: dict[str, Any], module: torch.nn.Module) -> None:
        """Raises PermanentError."""
        if not (state or self._rounds(round, ".state")):
            return
        names = {id(part): name for name, part in _parts(module).items()}

        class Writer(cloudpickle.Pickler):  # type: ignore[misc]
            def persistent_id(self, part: object) -> str | None:
                return names.get(id(part))

        try:
            Writer(buffer := io.BytesIO()).dump(state)
        except (pickle.PicklingError, TypeError, RuntimeError) as error:
            raise PermanentError(f"`round.state` cannot be saved: {error}; take that out") from None
        self._write(round, ".state", [buffer.getvalue()])

    def save_own(self, module: torch.nn.Module) -> bytes:
        """Keep a model that the site has trained alone, and return its hash."""
        state = {name: t.cpu().contiguous().clone() for name, t in module.state_dict().items()}
        name = digest("own model", content := save(state))
        files.write(self._folder / f"{name.hex()}.own", [content], self._durable)
        return name

    def own(self, name: bytes) -> dict[str, torch.Tensor]:
        """Raises FedjuryError."""
        path = self._folder / f"{name.hex()}.own"
        if not path.is_file() or digest("own model", content := path.read_bytes()) != name:
            raise FedjuryError(
                f"this site's own model, {path}, is missing or altered; run `fedjury compare` "
                "and then `fedjury deploy --own` again"
            )
        return load(content)

    def _write(self, round: int, suffix: str, parts: Iterable[Any]) -> None:
        written = self._folder / f"{round:08}{suffix}"
        _hash_path(written).unlink(missing_ok=True)
        files.write(written, parts, self._durable)
        files.write(_hash_path(written), [hash_file(written).digest()], self._durable)
        # The one before stays, so that this round can be trained again after a crash.
        for path in self._rounds(round, suffix)[:-2]:
            _hash_path(path).unlink(missing_ok=True)
            path.unlink()
