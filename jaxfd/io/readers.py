"""Logs of readings and of symbols, followed a row at a time from a file or a stream."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cached_property
from itertools import chain
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd

from jaxfd.io.clock import Clock
from jaxfd.io.numbers import Numbers, is_text, meanings
from jaxfd.io.table import MAX_PREAMBLE, Lines, Row, Table, quote, unescape
from jaxfd.io.times import Calendar, Tick, Timeline, counts_rows, find_time, is_date, time_label

Columns = str | Sequence[str]

MAX_FILLED = 1_000_000
"""The most steps that the gaps of one file may leave out together."""

LIVE_PREAMBLE = 10
"""The lines of a stream in which the header is looked for, since each may be long in coming."""

_SUMMARY = re.compile(r"(grand |sub)?(totals?|sum|summe|average|mean):?", re.IGNORECASE)


@dataclass(frozen=True)
class LogFormat:
    """Which columns of a log hold what, and how it is written. `read_log` explains the fields."""

    readings: Columns
    inputs: Columns | Mapping[str, Columns] | None = None
    time_column: str | Literal[False] | None = None
    period: float | str | timedelta | None = None
    hold: bool = False
    decimal: str | None = None
    dayfirst: bool | None = None
    timezone: str | None = None

    def __post_init__(self) -> None:
        groups = self.inputs.values() if isinstance(self.inputs, Mapping) else [self.inputs]
        for group in [self.readings, *([] if self.inputs is None else groups)]:
            names = group if isinstance(group, list | tuple) else [group]
            if not names or not all(isinstance(name, str) and name.strip() for name in names):
                raise ValueError(f"name a column or give a list of names, not {group!r}")
        if not (self.time_column in (None, False) or isinstance(self.time_column, str)):
            raise ValueError(f"time_column must be a name or False, not {self.time_column!r}")
        if self.hold not in (True, False) or self.dayfirst not in (True, False, None):
            raise ValueError("hold and dayfirst must each be True or False")

    @cached_property
    def input_columns(self) -> list[str]:
        """The names of the inputs."""
        return _names(self.inputs)

    @cached_property
    def columns(self) -> list[str]:
        """The names of the readings and the inputs, each once."""
        return list(dict.fromkeys(_names(self.readings) + self.input_columns))

    def arrange(self, values: Sequence[Sequence[float]]) -> tuple[np.ndarray, Any]:
        """The readings and the inputs, time first, from rows of the `columns`."""
        by_name = dict(zip(self.columns, np.array(values, float).T, strict=True))

        def gather(names: Any) -> Any:
            if isinstance(names, Mapping):
                return {key: gather(group) for key, group in names.items()}
            if isinstance(names, list | tuple):
                return np.stack([by_name[name] for name in names], axis=-1)
            return by_name.get(names)

        return gather(self.readings), gather(self.inputs)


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

    def _timed(
        self, rows: Iterator[Row], numeric: list[int], *, strict: bool
    ) -> Iterator[tuple[Row, Tick | None]]:
        """The rows with their times. `numeric` are the columns that show the decimal mark."""
        numbers, timeline = self.place.numbers, self.place.timeline
        for part in ([row] for row in rows) if self.live else [list(rows)]:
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
            raise ValueError(f"{self.table.lines.name}: {error}") from None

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
            else:
                above.setdefault("units", first)
        else:
            if "units" in above:
                self._values(above["units"])
            return None
        self._find_time(first)
        period = _seconds(self.form.period)
        if self.form.time_column is None and any(
            counts_rows(self.table, first, i) for i in self.time
        ):
            period = 1.0
        if period:
            self.place.clock.period, self.place.clock.stated = period, True
        if self.time:
            return (row for row in chain([first], rows) if row.cells)
        # With no time to show it, a row of text may as well be a step with a bad reading.
        return self._untimed(chain(sorted(above.values()), [first], rows), first)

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
            tick.check_gap()
            if self.form.inputs and not self.form.hold:
                raise ValueError(
                    f"{steps - 1:,} step(s) of {self.place.clock.period:g} are missing before "
                    f"{quote(tick.label)}, and their inputs are unknown. Add the rows, or set "
                    "hold=True if inputs keep their last value. If no step is missing, the log "
                    "has another period than the model"
                )
        except ValueError as error:
            raise self.table.error(row, self.time[0], error) from None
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


def _names(columns: Any) -> list[str]:
    if isinstance(columns, Mapping):
        return [name for group in columns.values() for name in _names(group)]
    return [columns] if isinstance(columns, str) else list(columns or ())


def _seconds(period: Any) -> float | None:
    """A period as a number: itself, or the seconds in a length of time such as "15min"."""
    if period is None:
        return None
    try:
        if isinstance(period, timedelta | np.timedelta64) or (
            isinstance(period, str) and not meanings(period)
        ):
            value = pd.Timedelta(period).total_seconds()
        else:
            value = float(period)
    except (TypeError, ValueError):
        value = math.nan
    if not 0 < value < math.inf:
        raise ValueError(f'period must be a positive number or a time such as "1h", not {period!r}')
    return value
