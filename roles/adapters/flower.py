"""A Flower `NumPyClient` of a torch model as a learner. Nothing else of Flower runs."""

from abc import abstractmethod
from typing import Any

import torch
from torch.utils.data import Dataset

from fedjury.protocol.errors import PermanentError
from fedjury.roles.learner import Learner, Round


class FlowerLearner(Learner):
    """Give `model`, `data` and `client`. Its arrays are the `state_dict`'s, in that order."""

    @abstractmethod
    def client(self, model: Any, data: Dataset[Any]) -> Any:
        """A `NumPyClient` that trains, or evaluates, on this data."""

    def config(self, round: Round) -> dict[str, Any]:
        """What a strategy's `on_fit_config_fn` would give."""
        return {"server_round": round.number, "local_epochs": self.settings.epochs}

    def evaluate(self, model: Any, data: Dataset[Any], round: Round) -> dict[str, Any]:
        arrays = [tensor.cpu().numpy().copy() for tensor in model.state_dict().values()]
        loss, examples, metrics = self.client(model, data).evaluate(arrays, self.config(round))
        return {"loss": loss, "examples": examples, **metrics} if examples else {}

    def fit(self, model: Any, data: Dataset[Any], round: Round) -> None:
        before = {name: t.cpu().numpy().copy() for name, t in model.state_dict().items()}
        after, _, _ = self.client(model, data).fit(list(before.values()), self.config(round))
        if [array.shape for array in after] != [array.shape for array in before.values()]:
            raise PermanentError(
                "the Flower client's `fit` must return the arrays of the model's state_dict, "
                "in their order"
            )
        model.load_state_dict(dict(zip(before, map(torch.tensor, after), strict=True)))
