"""Numbers as people write them, with no guess at what 1,234 means."""

import math
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal

import numpy as np
import pandas as pd

from jaxfd.io.steps import Column, Floats
from jaxfd.io.table import Row, quote

_WORDS = dict.fromkeys(["", "nan", "-nan", "na", "n/a", "#n/a", "<na>", "null", "none"], math.nan)
_WORDS |= {"true": 1.0, "false": 0.0, "on": 1.0, "off": 0.0, "yes": 1.0, "no": 0.0}
_NINES = [sign * (10**n - end) for sign in (1, -1) for n in range(3, 8) for end in (1, 0.1, 0.01)]
_LOGGERS = [
    -99,
    -99.9,
    -99.99,
    -888.88,
    -6999,
    6999,
    -7999,
    7999,
    -32768,
    32767,
    65535,
    -1e20,
    1e20,
]
_CODES = np.sort(_NINES + _LOGGERS).round(2)
_OTHER = {".": ",", ",": "."}
_NUMBER = {
    mark: re.compile(
        rf"[+-]?(?=[{mark}]?\d)([1-9]\d{{0,2}}([{other}'’\s]\d{{3}})+|\d*)([{mark}]\d*)?"
        r"([eE][+-]?\d+)?"
    )
    for mark, other in _OTHER.items()
}
_GROUPING = {mark: re.compile(rf"[{other}'’\s]") for mark, other in _OTHER.items()}


def is_text(cell: str) -> bool:
    """Whether a cell is neither a value nor a missing one."""
    return not (cell.lower() in _WORDS or meanings(cell))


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
        for cell in cells:
            if self.decimal and (self.grouped or _OTHER[self.decimal] not in cell):
                continue
            if ("." in cell or "," in cell) and len(values := meanings(cell.rstrip("% \xa0"))) == 1:
                self.decimal = self.decimal or next(iter(values))
                self.grouped |= self.decimal in values and _OTHER[self.decimal] in cell

    def probability(self, row: Row, column: str) -> float:
        """The number in a named column, which may be written as a percentage."""
        if not row.get(column).endswith("%"):
            return self.read(row, column)
        bare = row._replace(cells=[cell.removesuffix("%").rstrip() for cell in row.cells])
        return float(Decimal(repr(self.read(bare, column))) / 100)

    def read(self, row: Row, column: str) -> float:
        """The number in a named column, which may not be missing."""
        try:
            if math.isnan(value := self._value(row.get(column), row.table.separator)):
                raise ValueError("a number is needed. Fill it in, or delete the row")
        except ValueError as error:
            raise row.cell_error(row.table.columns[column], error) from None
        return value

    def convert(self, column: Column, missing: Sequence[str] = ()) -> Floats:
        """The numbers of a column, with NaN for a missing one and for the `missing` codes."""
        places, cells = pd.factorize(column.cells)
        values = self._plain(cells, column.table.separator)
        for each in np.flatnonzero(~np.isfinite(values)):
            cell = "" if cells[each] in missing else cells[each]
            try:
                values[each] = self._value(cell, column.table.separator)
            except ValueError as error:
                hint = ". If it stands for no reading, name it with missing= (the option --missing)"
                column.refuse(places == each, "{why}", why=f"{error}{hint * is_text(cell)}")
        for code in filter(None, map(meanings, missing)):
            values[values == min(code.values(), key=abs)] = np.nan
        return values[places]

    def _plain(self, cells: np.ndarray, separator: str) -> Floats:
        """The values of all cells that are just digits and the decimal mark, and otherwise NaN."""
        mark = self.decimal or ("" if separator == ";" else ".")
        other = rf"\0(?![-+\d{mark}eE]+(?![^\0]))[^\0]*"  # No cell holds the character 0.
        text = re.sub(other, "\0nan", "\0".join(["", *cells]))
        with suppress(ValueError):
            values = np.array(text.replace(",", ".").split("\0")[1:], float)
            self.decimal = self.decimal or ("." if "." in text else None)
            return values
        return np.full(len(cells), np.nan)

    def _value(self, cell: str, separator: str) -> float:
        if cell.lower() in _WORDS:
            return _WORDS[cell.lower()]
        values = meanings(cell)
        if self.decimal is None and "." in cell and separator != ";" and "." in values:
            self.decimal = "."  # Only among semicolons is a point likely to separate thousands.
        value = values.get(self.decimal or ".")
        settled = self.decimal is not None and (self.decimal in cell or self.grouped)
        if not values or (value is not None and math.isinf(value)):
            problem = "is not a finite number. Correct it, or delete a row of units or totals"
        elif value is None:
            problem = f"does not fit the table's decimal mark, {self.decimal!r}. Use one mark"
        elif len(set(values.values())) > 1 and not settled:
            problem = (
                f"may mean {min(values.values(), key=abs):g} or {max(values.values(), key=abs):g}"
                '. State the decimal mark, with decimal="." or "," (the option --decimal)'
            )
        else:
            return value
        raise ValueError(f"{quote(cell)} {problem}")


def refuse_codes(column: Column, values: Floats, extremes: list[float]) -> list[float]:
    """Refuse a usual code for no reading, such as -9999, that lies far from the other values.

    Those include the `extremes` of earlier rows. The result is the extremes so far.
    """
    usual = _CODES.take(_CODES.searchsorted(values), mode="clip") == values
    usual |= abs(values) >= 1e30
    others = np.append(values[~usual & ~np.isnan(values)], extremes)
    low, high = (others.min(), others.max()) if others.size else (0, 1000)
    distance = np.maximum(low - values, values - high)
    if (far := usual & (distance > np.maximum(high - low, abs(values)) / 2)).any():
        codes = [f"{code:.10g}" for code in np.unique(values[far])[:5]]
        message = (
            f"{{cell}} looks like a code for no reading. If so, state missing=[{', '.join(codes)}] "
            f"(--missing={' --missing='.join(codes)}). If not, state missing=[] (--missing none)"
        )
        column.refuse(far, message)
    return [float(low), float(high)] if others.size else []
