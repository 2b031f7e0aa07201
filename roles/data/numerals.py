"""Numbers as people write them."""

import numpy as np
import polars as pl

from fedjury.protocol.tensors import Array
from fedjury.roles.data.labels import UNSTATED

MISSING = (*UNSTATED, "n.a.", "none", "-", "–", ".")
"""Among numbers. Among words, "none" and "-" are answers."""


def _form(mark: str, other: str) -> str:
    plain = rf"([0-9]+([{mark}][0-9]*)?|[{mark}][0-9]+)(e[-+]?[0-9]+)?"
    groups = "|".join(rf"[{gap}]([0-9]{{2,3}}[{gap}])*" for gap in f" '’{other}")
    return rf"^[-+]?({plain}|[1-9][0-9]{{0,2}}({groups})[0-9]{{3}}([{mark}][0-9]*)?)$"


def readings(cells: pl.Series) -> tuple[Array, Array]:
    """Each cell's value with a decimal point, and with a decimal comma; NaN where it has none.

    "1,234" has both.
    """
    point = cells.cast(pl.Float64, strict=False).to_numpy(writable=True)
    comma = np.where(cells.str.contains(".", literal=True).to_numpy(), np.nan, point)
    grouped = cells.str.contains(r"^[-+]?[1-9][0-9]{0,2}\.[0-9]{3}$").to_numpy()
    comma[grouped] = np.rint(point[grouped] * 1000)
    if len(odd := np.flatnonzero(~np.isfinite(point) & (cells != "").to_numpy())):
        text = cells.gather(odd).str.normalize("NFKC").str.replace("−", "-").str.to_lowercase()
        text = text.str.replace(r"^(?:\( ?([^-+]+?) ?\)|([^-+]+?) ?-)$", "-${1}${2}")
        for values, (mark, other) in ((point, ".,"), (comma, ",.")):
            bare = text.str.replace_all(f"[ '’{other}]", "").str.replace(",", ".")
            fits = text.str.contains(_form(mark, other)).to_numpy()
            values[odd] = np.where(fits, bare.cast(pl.Float64, strict=False).to_numpy(), np.nan)
    return point, comma


def is_missing(cells: pl.Series) -> Array:
    return cells.str.to_lowercase().is_in(MISSING).to_numpy()
