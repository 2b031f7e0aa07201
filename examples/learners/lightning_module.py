"""A Lightning module. Only `Digits` and its import are for fedjury."""

import lightning
import torch
from digits_parts import load, network

from fedjury.roles.adapters.lightning import LightningLearner


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = network()

    def forward(self, x):
        return self.layers(x)

    def training_step(self, batch):
        return torch.nn.functional.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.98)]


class Digits(LightningLearner):
    classes = tuple("0123456789")
    model = Classifier
    data = staticmethod(load)
