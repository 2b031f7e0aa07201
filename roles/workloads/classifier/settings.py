"""What a job may set for the classifier. Blanks are filled in from the submitter's data."""

import math
from typing import Annotated, ClassVar, Literal

import numpy as np
from msgspec import Meta
from msgspec.structs import replace

from fedjury.protocol.codec import Count
from fedjury.protocol.tensors import Array
from fedjury.roles.data.dictionary import Entry
from fedjury.roles.data.labels import column_key
from fedjury.roles.data.table import Block
from fedjury.roles.settings import Settings

MAX_CLASSES = 1000
Size = Annotated[int, Meta(ge=1, le=1 << 24)]


class ClassifierSettings(Settings, frozen=True):
    model: str = ""
    """One of linear, wavelets, mlp, cnn, timm:NAME and hf:NAME."""
    lora: Annotated[int, Meta(ge=0, le=256)] | None = None
    """For hf:NAME, like the next four: the rank of its adapters. Without any, it is frozen."""
    tokens: Annotated[int, Meta(ge=2, le=8192)] | None = None
    """The most that are read of a text."""
    model_hash: str | None = None
    feature_center: tuple[float, ...] | None = None
    feature_spread: Annotated[float, Meta(gt=0)] | None = None
    hidden: Annotated[tuple[Size, ...], Meta(max_length=64)] = (256,)
    """The widths of the MLP's hidden layers."""
    classes: Annotated[int, Meta(ge=2, le=MAX_CLASSES)] | tuple[str | int, ...] = ()
    """Their names; or their number, if they are named 0, 1, 2 and so on."""
    balance: bool = False
    """Whether to use the fair sampler."""
    class_counts: dict[str, Count] = {}
    """For the sampler, by class, if they are not to be pooled from the sites."""

    label: str = ""
    """The column of a table that holds the class."""
    patient: str | bool | None = None
    """The column whose rows must stay together, or false if there is none."""
    image: str = ""
    """The column of a label table that names the images."""
    columns: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()
    """Columns to leave out if `columns` is filled in from the data."""
    categories: dict[str, tuple[str | int, ...]] = {}
    dictionary: dict[str, Entry] = {}
    """What each column is. `columns`, `categories`, `center` and `spread` are its short form."""
    lookalikes: bool = False
    """Whether equal rows of a few small values are different patients, and not duplicates."""
    words: Annotated[int, Meta(ge=0, le=1 << 16)] = 0
    """If the examples are text files, the length of their vectors."""

    image_size: Annotated[int, Meta(ge=0, le=4096)] = 0
    channels: Literal[0, 1, 3] = 0
    bits: Annotated[int, Meta(ge=0, le=16)] = 0
    """How many bits the pixels of 16-bit images use."""
    window: tuple[float, float] | None = None
    """The values that are black and white, such as Hounsfield units."""
    slices: Annotated[int, Meta(ge=0, le=1024)] = 0
    """How many a volume is resampled to. With 1, each DICOM file is an example of its own."""
    spacing: Annotated[float, Meta(ge=0, le=1000)] = 0.0
    """Millimetres for each pixel of a scan, which is then cropped or padded, and not stretched."""

    shape: tuple[Size, ...] = ()
    center: tuple[float, ...] = ()
    spread: tuple[Annotated[float, Meta(gt=0)], ...] = ()

    def __post_init__(self) -> None:
        if self.window and not -math.inf < self.window[0] < self.window[1] < math.inf:
            raise ValueError("`window` must rise from black to white")
        if len(set(map(column_key, self.dictionary))) < len(self.dictionary):
            raise ValueError("two columns of the `dictionary` have the same name")

    def compact(self) -> "ClassifierSettings":
        """A job must fit on the ledger, and its `center` and `spread` already hold the scaling."""
        bare = {
            name: replace(e, type="", center=None, spread=None) if e.kind == "number" else e
            for name, e in self.dictionary.items()
        }
        return replace(self, dictionary=bare)

    def given_entries(self) -> dict[str, Entry]:
        """By `column_key`, from either form."""
        short = {name: Entry("category", values=own) for name, own in self.categories.items()}
        return {column_key(name): entry for name, entry in (short | self.dictionary).items()}

    @property
    def entries(self) -> dict[str, Entry]:
        """Those of the inputs, in their order."""
        given = self.given_entries()
        return {name: given.get(column_key(name), Entry()) for name in self.columns}

    @property
    def class_names(self) -> tuple[str, ...]:
        return tuple(
            map(str, range(self.classes) if isinstance(self.classes, int) else self.classes)
        )

    @property
    def outcomes(self) -> tuple[str, ...]:
        """The columns of a table that are predicted."""
        return (self.label,)

    @property
    def knows_outcomes(self) -> bool:
        return bool(self.classes)

    @property
    def patient_column(self) -> str:
        return self.patient if isinstance(self.patient, str) else ""

    @property
    def wants_class_counts(self) -> bool:
        return self.balance and not self.class_counts


class OutcomeSettings(ClassifierSettings, frozen=True):
    """For what reads its inputs as the classifier does, but predicts numbers from a label table."""

    HAS_SCALE: ClassVar[bool] = True
    """Whether the first outcome is a measurement."""
    label_center: float | None = None
    label_spread: Annotated[float, Meta(gt=0)] | None = None

    @property
    def knows_outcomes(self) -> bool:
        return not self.HAS_SCALE or None not in (self.label_center, self.label_spread)

    def targets(self, block: Block) -> Array:
        """A row for each of the block's. What is wrong with one goes into the block's faults."""
        values = block.numbers(self.label)
        block.blame(np.isnan(values), self.label, "is empty or unknown; fill it in or remove it")
        return values[:, None]
