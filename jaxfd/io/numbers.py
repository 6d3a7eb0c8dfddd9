"""Numbers as people write them, with no guess at what 1,234 means."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from decimal import Decimal

from jaxfd.io.table import Row, quote

_MISSING = {"", "nan", "-nan", "na", "n/a", "#n/a", "<na>", "null", "none"}
_SWITCH = {"true": 1.0, "false": 0.0, "on": 1.0, "off": 0.0, "yes": 1.0, "no": 0.0}
_PLAIN = re.compile(r"-?\d{1,30}(\.\d*)?")
_OTHER = {".": ",", ",": "."}
_NUMBER = {
    mark: re.compile(
        rf"[+-]?(?=[{mark}]?\d)([1-9]\d{{0,2}}([{other}'’\s]\d{{3}})+|\d*)([{mark}]\d*)?"
        r"([eE][+-]?\d+)?"
    )
    for mark, other in _OTHER.items()
}
_GROUPING = {mark: re.compile(rf"[{other}'’\s]") for mark, other in _OTHER.items()}


def is_missing(cell: str) -> bool:
    """Whether a cell says that there is no value."""
    return cell.lower() in _MISSING


def is_text(cell: str) -> bool:
    """Whether a cell is neither a value nor a missing one."""
    return not (is_missing(cell) or cell.lower() in _SWITCH or meanings(cell))


def meanings(cell: str) -> dict[str, float]:
    """The value of a cell for each decimal mark that makes a number of it."""
    cell = cell.replace("\N{MINUS SIGN}", "-")
    return {
        mark: float(_GROUPING[mark].sub("", cell).replace(mark, "."))
        for mark, pattern in _NUMBER.items()
        if pattern.fullmatch(cell)
    }


@dataclass
class NumberFormat:
    """How one table writes its numbers, as stated or as its own cells have shown.

    Attributes:
        decimal: the decimal mark, or None while it is unknown.
        grouped: whether the other mark is known to separate thousands.
    """

    decimal: str | None = None
    grouped: bool = False

    @classmethod
    def stated(cls, decimal: str | None) -> "NumberFormat":
        """Start from the user's word, if any."""
        if decimal not in (None, ".", ","):
            raise ValueError(f'decimal must be "." or ",", not {decimal!r}')
        return cls(decimal, grouped=decimal is not None)

    def learn(self, cells: Iterable[str]) -> None:
        """Take note of cells that can be read in only one way, such as 0,25 and 1.234,5."""
        for cell in (cell.rstrip("% \N{NO-BREAK SPACE}") for cell in cells):
            if self.decimal and (self.grouped or _OTHER[self.decimal] not in cell):
                continue
            if ("." in cell or "," in cell) and len(values := meanings(cell)) == 1:
                self.decimal = self.decimal or next(iter(values))
                self.grouped |= self.decimal in values and _OTHER[self.decimal] in cell

    def probability(self, row: Row, column: str) -> float:
        """The number in a named column, which may be written as a percentage."""
        index = row.table.columns[column]
        if not row.cells[index].endswith("%"):
            return self.read(row, index, required=True)
        bare = row._replace(cells=[cell.removesuffix("%").rstrip() for cell in row.cells])
        return float(Decimal(repr(self.read(bare, index, required=True))) / 100)

    def read(self, row: Row, index: int, *, required: bool = False) -> float:
        """The finite number in a cell, or NaN if it is missing and not `required`."""
        cell = row.cells[index]
        if self.decimal == "." and _PLAIN.fullmatch(cell):
            return float(cell)
        if is_missing(cell):
            if required:
                raise row.cell_error(index, "a number is needed. Fill it in, or delete the row")
            return math.nan
        if cell.lower() in _SWITCH:
            return _SWITCH[cell.lower()]
        values = meanings(cell)
        if self.decimal is None and "." in cell and row.table.separator != ";" and "." in values:
            self.decimal = "."  # Only among semicolons is a point likely to separate thousands.
        value = values.get(self.decimal or ".")
        settled = self.decimal is not None and (self.decimal in cell or self.grouped)
        if not values or (value is not None and math.isinf(value)):
            problem = "is not a finite number. Correct it, or delete a row of units or totals"
            problem += "" if required else ". Leave the cell of a missing reading empty"
        elif value is None:
            problem = f"does not fit the table's decimal mark, {self.decimal!r}. Use one mark"
        elif len(set(values.values())) > 1 and not settled:
            problem = (
                f"may mean {min(values.values(), key=abs):g} or {max(values.values(), key=abs):g}"
                '. State the decimal mark, with decimal="." or "," (the option --decimal)'
            )
        else:
            return value
        raise row.cell_error(index, f"{quote(cell)} {problem}")
