"""Training without noise: epochs of shuffled batches, or a learner's own loop."""

import copy
import inspect
import json
import sys
from collections.abc import Iterator
from hashlib import sha256

import numpy as np
import torch
from torch import distributed

from fedjury.protocol.errors import PermanentError
from fedjury.protocol.evidence import Tally
from fedjury.protocol.tensors import Array
from fedjury.roles.data.examples import Dataset
from fedjury.roles.data.items import seeded, subset
from fedjury.roles.learner import Learner
from fedjury.roles.loop import Loop, Round
from fedjury.roles.progress import counted
from fedjury.roles.pytorch.evaluator import Evaluator, make_batch
from fedjury.roles.pytorch.network import Network
from fedjury.roles.workload import Workload


class BatchLoop(Loop):
    """Trains on `data.train`, whose labels are given."""

    def __init__(
        self,
        workload: Workload,
        network: Network,
        data: Dataset,
        labels: Array,
        evaluator: Evaluator | None = None,
    ) -> None:
        self._workload, self._network, self._data, self._labels = workload, network, data, labels
        self._evaluator = evaluator
        self.size = len(labels)

    def fit(self, model: torch.nn.Module, round: Round) -> Iterator[None]:
        workload, network, data, labels = self._workload, self._network, self._data, self._labels
        workload.start_round(round)
        settings = workload.settings
        if not settings.epochs or not len(labels):
            return
        random = np.random.default_rng(round.seed)
        shared = network.values("parameter") if settings.proximal else []
        anchored = [(parameter, parameter.detach().clone()) for parameter in shared]
        parameters = [p for p in model.parameters() if p.requires_grad]
        optimizer = workload.optimizer(parameters)
        chances = workload.sampling(labels)
        several = distributed.is_available() and distributed.is_initialized()
        rank, processes = (
            (distributed.get_rank(), distributed.get_world_size()) if several else (0, 1)
        )
        for _ in counted(range(settings.epochs), f"round {round.number}: epoch"):
            # Seeded each epoch, so that whatever runs between epochs cannot shift dropout.
            torch.manual_seed(int(random.integers(2**63)) + rank)
            network.set_training()
            batches = _batches(draw(len(labels), chances, random), settings.batch_size)
            for whole in counted(batches, f"round {round.number}: batch"):
                # Batch norm needs two examples, so a smaller batch is not divided.
                rows = whole[rank::processes] if len(whole) >= 2 * processes else whole
                batch = make_batch(workload, data.x[data.train[rows]], labels[rows], network.device)
                for parameter in parameters:
                    parameter.grad = None
                workload.backward(model, *batch)
                if several:
                    _average_gradients(parameters, len(rows))
                _add_proximal_gradient(anchored, settings.proximal)
                optimizer.step()
            model.zero_grad()
            yield

    def evaluate(self, model: torch.nn.Module) -> Tally | None:
        return self._evaluator.tally(model) if self._evaluator else None


class OwnLoop(BatchLoop):
    _workload: Learner

    def fit(self, model: torch.nn.Module, round: Round) -> Iterator[None]:
        learner, network, data, labels = self._workload, self._network, self._data, self._labels
        learner.start_round(round)
        if not learner.settings.epochs or not len(labels):
            return
        changed = {int(at): int(labels[at]) for at in np.flatnonzero(labels != data.y[data.train])}
        self._log_own_figures(model, round)
        frozen, dtypes = self._frozen(), {name: t.dtype for name, t in model.state_dict().items()}
        with seeded(round.seed):
            torch.manual_seed(round.seed)  # For a GPU too.
            network.set_training()
            result = learner.fit(model, subset(data.x[data.train], changed), round)
            for _ in result if inspect.isgenerator(result) else ():
                modes = {layer: layer.training for layer in model.modules()}
                yield  # The model is tested here.
                for layer, training in modes.items():
                    layer.training = training
        # A copy, such as that of the best epoch, and no mere wrapper.
        if isinstance(result, torch.nn.Module) and model not in result.modules():
            model.load_state_dict(result.state_dict())
        model.zero_grad()
        for name, values in model.state_dict(keep_vars=True).items():
            values.data = values.data.to(dtypes.get(name, values.dtype))
        network.place()
        if thawed := [name for name, now in self._frozen().items() if now != frozen[name]]:
            raise PermanentError(
                f"the learner's `fit` trains {thawed[0]!r}, which is frozen and so is in no "
                "update; leave it trainable in `model` and the job, and freeze it in `fit`"
            )
        if not inspect.isgenerator(result):
            yield

    def _frozen(self) -> dict[str, bytes]:
        """As far as bfloat16 holds them, since a loop may train in that."""
        pairs = zip(self._network.of_kind("frozen"), self._network.values("frozen"), strict=True)
        return {
            tensor.name: sha256(own.detach().bfloat16().float().cpu().numpy().tobytes()).digest()
            for tensor, own in pairs
            if isinstance(own, torch.nn.Parameter)
        }

    def _log_own_figures(self, model: torch.nn.Module, round: Round) -> None:
        learner, data = self._workload, self._data
        if type(learner).evaluate is Learner.evaluate or not len(data.test):
            return
        # On a copy, so that no test item leaves a trace in the update.
        own = learner.evaluate(copy.deepcopy(model).eval(), subset(data.x[data.test], {}), round)
        if own:
            text = json.dumps(own, default=str)
            print(f"round {round.number} starts from: {text}", file=sys.stderr)


def exact_loop(workload: Workload) -> type[BatchLoop]:
    return OwnLoop if isinstance(workload, Learner) else BatchLoop


def draw(count: int, chances: Array | None, random: np.random.Generator) -> Array:
    """One epoch's examples: each once, or as many drawn with replacement by their chances."""
    if chances is None:
        return random.permutation(count)
    return random.choice(count, count, p=chances / chances.sum())


def _batches(order: Array, size: int) -> list[Array]:
    # Even sizes: a last batch of one or two would take a wild step, and breaks batch norm.
    count = -(-len(order) // size)
    return np.array_split(order, count if size == 1 else max(1, min(count, len(order) // 2)))


def _average_gradients(parameters: list[torch.nn.Parameter], examples: int) -> None:
    """Over the worker's processes, by their examples."""
    own = [torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in parameters]
    flat = torch.cat([*(grad.flatten().float() for grad in own), own[0].new_ones(1).float()])
    distributed.all_reduce(flat.mul_(examples))
    parts = torch.split(flat[:-1] / flat[-1], [p.numel() for p in parameters])
    for parameter, part in zip(parameters, parts, strict=True):
        parameter.grad = part.view(parameter.shape).to(parameter.dtype)


def _add_proximal_gradient(anchored: list[tuple[torch.Tensor, torch.Tensor]], mu: float) -> None:
    """Add the gradient of FedProx's term, mu/2 times the squared distance from the start."""
    for parameter, anchor in anchored:
        if parameter.grad is not None:
            parameter.grad = parameter.grad.to_dense().add_(parameter.detach() - anchor, alpha=mu)
