"""Logs of readings and of symbols: whole, or a row at a time from a stream."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from itertools import chain
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from jaxfd.core.types import Json
from jaxfd.detect.timed import Log, check_interval
from jaxfd.io import times
from jaxfd.io.clock import Clock, roundest
from jaxfd.io.covered import Covered
from jaxfd.io.dates import Calendar, is_date
from jaxfd.io.form import ColumnNames, LogFormat
from jaxfd.io.numbers import NumberFormat, is_text, meanings
from jaxfd.io.table import CsvTable, Lines, Row, Source, open_lines, quote, unescape
from jaxfd.io.times import RowTime, Timeline

MAX_FILLED = 1_000_000
"""The most steps that the gaps of one file may leave out together."""

_SUMMARY = re.compile(r"(grand |sub)?(totals?|sum|summe|average|mean):?", re.IGNORECASE)


def read_log(
    source: Source,
    readings: ColumnNames,
    inputs: ColumnNames | dict[str, ColumnNames] | None = None,
    *,
    time_column: str | Literal[False] | None = None,
    period: float | str | timedelta | None = None,
    hold: bool = False,
    decimal: str | None = None,
    dayfirst: bool | None = None,
    timezone: str | None = None,
) -> Log:
    r"""Read a log of readings and inputs, and check that its rows are evenly spaced steps.

    Separators, decimal commas, titles, units and date spellings are read as they come. What
    could mean two things is refused with a `ValueError` that names the line and the remedy, and
    so are times that repeat, run backwards or keep no period. A gap becomes missing readings if
    there are no inputs, or if they `hold`.

    Args:
        source: a path, an open text file, or a pandas frame or column.
        readings: a column for a scalar reading, or a list of columns for a vector.
        inputs: a column, a list of columns, or a dict of either, shaped like one input.
        time_column: the column of times. By default it is found by its name or its dates. False
            takes the rows as evenly spaced.
        period: the model's step, as a number or a time such as `"15min"`. A log with another
            period is refused. By default it is the log's usual interval. Times that are plain
            numbers count seconds, unless the header names a unit, as in `time (min)`.
        hold: whether an input keeps its last value over a gap or an empty cell.
        decimal: the decimal mark, `"."` or `","`, where a number such as 1,234 is in doubt.
        dayfirst: whether 01/02/2024 is in February, where no other date settles it.
        timezone: the zone of local times, such as `"Europe/Paris"`, for changes of the clocks.

    >>> import io
    >>> text = "Time;Temp;Heater\n0;20,5;1\n60;20,75;0\n180;20,25;1"
    >>> log = fd.read_log(io.StringIO(text), "temp", "heater", hold=True)
    >>> log.times, log.observations.tolist(), log.inputs.tolist()
    (['0', '60', '120', '180'], [20.5, 20.75, nan, 20.25], [1.0, 0.0, 0.0, 1.0])
    """
    form = LogFormat(readings, inputs, time_column, period, hold, decimal, dayfirst, timezone)
    with open_lines(source) as lines:
        reader = StepReader(lines, form)
        entries = [entry for row in reader for entry in row]
    if not entries:
        raise ValueError(f"{lines.name} has a header but no rows")
    return reader.log(entries)


@dataclass
class Bookmark:
    """All that a reader remembers of the rows so far, so that another can go on from there."""

    numbers: NumberFormat = field(default_factory=NumberFormat)
    timeline: Timeline = field(default_factory=Timeline)
    clock: Clock = field(default_factory=Clock)
    held: dict[str, float] = field(default_factory=dict)
    time_names: list[str] = field(default_factory=list)
    covered: Covered | None = None  # kept only for a state that is saved

    @classmethod
    def restore(cls, saved: Json) -> "Bookmark":
        """The inverse of `dataclasses.asdict`."""
        timeline = saved["timeline"] | {"calendar": Calendar(**saved["timeline"]["calendar"])}
        numbers, clock = NumberFormat(**saved["numbers"]), Clock(**saved["clock"])
        names, covered = saved.get("time_names", []), Covered(**saved.get("covered", {}))
        return cls(numbers, Timeline(**timeline), clock, saved["held"], names, covered)


class LogEntry(NamedTuple):
    """One step of a log.

    Attributes:
        line: its line in the file, or 0 if a gap left it out.
        time: as written, or empty if the log has none.
        values, symbol: the numbers in the format's `columns`, or in a log of symbols the symbol.
        moment: the time as a value.
    """

    line: int
    time: str
    values: Sequence[float] = ()
    symbol: str = ""
    moment: datetime | float | None = None


class LogReader(Iterable[list[LogEntry]]):
    """What logs of every kind share: the table, its time column, and what stands above the data.

    Iterating gives a list of entries for each row: its own, after any for the gap above it.
    Live lines are answered one by one, in constant memory. Otherwise the whole log is read first,
    and later rows can settle what earlier ones leave in doubt.

    Attributes:
        bookmark: where it has got to. It may be given that of an earlier part of the log.
        used, time: the indices of the format's `columns`, and of the columns of the time.
    """

    def __init__(self, lines: Lines, form: LogFormat, bookmark: Bookmark | None = None):
        self.form, self.live, self.bookmark = form, lines.live, bookmark or Bookmark()
        stated = [form.time_column] if isinstance(form.time_column, str) else []
        self.table = CsvTable(lines, form.columns + stated)
        self.used = [self.table.columns[name] for name in form.columns]
        if len(set(self.used)) < len(self.used):
            raise ValueError(f"two of {form.columns} are one column of {lines.name}. Check both")
        self.time = [self.table.columns[name] for name in stated]
        if form.decimal is not None:
            self.bookmark.numbers = NumberFormat.stated(form.decimal)
        self.bookmark.timeline.calendar.state(form.dayfirst, form.timezone)

    def _find_time(self, first: Row) -> None:
        if self.form.time_column is None:
            self.time = times.find_time(first, self.used)
        self.bookmark.time_names = [self.table.header[index] for index in self.time]

    def _needed(self, row: Row) -> Row:
        """A row less the cells that are not read, which in a wide log would fill the memory."""
        cells = [""] * (max(indices := self.used + self.time) + 1)
        for index in indices:
            cells[index] = row.cells[index]
        return Row(row.table, row.line, cells)

    def _timed(
        self, rows: Iterator[Row], numeric: list[int], *, strict: bool
    ) -> Iterator[tuple[Row, RowTime | None]]:
        """The rows with their times. `numeric` are the columns that show the decimal mark."""
        numbers, timeline = self.bookmark.numbers, self.bookmark.timeline
        if covered := self.bookmark.covered:
            rows = self._new(rows, covered, strict)
        for part in ([row] for row in rows) if self.live else [list(map(self._needed, rows))]:
            dated = part and self.time and not meanings(times.time_label(part[0], self.time))
            columns = numeric if dated else numeric + self.time
            numbers.learn(row.cells[index] for row in part for index in columns)
            if dated:
                timeline.calendar.learn(times.time_label(row, self.time) for row in part)
            for row in part:
                time = timeline.advance(row, self.time, numbers, strict) if self.time else None
                if covered:
                    covered.add(self._cells(row), same_time=time is not None and time.interval == 0)
                yield row, time

    def _cells(self, row: Row) -> list[str]:
        return [row.cells[index] for index in self.used + self.time]

    def _new(self, rows: Iterator[Row], covered: Covered, strict: bool) -> Iterator[Row]:
        """The rows after those that an earlier part of the log has covered."""
        rows, again = covered.pass_over(rows, self._cells, bool(self.time), symbols=not strict)
        if not again:
            covered.begin_part()
        if again or not self.time or not (first := next(rows, None)):
            return rows
        if not (error := self._lateness(first, strict)):
            return chain([first], rows)
        covered.parts.pop()
        label, repeats = self.bookmark.timeline.label, 0
        for row in chain([first], rows) if strict or covered.repeats else ():
            if times.time_label(row, self.time) == label:
                repeats += 1
                if repeats >= covered.repeats and covered.ends_with(self._cells(row)):
                    return rows
            elif not self._lateness(row, strict):
                break
        raise ValueError(
            f"{error}. A log may go back before the end of the saved state only if it holds the "
            "state's last row again"
        )

    def _lateness(self, row: Row, strict: bool) -> ValueError | None:
        """Why a row cannot follow the last one, if it cannot."""
        timeline = self.bookmark.timeline
        trial = replace(timeline, calendar=replace(timeline.calendar))
        try:
            trial.advance(row, self.time, self.bookmark.numbers, strict)
        except ValueError as error:
            return error if isinstance(error, times.OutOfOrder) else None
        return None


class SymbolReader(LogReader):
    """A log of symbols, which come when they will. A row with no symbol reports nothing."""

    def __iter__(self) -> Iterator[list[LogEntry]]:
        (column,) = self.used
        rows = (row for row in self.table.rows() if row.cells[column])
        if first := next(rows, None):
            self._find_time(first)
            for row, time in self._timed(chain([first], rows), [], strict=False):
                symbol = unescape(row.cells[column])
                yield [LogEntry(row.line, time.label if time else "", symbol=symbol)]


class StepReader(LogReader):
    """A log of readings and inputs, one row for each step of the model."""

    _unit_note = ""  # how the time column's numbers were taken, for an error to say
    _unit: float | None = 1.0  # the seconds in one of those, unless they count steps

    def __iter__(self) -> Iterator[list[LogEntry]]:
        if (rows := self._data_rows()) is None:
            return
        clock, filled = self.bookmark.clock, 0
        timed: Iterable[tuple[Row, RowTime | None]] = self._timed(rows, self.used, strict=True)
        if not self.live:
            timed = list(timed)
            clock.learn([time.interval for _, time in timed if time and time.interval])
        for row, time in timed:
            gap = self._gap(row, time, time.interval) if time and time.interval else []
            filled += len(gap)
            if filled > MAX_FILLED and not self.live:
                message = f"the gaps leave out over {MAX_FILLED:,} steps. Split the log"
                raise row.cell_error(self.time[0], message)
            label, moment = time[:2] if time else ("", None)
            yield [*gap, LogEntry(row.line, label, self._values(row), moment=moment)]
        try:
            clock.check_period()
        except ValueError as error:
            raise ValueError(f"{self.table.lines.name}: {error}{self._unit_note}") from None

    @property
    def interval(self) -> pd.Timedelta | None:
        """The length of a step as a time, if it is known."""
        clock = self.bookmark.clock
        if self.form.period_has_unit:
            return pd.to_timedelta(self.form.period_in(1.0), "s")
        if not (clock.period and self._unit and self.time):
            return None
        seconds = clock.period * self._unit
        return pd.to_timedelta(seconds if clock.stated else roundest(seconds), "s")

    def expect(self, period: pd.Timedelta | None) -> None:
        """Refuse a log with another period than a requirement's, from now on too."""
        check_interval(self.interval, period)
        clock = self.bookmark.clock
        if period is not None and self._unit and self.time and not clock.stated:
            clock.period, clock.stated = period / pd.to_timedelta(self._unit, "s"), True

    def log(self, entries: list[LogEntry]) -> Log:
        """Some of its entries as one."""
        labels = index = None
        if self.time:
            labels = [entry.time for entry in entries]
            index = self.bookmark.timeline.index(labels, [entry.moment for entry in entries])
            index = index.rename(" ".join(self.bookmark.time_names) or "time")
        lines, period = np.array([entry.line for entry in entries]), self.bookmark.clock.period
        values = self.form.arrange([entry.values for entry in entries])
        return Log(*values, labels, lines, period, index, self.interval)

    def _data_rows(self) -> Iterator[Row] | None:
        """Find the time column and the period, and give the rows below any that hold units."""
        rows = self.table.rows(keep_empty=True)
        above: dict[str, Row] = {}
        for first in rows:
            if not first.cells:
                above.setdefault("empty", first)
            elif not any(is_text(first.cells[index]) for index in self.used) or any(
                meanings(cell) or is_date(cell) for cell in first.cells
            ):
                break
            elif not self.table.absent(first.cells):
                raise first.error(
                    f"this line and line {self.table.header_line} could each be the header. "
                    "Delete the other"
                )
            else:
                above.setdefault("units", first)
        else:
            if "units" in above:
                self._values(above["units"])
            return None
        self._find_time(first)
        if period := self._period(first, above.get("units")):
            self.bookmark.clock.period, self.bookmark.clock.stated = period, True
        if self.time:
            return (row for row in chain([first], rows) if row.cells)
        # With no time to show it, a row of text may as well be a step with a bad reading.
        return self._untimed(chain(above.values(), [first], rows), first)

    def _period(self, first: Row, units: Row | None) -> float | None:
        """The stated period, in the unit of the time column."""
        period = self.form.period_in(1.0)
        if not self.time or times.holds_dates(first, self.time):
            return period
        (index,) = self.time
        if self.form.time_column is None and times.counts_rows(first, index):
            self._unit_note = ". The column is taken to count steps: if it is a time, call it so"
            self._unit = None
            return 1.0
        unit = times.unit_of(self.table.header[index])
        if units and not unit:
            unit = times.unit_of(units.cells[index])
        if not unit and self.form.period_has_unit:
            self._unit_note = ". The times are taken as seconds: name another unit as in 'time (h)'"
        self._unit = unit or 1.0
        return self.form.period_in(self._unit)

    def _untimed(self, rows: Iterator[Row], first: Row) -> Iterator[Row]:
        """Refuse the stray rows that times would have given away, and leave out empty ones."""
        empty, may_be_gap = None, self.form.hold or not self.form.inputs
        labels = [index for index, cell in enumerate(first.cells) if not _SUMMARY.fullmatch(cell)]
        for row in rows:
            if not row.cells:
                empty = empty or row
                continue
            others = (cell for index, cell in enumerate(row.cells) if index not in self.used)
            if empty and may_be_gap and not any(others):
                raise empty.error(
                    "the row is empty, which in a log with no times may be a missing reading or "
                    "nothing at all. Write NaN in it, or delete it"
                )
            for cell in filter(_SUMMARY.fullmatch, (row.cells[index] for index in labels)):
                raise row.error(f"{quote(cell)} marks a row of totals, not a step. Delete it")
            if row.line == first.line + 1 and self.form.time_column is None:
                for index in times.find_time(row, self.used):
                    raise first.cell_error(index, "the first row has no time. Fill it in")
            empty = None
            yield row

    def _gap(self, row: Row, time: RowTime, interval: float) -> list[LogEntry]:
        """The steps left out above a row, as missing readings under the inputs that held."""
        try:
            steps = self.bookmark.clock.advance(interval)
            if steps == 1:
                return []
            time.check_gap(interval / steps)
            if self.form.inputs and not self.form.hold:
                raise ValueError(
                    f"{steps - 1:,} step(s) of {self.bookmark.clock.period:g} are missing before "
                    f"{quote(time.label)}, and their inputs are unknown. Add the rows, or set "
                    "hold=True if inputs keep their last value. If no step is missing, the log "
                    "has another period than the model"
                )
        except ValueError as error:
            raise row.cell_error(self.time[0], f"{error}{self._unit_note}") from None
        values = [self.bookmark.held.get(name, math.nan) for name in self.form.columns]
        before = (time.before(back / steps) for back in range(steps - 1, 0, -1))
        return [LogEntry(0, label, values, moment=moment) for label, moment in before]

    def _values(self, row: Row) -> list[float]:
        held, values = self.bookmark.held, []
        for name, index in zip(self.form.columns, self.used, strict=True):
            value = self.bookmark.numbers.read(row, index)
            if name in self.form.input_columns:
                if math.isnan(value) and not (self.form.hold and name in held):
                    hint = ", or set hold=True to keep its last value" if name in held else ""
                    raise row.cell_error(index, f"an input is missing. Fill it in{hint}")
                value = held[name] = held[name] if math.isnan(value) else value
            values.append(value)
        return values
