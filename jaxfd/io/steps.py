"""A block of a log: its steps, and the cells of one of its columns."""

from typing import NamedTuple, TypeAlias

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
    numbers = [("line", int), ("moment", float), ("values", float, (columns,))]
    steps = np.zeros(len(lines), [*numbers, ("time", object), ("unit", object), ("symbol", object)])
    steps["line"] = lines
    steps["time"] = steps["unit"] = steps["symbol"] = ""
    return steps


def unit_starts(steps: Steps) -> np.ndarray:
    """Whether each step is the first of a unit."""
    return np.append(True, steps["unit"][1:] != steps["unit"][:-1])


class Column(NamedTuple):
    """The cells at one place of a table's header, for some steps, and a note for its errors."""

    table: CsvTable
    place: int
    steps: Steps
    cells: np.ndarray
    note: str = ""

    def refuse(self, where: np.ndarray, message: str, /, **values: object) -> None:
        """Raise an error for the first row at which something is wrong, if there is any.

        The `message` is a template, in which `cell` and each array stand for that row's own.
        """
        for row in where.nonzero()[0][:1]:
            own = {name: v[row] if isinstance(v, np.ndarray) else v for name, v in values.items()}
            step, text = self.steps[row], message.format(cell=quote(self.cells[row]), **own)
            unit = f"in unit {quote(step['unit'])}, " if step["unit"] else ""
            raise Row(self.table, step["line"], []).cell_error(self.place, unit + text + self.note)
