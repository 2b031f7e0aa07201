"""A Flower client. Only `Digits` and its import are for fedjury."""

import torch
from digits_parts import load, network
from flwr.client import NumPyClient
from script import train

from fedjury.roles.adapters.flower import FlowerLearner


class Client(NumPyClient):
    def __init__(self, model, data):
        self.model, self.data = model, data

    def load(self, parameters):
        names = self.model.state_dict()
        self.model.load_state_dict(dict(zip(names, map(torch.tensor, parameters), strict=True)))

    def fit(self, parameters, config):
        self.load(parameters)
        train(self.model, self.data, config["local_epochs"])
        return [tensor.numpy() for tensor in self.model.state_dict().values()], len(self.data), {}

    def evaluate(self, parameters, config):
        self.load(parameters)
        x, y = torch.utils.data.default_collate(list(self.data))
        with torch.no_grad():
            logits = self.model(x)
        accuracy = (logits.argmax(1) == y).float().mean().item()
        return torch.nn.functional.cross_entropy(logits, y).item(), len(y), {"accuracy": accuracy}


class Digits(FlowerLearner):
    classes = tuple("0123456789")
    model = staticmethod(network)
    data = staticmethod(load)
    client = Client
