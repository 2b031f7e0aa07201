"""Learners for the tests: segmenting volumes that differ in size."""

import random

import numpy as np
import torch
from torch import nn

from fedjury.roles.learner import Example, Learner, Metric


class Volumes(Learner):
    metrics = (Metric("dice", 1000, 1000, True), Metric("loss", 1000, 1000, False))

    def model(self):
        return nn.Conv3d(1, 1, 1)

    def data(self, path):
        draw = np.random.default_rng(int(path.stem[-1]))
        masks = [np.float32(draw.random((1, *draw.integers(3, 5, 3))) < 0.3) for _ in range(80)]
        return [
            {"scan": mask + np.float32(draw.normal(0, 0.1, mask.shape)), "mask": mask, "id": n // 2}
            for n, mask in enumerate(masks)
        ]

    def example(self, item):
        return Example({"scan": item["scan"]}, item["mask"], f"patient {item['id']}")

    def infer(self, model, inputs):
        return model(inputs["scan"])

    def measure(self, outputs, y):
        def dice(found):
            return 2 * (found * y).flatten(1).sum(1) / (found + y).flatten(1).sum(1)

        return dice((outputs > 0).float()), 1 - dice(outputs.sigmoid())

    def fit(self, model, data, round):
        optimizer = torch.optim.Adam(model.parameters(), 0.05)
        round.state["rounds"] = [*round.state.get("rounds", ()), round.number]
        round.state["patients"] = {item["id"] for item in data}
        for _ in range(2):
            assert model.training
            for item in torch.utils.data.DataLoader(data, shuffle=True):
                optimizer.zero_grad()
                noise = 0.01 * (random.random() + np.random.rand())
                self.loss(model(item["scan"] + noise), item["mask"]).backward()
                optimizer.step()
            yield


class Jittered(Volumes):
    def example(self, item):
        return Example({"scan": item["scan"] + np.random.rand()}, item["mask"])


class JitteredForTraining(Volumes):
    def data(self, path):
        items = super().data(path)
        return Noisy(items[:60]), items[60:]


class Noisy(list):
    def __getitem__(self, index):
        item = super().__getitem__(index)
        return item | {"scan": item["scan"] + 0.01 * random.random()}
