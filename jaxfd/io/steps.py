"""A block of a log: its steps, and the cells of one of its columns."""

from typing import NamedTuple, SupportsIndex, TypeAlias

import numpy as np
from numpy.typing import NDArray

from jaxfd.io.table import CsvTable, Row, quote

Floats: TypeAlias = NDArray[np.float64]

Steps: TypeAlias = np.ndarray
"""A record for each step, as `new_steps` makes them."""


def new_steps(lines: list[int], columns: int) -> Steps:
    """Records for the rows on some lines of a file.

    `line` is 0 for a step that a gap left out. `time` is as written, and `moment` is its value.
    `values` are the numbers in the format's columns. A `time`, `unit` or `symbol` may be empty.
    """
    texts = [(name, object) for name in ("time", "unit", "symbol")]
    steps = np.zeros(
        len(lines), [("line", int), ("moment", float), ("values", float, (columns,)), *texts]
    )
    steps["line"] = lines
    steps["time"] = steps["unit"] = steps["symbol"] = ""
    return steps


def unit_starts(steps: Steps) -> np.ndarray:
    """Whether each step is the first of a unit."""
    return np.append(True, steps["unit"][1:] != steps["unit"][:-1])


def first(where: np.ndarray) -> np.ndarray:
    """The first place at which something holds, as an array that is empty if there is none."""
    return where.nonzero()[0][:1]


class Column(NamedTuple):
    """The cells at one place of a table's header, for some steps, and a note for its errors."""

    table: CsvTable
    place: int
    steps: Steps
    cells: np.ndarray
    note: str = ""

    def error(self, row: SupportsIndex, message: str) -> ValueError:
        """An error that names the file, the line, the column and any unit."""
        step = self.steps[int(row)]
        unit = f"in unit {quote(step['unit'])}, " if step["unit"] else ""
        return Row(self.table, step["line"], []).cell_error(self.place, unit + message + self.note)
