"""The aggregator: it checks updates and averages them. Witnesses and auditors do the same."""

from collections.abc import Sequence

from fedjury.protocol.aggregation import slices
from fedjury.protocol.aggregation.averaging import Averager, check_layout, distance
from fedjury.protocol.errors import InvalidError
from fedjury.protocol.job import Rule
from fedjury.protocol.privacy import masked_models
from fedjury.protocol.privacy.secure_sum import Masks
from fedjury.protocol.rules import resolve
from fedjury.protocol.tensors import Model
from fedjury.protocol.work import Inspection
from fedjury.roles.storage.models import ModelStore, digest_of

Weighed = Sequence[tuple[bytes, int]]
"""Updates that passed inspection, with their weights, in member order."""


def inspect(models: ModelStore, base: bytes, update: bytes) -> Inspection:
    """Check an untrusted update. Raises FedjuryError only if a file is absent or damaged."""
    committed = models.open(base)
    try:
        offered = models.open(update)
        check_layout(committed.layout.of_update(base), offered.layout)
        return Inspection(step=distance(committed, offered, check=True))
    except InvalidError as error:
        return Inspection.refused(str(error))


def update_bytes(models: ModelStore, base: bytes) -> int:
    """The size of every well-formed update to this model."""
    return models.open(base).layout.of_update(base).file_bytes


def mask(models: ModelStore, base: bytes, update: bytes, weight: int, masks: Masks) -> bytes:
    """Store an update as it enters a secure sum, and return that hash. Raises InvalidError."""
    return models.put(
        masked_models.mask_update(models.open(base), models.open(update), weight, masks)
    )


def open_sum(
    models: ModelStore, base: bytes, masked: Sequence[bytes], weight: int, masks: Masks
) -> bytes:
    """Store the mean of a group's masked updates, and return its hash. Raises InvalidError."""
    committed, contributions = models.open(base), [models.open(model) for model in masked]
    layout = committed.layout.of_update(base)
    return models.put(masked_models.open_sum(committed, layout, contributions, weight, masks))


def _opened(models: ModelStore, parts: Weighed) -> list[tuple[Model, int]]:
    return [(models.open(update), weight) for update, weight in parts if weight > 0]


def _average(
    models: ModelStore, rule: Rule, base: bytes, panels: Sequence[Weighed]
) -> Model | None:
    averager: Averager = resolve("average", rule)
    committed = models.open(base)
    if not (opened := [own for parts in panels if (own := _opened(models, parts))]):
        return None
    weighed = opened[0] if len(panels) == 1 else [(slices.by_panels(opened), 1)]
    return averager.average(committed, weighed)


def aggregate(models: ModelStore, rule: Rule, base: bytes, *panels: Weighed) -> bytes:
    """Store the next global model and return its hash; with nothing to average, that is `base`.

    A round without panels counts as one.
    """
    model = _average(models, rule, base, panels)
    return models.put(model) if model else base


def aggregate_digest(models: ModelStore, rule: Rule, base: bytes, *panels: Weighed) -> bytes:
    """What `aggregate` would return, without writing anything."""
    model = _average(models, rule, base, panels)
    return digest_of(model) if model else base


def average_panel(models: ModelStore, parts: Weighed, count: int) -> list[bytes]:
    """Store so many slices of a panel's mean, and return their hashes."""
    opened = _opened(models, parts)
    return [models.put(slices.panel_slice(opened, index, count)) for index in range(count)]


def merge_slices(models: ModelStore, cuts: Sequence[tuple[bytes, Sequence[int]]]) -> bytes:
    """Each comes with the weights of its panel's updates."""
    return models.put(slices.merged([(models.open(cut), weights) for cut, weights in cuts]))


def join_slices(models: ModelStore, rule: Rule, base: bytes, merged: Sequence[bytes]) -> bytes:
    """What `aggregate` returns for the same panels."""
    averager: Averager = resolve("average", rule)
    committed = models.open(base)
    mean = slices.joined(committed.layout.of_update(base), [*map(models.open, merged)])
    return models.put(averager.average(committed, [(mean, 1)]))
