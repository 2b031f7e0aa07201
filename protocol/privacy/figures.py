"""What the pooled final counts come to. Reading it needs no numpy."""

from msgspec import UNSET, UnsetType

from fedjury.protocol.codec import Value

PRIVATE_BINS = 16
"""Each bin adds noise, so a private job's histograms of scores have few."""


class Figures(Value, frozen=True, omit_defaults=False):
    """How a classifier's final model does on the contributing sites' test examples."""

    classes: tuple[str, ...]
    confusion: tuple[tuple[int, ...], ...]
    """By true class, then by predicted class."""
    recall: tuple[float | None, ...]
    balanced_accuracy: float | None
    auc: tuple[float | None, ...]
    mean_auc: float | None
    concordance: float | UnsetType | None = UNSET
    """A survival model has this, and no classes."""
    follow_up: tuple[int, int] | UnsetType = UNSET
    """Behind that: how many had the event, and how many did not."""
