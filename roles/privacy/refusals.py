"""Which workloads can be private. It is found on made-up examples, so a refusal tells of none."""

import numpy as np
import torch

from fedjury.protocol.errors import PermanentError
from fedjury.protocol.tensors import Array
from fedjury.roles.data.examples import Dataset
from fedjury.roles.learner import Learner
from fedjury.roles.privacy.per_example import factored_gradients, gradients, measurements, on_device
from fedjury.roles.pytorch.network import Network
from fedjury.roles.workload import Workload
from fedjury.roles.workloads.classifier.workload import Classifier


def refuse_own_loop(workload: Workload) -> None:
    if isinstance(workload, Learner):
        raise _refusal(
            "a learner's own loop does not clip each patient's gradient",
            "write it as a `Workload`, which fedjury trains",
        )


def check_private(workload: Workload, network: Network, data: Dataset) -> None:
    """Raise PermanentError unless the workload can run privately."""
    refuse_own_loop(workload)
    x, y = np.zeros_like(data.x[[0, 0]]), np.zeros_like(data.y[[0, 0]])
    x[1] = 1
    kind = type(workload)
    if kind.backward not in (Workload.backward, Classifier.backward):
        raise _refusal("its workload overrides `backward`", "move that into `model` and `loss`")
    by_class = workload.classes and workload.wants_class_counts
    if kind.sampling not in (Workload.sampling, Classifier.sampling) and not by_class:
        raise _refusal(
            "its workload's `sampling` lets one patient change another's weight",
            "weigh the classes by `with_class_counts`",
        )
    if workload.settings.max_test_examples:
        raise _refusal("it tests only some of the patients", "drop `max_test_examples`")
    network.set_training()
    if buffer := _trained_buffer(workload, network, x):
        raise _refusal(
            f"its model keeps statistics of the data in {buffer!r}",
            'use GroupNorm, or add such tensors to `frozen` (for BatchNorm, "*running_*")',
        )
    try:
        if workload.settings.epochs:
            try:
                factored_gradients(workload, network, x, y)
            except RuntimeError:
                gradients(workload, network, x, y)
        measurements(workload, network, lambda *b: torch.cat([*workload.measure(*b)]), x, y)
    except (RuntimeError, ValueError) as error:
        said = " ".join(str(error).split()).partition(". ")[0][:160]
        raise _refusal(
            f"it cannot run on each example alone (torch says: {said})",
            "write its model, `loss` and `measure` so that torch.vmap can run them",
        ) from None


def _trained_buffer(workload: Workload, network: Network, x: Array) -> str:
    before = dict(network.module.named_buffers())
    after = {name: buffer.clone() for name, buffer in before.items()}
    if before:
        with torch.no_grad():
            inputs = workload.inputs(*on_device(network, x.copy()))
            torch.func.functional_call(network.module, after, (inputs,))
    stored = {tensor.name for tensor in network.of_kind("buffer", "local")}

    def changed(name: str) -> bool:
        old, new = before[name], after[name]
        return old.shape != new.shape or not bool((old == new).logical_or(old.isnan()).all())

    return next((name for name in before if name in stored and changed(name)), "")


def _refusal(reason: str, remedy: str) -> PermanentError:
    return PermanentError(
        f'this job cannot be private, since {reason}; {remedy}, or set privacy = "summed" or "open"'
    )
