"""The trainer: it trains the round's model on a site's data, and stores the result as an update.

The daemon signs the update's hash; nothing here has a key.
"""

import dataclasses
from pathlib import Path

import numpy as np

from fedjury.protocol import tensors, work
from fedjury.protocol.tensors import Array, Layout, Model, Tensor
from fedjury.roles.adversary import Adversary, HookContext
from fedjury.roles.data import additions
from fedjury.roles.data.census import Census
from fedjury.roles.learner import Learner
from fedjury.roles.loop import Loop, Round
from fedjury.roles.privacy.refusals import check_private
from fedjury.roles.privacy.training import PrivateLoop
from fedjury.roles.pytorch.training import exact_loop
from fedjury.roles.pytorch.weights import load_weights
from fedjury.roles.runtime.workspace import LoadedWorkload, Workspace, seed_from
from fedjury.roles.storage.models import digest_of
from fedjury.roles.workloads.inherited import check_described


class Trainer:
    def __init__(self, workspace: Workspace, adversary: Adversary) -> None:
        self._workspace, self._adversary = workspace, adversary

    def prepare(self, request: work.Prepare) -> work.Prepared:
        """Complete a new job's settings and make its starting model, at the submitter."""
        workspace = self._workspace
        census = Census(workspace.gate, request.privacy_cost) if request.privacy_cost else None
        weights = Path(request.weights) if request.weights else None
        draft = workspace.starting_from(weights, request.workload, request.validates)
        # The segmenter takes no scaling from the submitter.
        if request.validates and draft.name not in (*workspace.config.workloads, "segmenter"):
            check_described(draft)
        spec = workspace.complete(draft, bool(census), census=census)
        workload = workspace.workload(spec)
        network = workspace.network(workload, request.seed)
        if request.start:
            # Not the submitter's own local tensors: the starting model goes to every site.
            workspace.restore(network, request.start, None)
        if weights:
            load_weights(network, weights, workload, whole=request.validates)
        network.check_finite()
        model = workspace.models.put(network.view(network.layout))
        layout, spent = network.layout, census.spent if census else 0.0
        return work.Prepared(
            spec, model, layout.file_bytes, spent, layout.of_update(model).file_bytes
        )

    def check_data(self, request: work.CheckData) -> work.DataChecked:
        state, spec = Path(self._workspace.config.state), request.workload
        earlier = additions.listed(state, spec, request.parent) if request.parent else []
        additions.add(state, spec, request.job, [*earlier, *map(Path, request.added)])
        loaded = self._workspace.load(spec, request.job, refresh=True)
        if request.private:
            check_private(loaded.workload, loaded.network, loaded.data)
        own = self._workspace.local(request.job)
        inherited = self._workspace.local(request.parent).latest() if request.parent else None
        # The parent's may have been trained without noise, and this job's reports depend on them.
        if inherited and not own.latest() and not request.private:
            own.save(0, inherited)
        patients = loaded.data.count_patients(loaded.data.train)
        return work.DataChecked(patients, sum(t.size for t in loaded.network.of_kind("parameter")))

    def _begin(self, request: work.Train) -> tuple[LoadedWorkload, Layout, Loop, Round]:
        workspace = self._workspace
        loaded = workspace.load(request.workload, request.job, refresh=True)
        if isinstance(loaded.workload, Learner):  # Its loop may do anything to a module.
            loaded = dataclasses.replace(loaded, network=workspace.network(loaded.workload))
        network, context = loaded.network, HookContext(workspace.config.member, request.round)
        local = workspace.local(request.job)
        layout = workspace.restore(network, request.base, local.latest(request.round - 1))

        loop = self._loop(request, loaded, context)
        seed = seed_from(request.seed, context.member, context.round)
        rounds = max(request.round, request.rounds)
        state = local.state(request.round - 1, network.module)
        return loaded, layout, loop, Round(request.round, rounds, request.trainers, seed, state)

    def assist(self, request: work.Train) -> None:
        """Train as a further process of this site's worker, which tests and stores nothing."""
        loaded, _layout, loop, round = self._begin(request)
        for _ in loop.fit(loaded.network.module, round):
            pass

    def train(self, request: work.Train) -> work.Trained:
        workspace, (loaded, layout, loop, round) = self._workspace, self._begin(request)
        network, context = loaded.network, HookContext(workspace.config.member, request.round)
        local = workspace.local(request.job)
        epochs = tuple(
            work.Epoch(digest_of(network.view(layout)), loop.evaluate(network.module))
            for _ in loop.fit(network.module, round)
        )
        local.save_state(request.round, round.state, network.module)
        if own := network.of_kind("local"):
            local.save(request.round, network.view(Layout(own)))
        base = workspace.models.open(request.base)
        trained = _apply_hook(self._adversary, context, base, network.view(layout))
        update = workspace.models.put(trained)

        if (private := bool(request.privacy_cost)) not in loaded.versions:
            contents = loaded.data.contents.tobytes()
            loaded.versions[private] = workspace.versions.record(loaded.spec, contents, private)
        examples = self._adversary.claimed_size(context, loop.size)
        return work.Trained(update, examples, loaded.versions[private], epochs)

    def _loop(self, request: work.Train, loaded: LoadedWorkload, context: HookContext) -> Loop:
        workload = loaded.workload.with_class_counts(request.class_counts)
        network, data = loaded.network, loaded.data
        if not request.privacy_cost:  # An exact update is an exact figure too.
            data = dataclasses.replace(data, train=loaded.if_enough(data.train))
        labels = self._adversary.training_labels(context, data.y[data.train], len(workload.classes))
        if not request.privacy_cost:
            evaluator = loaded.evaluator(loaded.reportable())
            return exact_loop(workload)(workload, network, data, labels, evaluator)
        check_private(loaded.workload, network, data)
        rest = loaded.features.skip(workload, network)
        return PrivateLoop(self._workspace.gate, request.privacy_cost, *rest, labels)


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
