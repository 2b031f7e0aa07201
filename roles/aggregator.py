"""The aggregator: it checks updates and averages them. Witnesses and auditors do the same."""

from collections.abc import Sequence

from fedjury.protocol.aggregation.averaging import Averager, check_layout, distance
from fedjury.protocol.errors import InvalidError
from fedjury.protocol.job import Rule
from fedjury.protocol.privacy import masked_models
from fedjury.protocol.privacy.secure_sum import Masks
from fedjury.protocol.rules import resolve
from fedjury.protocol.tensors import Model
from fedjury.protocol.work import Inspection
from fedjury.roles.storage.models import ModelStore, digest_of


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


def _average(
    models: ModelStore, rule: Rule, base: bytes, parts: Sequence[tuple[bytes, int]]
) -> Model | None:
    averager: Averager = resolve("average", rule)
    weighed = [(models.open(update), weight) for update, weight in parts if weight > 0]
    committed = models.open(base)
    return averager.average(committed, weighed) if weighed else None


def aggregate(
    models: ModelStore, rule: Rule, base: bytes, parts: Sequence[tuple[bytes, int]]
) -> bytes:
    """Store the next global model and return its hash; with nothing to average, that is `base`.

    `parts` are updates that passed inspection, with their weights, in member order.
    """
    model = _average(models, rule, base, parts)
    return models.put(model) if model else base


def aggregate_digest(
    models: ModelStore, rule: Rule, base: bytes, parts: Sequence[tuple[bytes, int]]
) -> bytes:
    """What `aggregate` would return, without writing anything."""
    model = _average(models, rule, base, parts)
    return digest_of(model) if model else base
