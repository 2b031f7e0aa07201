"""The trainer: it trains the round's model on a site's data, and stores the result as an update.

The daemon signs the update's hash; nothing here has a key.
"""

import dataclasses
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from fedjury.protocol import tensors, work
from fedjury.protocol.privacy.accounting import rough
from fedjury.protocol.tensors import Array, Layout, Model, Tensor
from fedjury.roles.adversary import Adversary, HookContext
from fedjury.roles.data.examples import Dataset
from fedjury.roles.privacy.per_example import check_private
from fedjury.roles.privacy.training import train_privately
from fedjury.roles.pytorch.evaluator import make_batch
from fedjury.roles.pytorch.network import Network
from fedjury.roles.pytorch.weights import load_weights
from fedjury.roles.runtime.workspace import Workspace, seed_from
from fedjury.roles.storage.models import digest_of
from fedjury.roles.workload import Workload


class Trainer:
    def __init__(self, workspace: Workspace, adversary: Adversary) -> None:
        self._workspace, self._adversary = workspace, adversary

    def prepare(self, request: work.Prepare) -> work.Prepared:
        """Complete a new job's settings and make its starting model, at the submitter."""
        workspace = self._workspace
        spec = workspace.complete(request.workload, request.private)
        workload = workspace.workload(spec)
        network = workspace.network(workload, request.seed)
        if request.start:
            # Not the submitter's own local tensors: the starting model goes to every site.
            workspace.restore(network, request.start, None)
        if request.weights:
            load_weights(network, Path(request.weights), workload)
        network.check_finite()
        model = workspace.models.put(network.view(network.layout))
        return work.Prepared(spec, model, network.layout.file_bytes)

    def check_data(self, request: work.CheckData) -> work.DataChecked:
        loaded = self._workspace.load(request.workload, refresh=True)
        if request.private:
            check_private(loaded.workload, loaded.network, loaded.data)
        own = self._workspace.local(request.job)
        inherited = self._workspace.local(request.parent).latest() if request.parent else None
        if inherited and not own.latest():
            own.save(0, inherited)
        patients = loaded.data.count_patients(loaded.data.train)
        return work.DataChecked(patients, sum(t.size for t in loaded.network.of_kind("parameter")))

    def train(self, request: work.Train) -> work.Trained:
        workspace = self._workspace
        loaded = workspace.load(request.workload, refresh=True)
        workload = loaded.workload.with_class_counts(request.class_counts)
        network, data = loaded.network, loaded.data
        if not request.privacy_cost:  # An exact update is an exact figure too.
            data = dataclasses.replace(data, train=loaded.if_enough(data.train))
        context = HookContext(workspace.config.member, request.round)
        local = workspace.local(request.job)
        layout = workspace.restore(network, request.base, local.latest(request.round - 1))

        labels = self._adversary.training_labels(context, data.y[data.train], len(workload.classes))
        if private := bool(request.privacy_cost):
            check_private(workload, network, data)
            evaluator, size = None, rough(data.count_patients(data.train))
            cost = request.privacy_cost
            training = train_privately(workspace.gate, cost, workload, network, data, labels)
        else:
            evaluator, size = loaded.evaluator(loaded.reportable()), len(data.train)
            seed = seed_from(request.seed, context.member, context.round)
            training = train_epochs(workload, network, data, labels, seed)
        epochs = tuple(
            work.Epoch(
                digest_of(network.view(layout)),
                evaluator.tally(network.module) if evaluator else None,
            )
            for _ in training
        )
        if own := network.of_kind("local"):
            local.save(request.round, network.view(Layout(own)))
        base = workspace.models.open(request.base)
        trained = _apply_hook(self._adversary, context, base, network.view(layout))
        update = workspace.models.put(trained)

        if private not in loaded.versions:
            contents = data.contents.tobytes()
            loaded.versions[private] = workspace.versions.record(loaded.spec, contents, private)
        examples = self._adversary.claimed_size(context, size)
        return work.Trained(update, examples, loaded.versions[private], epochs)


def train_epochs(
    workload: Workload, network: Network, data: Dataset, labels: Array, seed: int
) -> Iterator[None]:
    """Train on `data.train`, whose labels are given, and yield after each epoch."""
    settings = workload.settings
    if not settings.epochs or not len(labels):
        return
    random = np.random.default_rng(seed)
    shared = network.values("parameter") if settings.proximal else []
    anchored = [(parameter, parameter.detach().clone()) for parameter in shared]
    parameters = [p for p in network.module.parameters() if p.requires_grad]
    optimizer = workload.optimizer(parameters)
    chances = workload.sampling(labels)
    for _ in range(settings.epochs):
        # Seeded each epoch, so that whatever runs between epochs cannot shift dropout.
        torch.manual_seed(int(random.integers(2**63)))
        network.set_training()
        for rows in _batches(draw(len(labels), chances, random), settings.batch_size):
            batch = make_batch(workload, data.x[data.train[rows]], labels[rows], network.device)
            for parameter in parameters:
                parameter.grad = None
            workload.backward(network.module, *batch)
            _add_proximal_gradient(anchored, settings.proximal)
            optimizer.step()
        network.module.zero_grad()
        yield


def draw(count: int, chances: Array | None, random: np.random.Generator) -> Array:
    """One epoch's examples: each once, or as many drawn with replacement by their chances."""
    if chances is None:
        return random.permutation(count)
    return random.choice(count, count, p=chances / chances.sum())


def _batches(order: Array, size: int) -> list[Array]:
    # Even sizes: a last batch of one or two would take a wild step, and breaks batch norm.
    count = -(-len(order) // size)
    return np.array_split(order, count if size == 1 else max(1, min(count, len(order) // 2)))


def _add_proximal_gradient(anchored: list[tuple[torch.Tensor, torch.Tensor]], mu: float) -> None:
    """Add the gradient of FedProx's term, mu/2 times the squared distance from the start."""
    for parameter, anchor in anchored:
        if parameter.grad is not None:
            parameter.grad = parameter.grad.to_dense().add_(parameter.detach() - anchor, alpha=mu)


def _arrays(model: Model, layout: Layout) -> dict[str, Array]:
    return {
        t.name: tensors.numbers(tensors.whole(model, t), t.dtype).reshape(t.shape) for t in layout
    }


def _apply_hook(adversary: Adversary, context: HookContext, base: Model, trained: Model) -> Model:
    """The tensors from the adversary's `update`, each in the dtype expected under its name."""
    # Left as it is, the hook changes nothing, and is not worth two copies of the model.
    if getattr(adversary.update, "__func__", None) is Adversary.update:
        return trained
    expected = trained.layout
    layout, stored = [], {}
    for name, values in adversary.update(
        context, _arrays(base, expected), _arrays(trained, expected)
    ).items():
        like = expected.tensors.get(name, Tensor(name, "F32", ()))
        layout.append(Tensor(name, like.dtype, np.shape(values), like.kind))
        flat = np.ravel(values)
        with np.errstate(all="ignore"):
            floating = like.dtype in tensors.LARGEST
            stored[name] = (
                tensors.rounded(flat, like.dtype)
                if floating
                else flat.astype(tensors.STORAGE[like.dtype])
            )
    return tensors.in_memory(Layout(layout, expected.rest), stored)
