"""A log as instruments write it: which of its lines are rows of data, and their cells."""

import re
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain, compress, islice

import numpy as np
import pandas as pd

from jaxfd.io import roles
from jaxfd.io.dates import is_date
from jaxfd.io.form import LogFormat
from jaxfd.io.numbers import is_text, meanings
from jaxfd.io.steps import Column, Steps, new_steps
from jaxfd.io.table import MAX_PREAMBLE, CsvTable, Lines, Row, column_key, quote, unescape

_SUMMARY = re.compile(r"(grand |sub)?(totals?|sum|summe|average|mean):?", re.IGNORECASE)
_UNIT = r"\S+/\S+|deg\w*( \w)?|[mkµ]?([vwmgls]|wh|pa|hz)|[cfk]|m?bar|hpa|[pr]pm"
_REMARK = rf"[\s_]*[,(\[°%].*|[\s_]+({_UNIT})"


class LogTable(CsvTable):
    """The table of a log. A name also finds a column that adds a unit or a remark to it.

    Attributes:
        used, by, time: the indices of the format's `columns`, of the units' and of the time's.
        suspects: a few others, which might name units.
        first, units: the first row of data, and any row of units above it.
    """

    first: Row
    units: Row | None = None
    _labview = _has_no_time = False

    def __init__(self, lines: Lines, form: LogFormat):
        self.form = form
        super().__init__(lines, form.columns + [n for n in (form.time_column, form.by) if n])

    def _use_header(self, header: list[str], separator: str) -> None:
        super()._use_header(header, separator)
        self.used = [self.columns[name] for name in self.form.columns]
        self.by = [self.columns[self.form.by]] if self.form.by else []
        self.time = [self.columns[self.form.time_column]] if self.form.time_column else []
        if len({*self.used, *self.by}) < len(self.used + self.by):
            raise ValueError(f"two of {self.required} are one column of {self.lines.name}")
        # "Temp, °C" with no quotation marks is two names, so that every row seems short.
        bare = re.sub(r'"[^"]*"', "x", self.lines.latest)
        self._split_name = separator == "," and 0 < len(re.findall(r", \S", bare)) < self.width - 1

    def _matches(self, name: str, cells: list[str]) -> list[int]:
        if found := super()._matches(name, cells):
            return found
        words = r"[\s_]*".join(map(re.escape, re.split(r"[\s_]+", name.strip())))
        loose = re.compile(f"{words}({_REMARK})", re.IGNORECASE)
        found = [i for i, cell in enumerate(cells) if loose.fullmatch(cell)]
        if name != self.form.time_column:  # `T` is not `t (s)`.
            found = [i for i in found if not roles.TIME_NAME.fullmatch(column_key(cells[i]))]
        return [] if found and any(map(meanings, cells)) else found  # That line is a setting.

    def _top_lines(self) -> Iterator[str]:
        for line in super()._top_lines():
            if line.startswith("LabVIEW Measurement"):
                self._labview = True
                yield from (x for x in islice(self.lines, MAX_PREAMBLE) if x.startswith("X_Value"))
            yield line

    def _records(self) -> Iterator[tuple[int, list[str]]]:
        if not self._labview:
            return super()._records()
        # Each segment may have a header of its own, whose lines begin with a word.
        return (r for r in super()._records() if any(r[1]) and not re.match(r"[A-Z*]", r[1][0]))

    def symbol_rows(self) -> Iterator[Row] | None:
        """Find the time column, and give the rows that have a symbol, if there are any."""
        blank, rows = {"", *self.form.codes}, self._whole(self._rows())
        rows = (row for row in rows if row.cells and row.cells[self.used[0]] not in blank)
        if not (row := next(rows, None)):
            return None
        self._find_time(row)
        return chain([row], rows)

    def step_rows(self) -> Iterator[Row] | None:
        """Find the time column, and give the rows that are steps, if there are any."""
        above: list[Row] = []
        for row in (rows := self._whole(self._rows())):
            if len(above) > MAX_PREAMBLE or not self._is_heading(row):
                break
            cells, separator = self._best_split(self.lines.latest)
            if not self._absent(cells) and self._is_loose(self.header):  # It was a title.
                self._use_header(cells, separator)
                return self.step_rows()
            if not self._absent(cells) and not self._is_loose(cells):
                problem = "could each be the header. Delete the other"
                raise row.error(f"this line and line {self.header_line} {problem}")
            above += [row] if row.cells or not above else []
        else:
            if not any(row.cells for row in above):
                return None
            row = above.pop()
        self._find_time(row)
        self.units = next((each for each in above if each.cells), None)
        if self.time:
            return self._without_events(chain([row], rows))
        # With no time to show it, a row of text may as well be a step with a bad reading.
        return self._untimed(chain(above, [row], rows))

    def _is_loose(self, cells: list[str]) -> bool:
        return not all(CsvTable._matches(self, name, cells) for name in self.required)

    def _is_heading(self, row: Row) -> bool:
        """Whether a row is empty or has only words, such as units, where numbers belong."""
        cells, named = row.cells, map(roles.TIME_NAME.fullmatch, self.keys)
        if not cells or any(map(is_date, cells)):
            return not cells
        if any(map(is_text, compress(cells, named))):
            return not any(meanings(cells[i]) for i in self.used)
        worded = all(is_text(cells[i]) or not cells[i] for i in self.used)
        return worded and any(map(is_text, cells)) and not any(map(meanings, cells))

    def _find_time(self, row: Row) -> None:
        self.first = row
        if self.form.time_column is None:
            self.time = roles.find_time(row, self.used, self.by)
        others = [i for i in range(self.width) if i not in self.used + self.time and not self.by]
        others.sort(key=lambda i: not roles.UNIT_NAME.fullmatch(self.keys[i]))
        self.suspects = others[:3]

    def _whole(self, rows: Iterator[Row]) -> Iterator[Row]:
        """Rows as wide as the header, unless one may have lost cells or digits."""
        width, above = len(self.header), deque[list[str]](maxlen=8)
        for row in rows:
            if cells := row.cells:
                if len(cells) < width or self.lines.latest[-1] not in "\r\n":
                    self._check_cut(row, above)
                above.append(cells)
                if len(cells) < width:
                    # Only its time shows that a row without its readings is not a footer.
                    stray = len(cells) <= max(self.used) and (len(cells) == 1 or self._has_no_time)
                    if len(cells) < self.width and (stray or self._split_name):
                        raise self._misfit(row)
                    row = Row(self, row.line, cells + [""] * (width - len(cells)))
            yield row

    def _check_cut(self, row: Row, above: Iterable[list[str]]) -> None:
        """Refuse a line that stops early, by its cells or its last digits beside those above."""
        last, ended = len(row.cells) - 1, self.lines.latest[-1] in "\r\n"
        shortest = len(row.cells) < min([self.width, *map(len, above)])
        if shortest and not ended:
            raise self._misfit(row)
        if (shortest or not ended) and last in self.used and meanings(row.cells[last]):
            column = [cells[last] for cells in (*above, row.cells) if any(cells[last : last + 1])]
            *usual, own = (len(re.sub(r"^[^.,]*", "", cell)) for cell in column)  # decimals
            if len(usual) > 2 and own < min(min(usual), max(2, 2 * min(usual) - max(usual))):
                fix = "add its other cells" if ended else "add a line end"
                problem = f"may have been cut short. Delete the line, or if it is whole {fix}"
                raise row.cell_error(last, f"{quote(row.cells[last])} {problem}")

    def _without_events(self, rows: Iterator[Row]) -> Iterator[Row]:
        """Leave out rows that have no value, and a note which the last with one did not have."""
        used = self.used
        notes = [i for i in range(self.width) if i not in self.time + self.by]
        before = self.first.cells[: self.time[0]] + [""] * self.width  # A label may lead each row.
        for row in rows:
            if not (cells := row.cells):
                continue
            if cells[used[0]] or any(cells[i] for i in used):
                before = cells
            elif any(cells[i] != before[i] and is_text(cells[i]) for i in notes):
                continue
            yield row

    def _untimed(self, rows: Iterator[Row]) -> Iterator[Row]:
        """Refuse the stray rows that times would have given away, and leave out empty ones."""
        empty, may_be_gap, self._has_no_time = None, self.form.hold or not self.form.inputs, True
        labels = [i for i in range(self.width) if not _SUMMARY.fullmatch(self.first.cells[i])]
        for row in rows:
            if not row.cells:
                empty = empty or row
                continue
            others = (cell for i, cell in enumerate(row.cells) if i not in self.used)
            if empty and may_be_gap and not any(others):
                raise empty.error(
                    "the row is empty, which in a log with no times may be a missing reading or "
                    "nothing at all. Write NaN in it, or delete it"
                )
            for cell in filter(_SUMMARY.fullmatch, (row.cells[i] for i in labels)):
                raise row.error(f"{quote(cell)} marks a row of totals, not a step. Delete it")
            if row.line == self.first.line + 1 and self.form.time_column is None:
                for index in roles.find_time(row, self.used, self.by):
                    raise self.first.cell_error(index, "the first row has no time. Fill it in")
            empty = None
            yield row

    def block(self, rows: Iterable[Row]) -> tuple[Steps, dict[int, Column]]:
        """The steps of some rows, one unit's after another's, and the columns that are needed."""
        places = [*{*self.used, *self.time, *self.by, *self.suspects}]
        lines, flat = [], list[str]()
        for _, line, cells in rows:
            lines.append(line)
            flat += [cells[place] for place in places]
        steps = new_steps(lines, len(self.used))
        table = np.array(flat, object).reshape(-1, len(places))
        for place in self.by:
            names = table[:, places.index(place)]
            Column(self, place, steps, names).refuse(names == "", "the unit is missing. Fill it in")
            numbers, units = pd.factorize(names)
            steps["unit"] = np.array([unescape(unit) for unit in units], object)[numbers]
            order = np.argsort(numbers, kind="stable")
            steps, table = steps[order], table[order]
        columns = {place: Column(self, place, steps, table[:, i]) for i, place in enumerate(places)}
        if parts := [columns[place].cells for place in self.time]:
            steps["time"] = parts[0] if len(parts) == 1 else [*map(roles.time_label, *parts)]
        return steps, columns
