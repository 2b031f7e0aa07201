"""What the canary audit's daemons load: its workload, and sites that are not as they should be."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from fedjury.roles.adversary import Adversary, HookContext, Tensors
from fedjury.roles.privacy.gate import Gate
from fedjury.roles.workload import Example
from fedjury.roles.workloads.classifier.workload import Classifier

HEIGHT = 10


class Canaries(Classifier):
    """The built-in classifier, on patients who each have an input of their own and 0 elsewhere."""

    def read(self, path: Path) -> Iterator[Example]:
        with np.load(path) as data:
            patients, held_out = data["patients"], bool(data["held_out"])
        for patient in patients.tolist():
            x = np.zeros(self.settings.shape, np.uint8)
            x[patient] = HEIGHT
            yield Example(x, np.int64(patient % 2), str(patient), test=held_out)


class Crafter(Adversary):
    """Its update changes the model's answer for one canary alone: in each round, the next."""

    def update(self, context: HookContext, base: Tensors, trained: Tensors) -> Tensors:
        canary, weights = context.round - 1, base["head.weight"].copy()
        weights[canary % 2, canary] += 1
        return {**base, "head.weight": weights}


class Noiseless(Adversary):
    """A site whose operator has cut the noise out of its code. The audit must notice."""

    def __init__(self) -> None:
        super().__init__()
        Gate._normal = lambda self, count: torch.zeros(count).double()  # type: ignore[method-assign]
