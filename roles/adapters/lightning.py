"""A Lightning module as a learner."""

import tempfile
from pathlib import Path
from typing import Any

import lightning
import torch
from torch.utils.data import DataLoader, Dataset

from fedjury.roles.learner import Learner, Round

QUIET = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")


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
        round.state["epochs"] = round.state.get("epochs", 0) + self.settings.epochs
        usual = dict.fromkeys(QUIET, False) | {
            "accelerator": device.type,
            "devices": [device.index] if device.type == "cuda" else 1,
            "limit_val_batches": 0,
        }
        trainer = lightning.Trainer(**usual | self.options(), max_epochs=round.state["epochs"])
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "round.ckpt")
            if earlier:
                torch.save(earlier | {"state_dict": model.state_dict()}, file)
            resumed = file if earlier else None
            trainer.fit(model, self.loader(data), ckpt_path=resumed, weights_only=False)
            trainer.save_checkpoint(file, weights_only=False)
            round.state["checkpoint"] = torch.load(file, weights_only=False) | {"state_dict": {}}
