"""The settings that all workloads share."""

from typing import Annotated, Literal

from msgspec import Meta

from fedjury.protocol.codec import Count, Value


class Settings(Value, frozen=True):
    """What a job may set for any workload. Subclass it to add your own; give each a default."""

    epochs: Annotated[int, Meta(ge=0, le=1000)] = 3
    batch_size: Annotated[int, Meta(ge=1, le=1 << 20)] = 32
    optimizer: Literal["adam", "sgd"] = "adam"
    learning_rate: Annotated[float, Meta(gt=0, le=100)] = 0.003
    momentum: Annotated[float, Meta(ge=0, lt=1)] = 0.9
    """For SGD."""
    private_rate: Annotated[float, Meta(gt=0, le=1000)] = 1.0
    """A private job has these three in place of those above. This one multiplies its own rate."""
    private_steps: Annotated[int, Meta(ge=0, le=10_000)] = 0
    """In a round; 0 for as many as suit the site's size."""
    private_clip: Annotated[float, Meta(ge=1e-6, le=1e6)] = 1.0
    """The length to which a patient's gradient is clipped."""
    weight_decay: Annotated[float, Meta(ge=0, le=1)] = 0.0
    proximal: Annotated[float, Meta(ge=0, le=1e6)] = 0.0
    """FedProx's mu: how hard training is pulled back to the round's starting model."""
    frozen: tuple[str, ...] = ()
    """Patterns, such as "features.*", for tensors that keep their starting values."""
    local: tuple[str, ...] = ()
    """Patterns for tensors that each site trains for itself."""
    test_fraction: Annotated[float, Meta(ge=0, le=1)] = 0.2
    final_fraction: Annotated[float, Meta(ge=0, le=1)] = 0.0
    """Kept from training and from every round's tests, for the final figure alone."""
    test_all: bool | None = None
    """Whether every example is a test example, whatever the split. A validation sets it."""
    min_test_examples: Annotated[int, Meta(ge=1)] = 10
    max_test_examples: Count = 0
    """The most examples that a site tests a model on; 0 for all."""

    @property
    def holds_back(self) -> bool:
        """Whether the final figure has examples of its own."""
        return bool(self.final_fraction and not self.test_all)
