"""What a curious site finds among the models in its own home."""

from collections.abc import Iterator
from pathlib import Path

from safetensors.numpy import load_file

from fedjury.node.store.history import JobHistory
from fedjury.protocol.tensors import Array
from fedjury.roles.storage.models import ModelStore

Tensors = dict[str, Array]


def steps(models: Path, history: JobHistory, trainer: str) -> Iterator[tuple[Tensors, Tensors]]:
    """For each round, the model that it began with and the trainer's update, if it sent one."""
    store, base = ModelStore(models), history.job.model
    for round in history.rounds:
        if source := round.record.sources.get(trainer):
            yield load_file(store.path(base)), load_file(store.path(source.model))
        base = round.record.model
