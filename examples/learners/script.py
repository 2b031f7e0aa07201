"""A plain training script. Only `Digits` and its import are for fedjury."""

import sys

import torch
from digits_parts import load, network
from torch.utils.data import DataLoader

from fedjury.roles.learner import Learner


def train(model, data, epochs):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    for _ in range(epochs):
        for x, y in DataLoader(data, batch_size=32, shuffle=True):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(x + 0.05 * torch.randn_like(x)), y).backward()
            optimizer.step()


class Digits(Learner):
    classes = tuple("0123456789")
    model = staticmethod(network)
    data = staticmethod(load)

    def fit(self, model, data, round):
        train(model, data, self.settings.epochs)


if __name__ == "__main__":
    train(network(), load(sys.argv[1]), epochs=20)
