"""A table's rows as vectors, by the columns and categories that the job names."""

from collections.abc import Mapping, Sequence

import numpy as np

from fedjury.protocol.codec import encode
from fedjury.protocol.tensors import Array
from fedjury.roles.data.labels import is_unstated, label_key
from fedjury.roles.data.problems import quoted
from fedjury.roles.data.table import Row, column_key

OTHER = "*"
"""The category of all values that the job does not list."""
LARGEST = float(np.finfo(np.float32).max)


class Features:
    """A number for each numeric column, NaN if empty; for the others, a 0 or 1 per category."""

    def __init__(self, columns: Sequence[str], categories: Mapping[str, Sequence[str]]) -> None:
        listed = {column_key(column): values for column, values in categories.items()}
        self.names: list[str] = []
        self.numeric: list[bool] = []
        self._slots: dict[str, int | dict[str, int]] = {}
        for column in columns:
            start, values = len(self.names), listed.get(column_key(column))
            if values is None:
                self._slots[column] = start
                self.names.append(column)
            else:
                self._slots[column] = {label_key(v): start + k for k, v in enumerate(values)}
                self.names += [f"{column}={value}" for value in values]
            self.numeric += [values is None] * (len(self.names) - start)
        self.columns = sorted(columns, key=column_key)

    def cells(self, row: Row) -> list[str | float | None]:
        """The row's values, by the columns' names in order. Raises DataError."""
        return [
            row.number(column) if isinstance(self._slots[column], int) else row.text(column)
            for column in self.columns
        ]

    def read(self, row: Row) -> tuple[Array, bytes]:
        """The vector, and bytes that are equal for duplicates. Raises DataError."""
        x = np.zeros(len(self.names), np.float32)
        identity: list[str | float | None] = []
        for column, value in zip(self.columns, self.cells(row), strict=True):
            slot = self._slots[column]
            if isinstance(slot, dict):
                key = label_key(str(value))
                stated = key in slot or not is_unstated(key)
                if stated and key not in slot and OTHER not in slot:
                    raise row.error(
                        f"the job has no category {quoted(str(value))} for {quoted(column)}; mend "
                        f'the value, or add it or "{OTHER}" (all others) to the job\'s `categories`'
                    )
                if stated:
                    x[slot[key if key in slot else OTHER]] = 1
                identity.append(key if stated else None)
            elif isinstance(value, float) and abs(value) > LARGEST:
                raise row.error(f"{value:g} in the column {quoted(column)} is too large; mend it")
            else:
                x[slot] = np.nan if value is None else value
                identity.append(value)
        return x, encode(identity)
