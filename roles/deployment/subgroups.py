"""A site's examples, divided by one column of its table."""

from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np

from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.tensors import Array
from fedjury.roles.data.examples import Dataset
from fedjury.roles.data.labels import column_key, is_unstated, label_key
from fedjury.roles.data.problems import DataError
from fedjury.roles.data.table import Table
from fedjury.roles.workload import Workload
from fedjury.roles.workloads.classifier import reading
from fedjury.roles.workloads.classifier.settings import ClassifierSettings

MOST_GROUPS = 20


def subgroups(
    workload: Workload, data: Dataset, paths: Sequence[Path], by: str
) -> dict[str, Array]:
    """A mask over all the examples for each group. Raises FedjuryError.

    `by` is a column, or COLUMN:CUT,CUT for bands of a number.
    """
    column, cuts = by, ""
    if ":" in by and not any(map(str.isalpha, by.rpartition(":")[2])):
        column, _, cuts = by.rpartition(":")
    features = workload.preprocessing().get("features", ())
    known = {column_key(name): at for at, name in enumerate(features)}
    groups = {
        name: data.x[:, at] > 0
        for at, name in enumerate(features)
        if "=" in name and column_key(name.partition("=")[0]) == column_key(column)
    }
    if column_key(column) in known:
        groups = _bands(column, data.x[:, known[column_key(column)]], cuts)
    elif not groups:
        cells = _cells(workload, paths, column, numeric=bool(cuts))
        if len(cells) != len(data.y):
            raise FedjuryError(
                f"the table's {len(cells):,} rows do not match its {len(data.y):,} examples; give "
                "as DATA one table with a row for each example"
            )
        groups = _bands(column, cells, cuts) if cuts else _categories(column, cells)
    groups[f"{column} is missing"] = ~np.any([np.zeros(len(data.y), bool), *groups.values()], 0)
    return groups


def _cells(workload: Workload, paths: Sequence[Path], column: str, numeric: bool) -> Array:
    """Of a column that the model does not read."""
    settings, parts = workload.settings, []
    for path in paths:
        built_in = isinstance(settings, ClassifierSettings) and (settings.columns or settings.image)
        if not (built_in and (listing := reading.table_at(path, settings.label))):
            raise FedjuryError(f"--by takes a column of a table that the job reads, unlike {path}")
        table = Table(listing, [settings.label])
        if not table.has(column):
            raise FedjuryError(f"{listing} has no column {column!r}: {', '.join(table.columns)}")
        for block in reading.data_blocks(settings, table):
            parts.append(block.numbers(column) if numeric else block.text(column).to_numpy())
            for faults in block.faults.values():
                raise DataError(*faults.values())
    return np.concatenate(parts)


def _categories(column: str, cells: Array) -> dict[str, Array]:
    """Each goes by its first spelling."""
    keys = np.array(["" if is_unstated(cell) else label_key(cell) for cell in cells])
    firsts = [first for first in np.unique(keys, return_index=True)[1] if keys[first]]
    if len(firsts) > MOST_GROUPS:
        raise FedjuryError(
            f"{column} has over {MOST_GROUPS} values; if they are numbers, give their bands, as in "
            f"--by {column}:50,65"
        )
    return {f"{column}={cells[first].strip()}": keys == keys[first] for first in firsts}


def _bands(column: str, values: Array, cuts: str) -> dict[str, Array]:
    distinct = np.unique(values[~np.isnan(values)])
    if not cuts and len(distinct) <= MOST_GROUPS:
        return {f"{column}={value:g}": values == value for value in distinct}
    try:
        edges = sorted({float(cut) for cut in cuts.split(",")})
    except ValueError:
        raise FedjuryError(f"give the bands of {column}, as in --by {column}:50,65") from None
    names = [f"{low:g} to under {high:g}" for low, high in pairwise(edges)]
    names = [f"under {edges[0]:g}", *names, f"{edges[-1]:g} or more"]
    bands = np.where(np.isnan(values), -1, np.digitize(values, np.array(edges, values.dtype)))
    return {f"{column} {name}": bands == band for band, name in enumerate(names)}
