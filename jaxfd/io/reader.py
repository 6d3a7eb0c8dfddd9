"""Reading a log in blocks: whole, or a row at a time from a stream."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from datetime import datetime

import numpy as np
import pandas as pd

from jaxfd.core.types import Json
from jaxfd.io import roles
from jaxfd.io.clock import Clock
from jaxfd.io.covered import Covered, End
from jaxfd.io.dates import SECOND
from jaxfd.io.form import LogFormat
from jaxfd.io.log_table import LogTable
from jaxfd.io.numbers import NumberFormat
from jaxfd.io.steps import Column, Floats, Steps
from jaxfd.io.table import Lines, Row, unescape
from jaxfd.io.times import Timeline

_HALF_A_DAY = 43200


@dataclass
class Bookmark:
    """All that a reader remembers of the rows so far, so that another can go on from there."""

    numbers: NumberFormat = field(default_factory=NumberFormat)
    timeline: Timeline = field(default_factory=Timeline)
    clock: Clock = field(default_factory=Clock)
    held: dict[str, float] = field(default_factory=dict)
    time_names: list[str] = field(default_factory=list)
    extremes: dict[str, list[float]] = field(default_factory=dict)
    covered: Covered | None = None  # kept only for a state that is saved

    @classmethod
    def restore(cls, saved: Json) -> "Bookmark":
        """The inverse of `dataclasses.asdict`. Older states hold their dates in a `calendar`."""
        times = dict(saved["timeline"])
        if calendar := times.pop("calendar", None):
            times |= {"orders": calendar["orders"], "moment": times.pop("number")}
            for latest in calendar["latest"].values() if calendar["timezone"] else ():
                times["moment"] = round(datetime.fromisoformat(latest).timestamp() * SECOND)
        parts = NumberFormat(**saved["numbers"]), Timeline(**times), Clock(**saved["clock"])
        names, extremes = saved.get("time_names", []), saved.get("extremes", {})
        return cls(*parts, saved["held"], names, extremes, Covered(**saved.get("covered", {})))


class LogReader(Iterable[Steps]):
    """What logs of every kind share: the table, and its times, which may never run backwards.

    Iterating gives blocks of steps. A file is one block, in which later rows can settle what
    earlier ones leave in doubt. A stream has a block for each row, and so needs constant memory.

    Attributes:
        bookmark: where it has got to. It may be given that of an earlier part of the log.
    """

    symbols: bool
    _note = ""  # how the time column's numbers were taken, for an error to say

    def __init__(self, lines: Lines, form: LogFormat, bookmark: Bookmark | None = None):
        self.form, self.bookmark = form, bookmark or Bookmark()
        if form.resample and (lines.live or self.bookmark.covered):
            raise ValueError("--resample needs the whole log: give a file, and no --state")
        self.table = LogTable(lines, form)
        if form.decimal is not None:
            self.bookmark.numbers = NumberFormat.stated(form.decimal)
        if form.dayfirst is not None:
            self.bookmark.timeline.orders = [bool(form.dayfirst)]
        self.bookmark.timeline.timezone = form.timezone

    def _blocks(self, rows: Iterator[Row]) -> Iterator[tuple[Steps, dict[int, Column], Floats]]:
        """The steps and the columns of each block, and the interval above each of its rows."""
        table, numbers, timeline = self.table, self.bookmark.numbers, self.bookmark.timeline
        self.bookmark.time_names = [table.header[place] for place in table.time]
        if table.time and timeline.dated is None:
            timeline.dated = roles.holds_dates(table.first, table.time)
        if covered := self.bookmark.covered:
            end = End(self._has_last_time, self._lateness) if table.time else None
            rows = covered.new_rows(rows, self._cells, end, self.symbols)
        for part in ([row] for row in rows) if table.lines.live else [rows]:
            steps, columns = table.block(part)
            if not len(steps):
                return
            for place in table.used * (not self.symbols) + table.time * (not timeline.dated):
                numbers.learn(columns[place].cells)
            label, intervals = timeline.label, np.full(len(steps), np.nan)
            if table.time:
                intervals = timeline.advance(self._times(steps), numbers, exact=not self.symbols)
            for place in table.suspects if len(steps) > 1 else ():
                self._check_one_unit(columns[place], intervals)
            self._check_order(steps, intervals, label)
            if covered:
                cells = [columns[place].cells for place in table.used + table.time]
                for *row, interval in zip(*cells, intervals.tolist(), strict=True):
                    covered.add(row, same_time=interval == 0)
            yield steps, columns, intervals

    def _times(self, steps: Steps) -> Column:
        return Column(self.table, self.table.time[-1], steps, steps["time"], self._note)

    def _is_late(self, intervals: Floats) -> np.ndarray:
        return intervals < 0 if self.symbols else intervals <= 0

    def _check_order(self, steps: Steps, intervals: Floats, label: str) -> None:
        """Refuse times that go back or repeat. `label` is the one above them."""
        timeline, late = self.bookmark.timeline, self._is_late(intervals)
        if self.form.resample:  # It sorts them, unless they start again for want of a date.
            late = (intervals < -_HALF_A_DAY) & bool(timeline.dated and not timeline.has_year)
        if not late.any():
            return
        if timeline.dated and not timeline.has_year:
            hint = "If they start again, add the dates or set time_column=False (--no-time-column)"
        elif timeline.dated:
            hint = "If the clocks went back, state the timezone (--timezone)"
        else:
            hint = "If this is no time, set time_column (--time-column, --no-time-column)"
        hint += "" if self.form.by else ". For several units, name their column with by= (--by)"
        fix = "" if self.symbols or self.form.resample else ", or set resample=True (--resample)"
        row = late.argmax()
        self._times(steps).refuse(
            late,
            f"the time {'runs backwards' if intervals[row] else 'repeats'}, from {{above!r}} to "
            f"{{cell}}. Sort the rows and keep each once{fix}. {hint}",
            above=steps["time"][row - 1] if row else label,
        )

    def _check_one_unit(self, column: Column, intervals: Floats) -> None:
        """Refuse a column that seems to name units: by its name, or by where the times go back."""
        cells, where, way_out = column.cells, self._is_late(intervals), ""
        if not roles.UNIT_NAME.fullmatch(self.table.keys[column.place]):
            runs = pd.Series(column.steps["moment"]).groupby(cells) if where.any() else None
            if runs is None or 2 * runs.ngroups > len(cells) or self._is_late(runs.diff()).any():
                return
        elif self.form.time_column is None and not where.any() and len(set(cells)) < len(cells):
            where = np.full(len(cells), True)
            way_out = ". For one run, state time_column (--time-column, --no-time-column)"
        column.refuse(
            where & np.append(False, cells[1:] != cells[:-1]),
            "the log seems to hold several units. State by={name!r} (the option --by) to take each "
            "as a run of its own" + way_out,
            name=self.table.header[column.place],
        )

    def _cells(self, row: Row) -> list[str]:
        return [row.cells[place] for place in self.table.used + self.table.time]

    def _has_last_time(self, row: Row) -> bool:
        label = roles.time_label(*(row.cells[place] for place in self.table.time))
        return label == self.bookmark.timeline.label

    def _lateness(self, row: Row) -> ValueError | None:
        """Why a row cannot follow the last one, if its time is to blame."""
        steps, trial = self.table.block([row])[0], replace(self.bookmark.timeline)
        intervals = trial.advance(self._times(steps), self.bookmark.numbers, exact=False)
        try:
            self._check_order(steps, intervals, self.bookmark.timeline.label)
        except ValueError as error:
            return error
        return None


class SymbolReader(LogReader):
    """A log of symbols, which come when they will. A row with no symbol reports nothing."""

    symbols = True

    def __iter__(self) -> Iterator[Steps]:
        for steps, columns, _ in self._blocks(rows) if (rows := self.table.symbol_rows()) else ():
            steps["symbol"] = [unescape(cell) for cell in columns[self.table.used[0]].cells]
            yield steps
