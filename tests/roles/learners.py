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


class Habits(Learner):
    """Its subclasses' loops do what people's loops do."""

    classes = ("low", "high")

    def model(self):
        return nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))

    def data(self, path):
        x = torch.randn(100, 2, generator=torch.Generator().manual_seed(0))
        return torch.utils.data.TensorDataset(x, (x.sum(1) > 0).long())

    def step(self, model, data, optimizer):
        x, y = torch.utils.data.default_collate(list(data))
        optimizer.zero_grad()
        self.loss(model(x), y).backward()
        optimizer.step()

    def fit(self, model, data, round):
        optimizer = torch.optim.Adam(model.parameters(), 0.1 / 2 ** (round.number - 1))
        if round.state:
            optimizer.load_state_dict(round.state)
            optimizer.param_groups[0]["lr"] /= 2
        self.step(model, data, optimizer)
        round.state.update(optimizer.state_dict())


class KeepsObjects(Habits):
    def fit(self, model, data, round):
        if not round.state:
            optimizer = round.state["optimizer"] = torch.optim.Adam(model.parameters(), 0.1)
            round.state["schedule"] = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: 0.5**n)
        self.step(model, data, round.state["optimizer"])
        round.state["schedule"].step()


class ReturnsWrapper(Habits):
    def fit(self, model, data, round):
        super().fit(wrapped := nn.DataParallel(model), data, round)
        return wrapped


class LeavesItWide(Habits):
    def fit(self, model, data, round):
        super().fit(model, data, round)
        model.double()


class WarmsUp(Habits):
    def fit(self, model, data, round):
        if round.number == 1:
            model[0].requires_grad_(False)
        self.step(model, data, torch.optim.SGD(model.parameters(), 0.1))


class Thaws(Habits):
    def fit(self, model, data, round):
        super().fit(model.requires_grad_(), data, round)


class KeepsAFile(Habits):
    def fit(self, model, data, round):
        round.state["rows"] = (row for row in data)


class SplitsAPatient(Volumes):
    def data(self, path):
        items = super().data(path)
        return items[:61], items[61:]
