"""A Lightning module as a learner."""

import tempfile
from pathlib import Path
from typing import Any

import lightning
import torch
from torch import distributed
from torch.utils.data import DataLoader, Dataset

from fedjury.protocol.errors import PermanentError
from fedjury.roles.learner import Learner, Round

QUIET = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")


class _Pause(lightning.Callback):  # type: ignore[misc]
    """The trainer is set up for the whole job, since schedules ask it how long that is."""

    def __init__(self, epochs: int) -> None:
        self._left = epochs

    def on_train_epoch_end(self, trainer: lightning.Trainer, _: lightning.LightningModule) -> None:
        self._left -= 1
        trainer.should_stop |= not self._left


class LightningLearner(Learner):
    """Give `model`, which returns the module, and `data`.

    Each round resumes the site's last one, optimisers and schedules included, with the new weights.
    """

    def loader(self, data: Dataset[Any]) -> Any:
        return DataLoader(data, self.settings.batch_size, shuffle=True)

    def options(self) -> dict[str, Any]:
        """Further arguments of `lightning.Trainer`, such as `precision`."""
        return {}

    def fit(self, model: Any, data: Dataset[Any], round: Round) -> None:
        device, earlier = next(model.parameters()).device, round.state.get("checkpoint")
        usual = dict.fromkeys(QUIET, False) | {
            "accelerator": device.type,
            "devices": [device.index] if device.type == "cuda" else 1,
            "limit_val_batches": 0,
        }
        if distributed.is_available() and distributed.is_initialized():
            usual |= {"devices": distributed.get_world_size(), "strategy": "ddp"}
        options: dict[str, Any] = usual | self.options()
        epochs = self.settings.epochs
        if taken := sorted({"max_epochs", "min_epochs", "min_steps"} & {*options}):
            raise PermanentError(f"the job's `epochs` and `rounds` set {taken[0]}; leave it out")
        own = options.get("callbacks") or []
        options["callbacks"] = [*(own if isinstance(own, list) else [own]), _Pause(epochs)]
        trainer = lightning.Trainer(**options, max_epochs=round.rounds * epochs)
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "round.ckpt")
            if earlier:
                torch.save(earlier | {"state_dict": model.state_dict()}, file)
            resumed = file if earlier else None
            trainer.fit(model, self.loader(data), ckpt_path=resumed, weights_only=False)
            trainer.save_checkpoint(file, weights_only=False)
            if trainer.is_global_zero:
                round.state["checkpoint"] = torch.load(file, weights_only=False) | {
                    "state_dict": {}
                }
