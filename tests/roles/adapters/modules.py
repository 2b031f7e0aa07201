"""Learners that ask their framework about the whole run."""

import lightning
import torch
from torch import distributed, nn
from torch.utils.data import DataLoader, DistributedSampler

from fedjury.roles.adapters.lightning import LightningLearner
from tests.roles.learners import Habits


class OneCycle(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(2, 2)

    def forward(self, x):
        return self.layer(x)

    def training_step(self, batch):
        # One batch holds all of about 80 examples, unless two processes share them.
        assert (len(batch[1]) <= 50) == distributed.is_initialized()
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.1)
        steps = self.trainer.estimated_stepping_batches
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.5, steps)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def even(data):
    """So that two processes' halves are of one size."""
    return list(data)[: len(data) // 2 * 2]


class Cycled(LightningLearner):
    classes, model, data = Habits.classes, OneCycle, Habits.data

    def loader(self, data):
        return DataLoader(even(data), 1000)


class Parallel(Habits):
    def fit(self, model, data, round):
        data = even(data)
        if distributed.is_initialized():
            model = nn.parallel.DistributedDataParallel(model)
            data = [data[index] for index in DistributedSampler(data)]
        super().fit(model, data, round)
        return model
