"""Logs of readings and of symbols, followed a row at a time from a file or a stream."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NamedTuple

from jaxfd.io.clock import Clock
from jaxfd.io.dates import Calendar, is_date
from jaxfd.io.form import LogFormat
from jaxfd.io.numbers import Numbers, is_text, meanings
from jaxfd.io.table import MAX_PREAMBLE, Lines, Row, Table, quote, unescape
from jaxfd.io.times import Tick, Timeline, counts_rows, find_time, holds_dates, time_label, unit_of

MAX_FILLED = 1_000_000
"""The most steps that the gaps of one file may leave out together."""

LIVE_PREAMBLE = 10
"""The lines of a stream in which the header is looked for, since each may be long in coming."""

_SUMMARY = re.compile(r"(grand |sub)?(totals?|sum|summe|average|mean):?", re.IGNORECASE)


@dataclass
class Place:
    """All that a reader remembers of the rows so far, so that another can go on from there."""

    numbers: Numbers
    timeline: Timeline
    clock: Clock = field(default_factory=Clock)
    held: dict[str, float] = field(default_factory=dict)

    def save(self) -> dict[str, Any]:
        """A copy in plain values. This is `dataclasses.asdict`, fast enough for every row."""
        timeline = vars(self.timeline) | {"calendar": vars(self.timeline.calendar).copy()}
        parts = {"numbers": vars(self.numbers), "clock": vars(self.clock), "held": self.held}
        return {name: part.copy() for name, part in parts.items()} | {"timeline": timeline}

    @classmethod
    def restore(cls, saved: dict[str, Any]) -> "Place":
        """The inverse of `save`."""
        timeline = saved["timeline"] | {"calendar": Calendar(**saved["timeline"]["calendar"])}
        numbers, clock = Numbers(**saved["numbers"]), Clock(**saved["clock"])
        return cls(numbers, Timeline(**timeline), clock, saved["held"])


class Entry(NamedTuple):
    """One step of a log. `line` is 0 for a step that a gap left out, and `time` may be empty."""

    line: int
    time: str
    value: Any


class Reader:
    """What logs of every kind share: the table, its time column, and what stands above the data.

    Iterating gives a list of entries for each row: its own, after any for the gap above it.

    Args:
        live: answer each row before reading the next, in constant memory. Otherwise the whole
            log is read first, and later rows can settle what earlier ones leave in doubt.
        place: where the reader of an earlier part of the log stopped.
    """

    def __init__(
        self, lines: Lines, form: LogFormat, *, live: bool = False, place: Place | None = None
    ):
        self.form, self.live = form, live
        stated = [form.time_column] if isinstance(form.time_column, str) else []
        self.table = Table(lines, form.columns + stated, LIVE_PREAMBLE if live else MAX_PREAMBLE)
        self.used = [self.table.column(name) for name in form.columns]
        if len(set(self.used)) < len(self.used):
            raise ValueError(f"two of {form.columns} are one column of {lines.name}. Check both")
        self.time = [self.table.column(name) for name in stated]
        numbers = Numbers.stated(form.decimal)
        calendar = Calendar.stated(form.dayfirst, form.timezone)
        self.place = place or Place(numbers, Timeline(calendar))
        if form.decimal is not None:
            self.place.numbers = numbers
        if form.dayfirst is not None:
            self.place.timeline.calendar.orders = calendar.orders
        self.place.timeline.calendar.timezone = form.timezone

    @property
    def time_name(self) -> str | None:
        """What the time column is called, or None if there is none."""
        if not self.time:
            return None
        return " ".join(self.table.header[place] for place in self.time)

    def __iter__(self) -> Iterator[list[Entry]]:
        raise NotImplementedError

    def _find_time(self, first: Row) -> None:
        if self.form.time_column is None:
            self.time = find_time(self.table, first, self.used)

    def _needed(self, row: Row) -> Row:
        """A row less the cells that are not read, which in a wide log would fill the memory."""
        cells = [""] * (max(places := self.used + self.time) + 1)
        for place in places:
            cells[place] = row.cells[place]
        return Row(row.line, cells)

    def _timed(
        self, rows: Iterator[Row], numeric: list[int], *, strict: bool
    ) -> Iterator[tuple[Row, Tick | None]]:
        """The rows with their times. `numeric` are the columns that show the decimal mark."""
        numbers, timeline = self.place.numbers, self.place.timeline
        for part in ([row] for row in rows) if self.live else [list(map(self._needed, rows))]:
            dated = self.time and not meanings(time_label(part[0], self.time))
            columns = numeric if dated else numeric + self.time
            numbers.learn(row.cells[place] for row in part for place in columns)
            if dated:
                timeline.calendar.learn(time_label(row, self.time) for row in part)
            for row in part:
                if self.time:
                    yield row, timeline.advance(self.table, row, self.time, numbers, strict=strict)
                else:
                    yield row, None


class SymbolReader(Reader):
    """A log of symbols, which come when they will. A row with no symbol reports nothing."""

    def __iter__(self) -> Iterator[list[Entry]]:
        (column,) = self.used
        rows = (row for row in self.table.rows() if row.cells[column])
        if first := next(rows, None):
            self._find_time(first)
            for row, tick in self._timed(chain([first], rows), [], strict=False):
                yield [Entry(row.line, tick.label if tick else "", unescape(row.cells[column]))]


class StepReader(Reader):
    """A log of readings and inputs, one row for each step of the model."""

    _unit_note = ""  # how the time column's numbers were taken, for an error to say

    def __iter__(self) -> Iterator[list[Entry]]:
        if (rows := self._data_rows()) is None:
            return
        clock, filled = self.place.clock, 0
        timed: Any = self._timed(rows, self.used, strict=True)
        if not self.live:
            timed = list(timed)
            clock.learn([tick.interval for _, tick in timed if tick and tick.interval])
        for row, tick in timed:
            gap = self._gap(row, tick) if tick and tick.interval else []
            filled += len(gap)
            if filled > MAX_FILLED and not self.live:
                message = f"the gaps leave out over {MAX_FILLED:,} steps. Split the log"
                raise self.table.error(row, self.time[0], message)
            yield [*gap, Entry(row.line, tick.label if tick else "", self._values(row))]
        try:
            clock.check_period()
        except ValueError as error:
            raise ValueError(f"{self.table.lines.name}: {error}{self._unit_note}") from None

    def _data_rows(self) -> Iterator[Row] | None:
        """Find the time column and the period, and give the rows below any that hold units."""
        rows = self.table.rows(keep_empty=True)
        above: dict[str, Row] = {}
        for first in rows:
            if not first.cells:
                above.setdefault("empty", first)
            elif not any(is_text(first.cells[place]) for place in self.used) or any(
                meanings(cell) or is_date(cell) for cell in first.cells
            ):
                break
            elif not self.table.absent(first.cells):
                raise self.table.lines.error(
                    first.line,
                    f"this line and line {self.table.header_line} could each be the header. "
                    "Delete the other",
                )
            else:
                above.setdefault("units", first)
        else:
            if "units" in above:
                self._values(above["units"])
            return None
        self._find_time(first)
        if period := self._period(first, above.get("units")):
            self.place.clock.period, self.place.clock.stated = period, True
        if self.time:
            return (row for row in chain([first], rows) if row.cells)
        # With no time to show it, a row of text may as well be a step with a bad reading.
        return self._untimed(chain(sorted(above.values()), [first], rows), first)

    def _period(self, first: Row, units: Row | None) -> float | None:
        """The stated period, in the unit of the time column."""
        period = self.form.period_in(1.0)
        if not self.time or holds_dates(self.table, first, self.time):
            return period
        (place,) = self.time
        if self.form.time_column is None and counts_rows(self.table, first, place):
            self._unit_note = ". The column is taken to count steps: if it is a time, call it so"
            return 1.0
        unit = unit_of(self.table.header[place]) or (units and unit_of(units.cells[place]))
        if not unit and self.form.period_has_unit:
            self._unit_note = ". The times are taken as seconds: name another unit as in 'time (h)'"
        return self.form.period_in(unit or 1.0)

    def _untimed(self, rows: Iterator[Row], first: Row) -> Iterator[Row]:
        """Refuse the stray rows that times would have given away, and leave out empty ones."""
        empty, lossy = None, self.form.hold or not self.form.inputs
        labels = [place for place, cell in enumerate(first.cells) if not _SUMMARY.fullmatch(cell)]
        for row in rows:
            if not row.cells:
                empty = empty or row
                continue
            others = (cell for place, cell in enumerate(row.cells) if place not in self.used)
            if empty and lossy and not any(others):
                raise self.table.lines.error(
                    empty.line,
                    "the row is empty, which in a log with no times may be a missing reading or "
                    "nothing at all. Write NaN in it, or delete it",
                )
            for cell in filter(_SUMMARY.fullmatch, (row.cells[place] for place in labels)):
                message = f"{quote(cell)} marks a row of totals, not a step. Delete it"
                raise self.table.lines.error(row.line, message)
            if row.line == first.line + 1 and self.form.time_column is None:
                for place in find_time(self.table, row, self.used):
                    raise self.table.error(first, place, "the first row has no time. Fill it in")
            empty = None
            yield row

    def _gap(self, row: Row, tick: Any) -> list[Entry]:
        """The steps left out above a row, as missing readings under the inputs that held."""
        try:
            steps = self.place.clock.advance(tick.interval)
            if steps == 1:
                return []
            tick.check_gap(tick.interval / steps)
            if self.form.inputs and not self.form.hold:
                raise ValueError(
                    f"{steps - 1:,} step(s) of {self.place.clock.period:g} are missing before "
                    f"{quote(tick.label)}, and their inputs are unknown. Add the rows, or set "
                    "hold=True if inputs keep their last value. If no step is missing, the log "
                    "has another period than the model"
                )
        except ValueError as error:
            raise self.table.error(row, self.time[0], f"{error}{self._unit_note}") from None
        values = [self.place.held.get(name, math.nan) for name in self.form.columns]
        return [Entry(0, tick.earlier(back / steps), values) for back in range(steps - 1, 0, -1)]

    def _values(self, row: Row) -> list[float]:
        held, values = self.place.held, []
        for name, place in zip(self.form.columns, self.used, strict=True):
            value = self.place.numbers.read(self.table, row, place)
            if name in self.form.input_columns:
                if math.isnan(value) and not (self.form.hold and name in held):
                    raise self.table.error(
                        row,
                        place,
                        "an input is missing. Fill it in"
                        + (", or set hold=True to keep its last value" if name in held else ""),
                    )
                value = held[name] = held[name] if math.isnan(value) else value
            values.append(value)
        return values
