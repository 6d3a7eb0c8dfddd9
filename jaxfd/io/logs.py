"""Logs of readings and of symbols: whole, or a row at a time from a stream."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from typing import Literal

import numpy as np
import pandas as pd

from jaxfd.core.types import Json
from jaxfd.detect.timed import Log, as_fleet, check_interval
from jaxfd.io import roles
from jaxfd.io.clock import Clock, roundest
from jaxfd.io.covered import Covered, End
from jaxfd.io.dates import DAY, SECOND
from jaxfd.io.form import ColumnNames, LogFormat
from jaxfd.io.log_table import LogTable
from jaxfd.io.numbers import NumberFormat, refuse_codes
from jaxfd.io.steps import Column, Floats, Steps, first, unit_starts
from jaxfd.io.table import Lines, Row, Source, open_lines, quote, unescape
from jaxfd.io.times import Timeline

MAX_FILLED = 1_000_000
"""The most steps that the gaps of one file may leave out together."""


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
    missing: float | str | Sequence[float | str] | None = None,
    encoding: str = "utf-8",
    resample: bool = False,
    by: str | None = None,
) -> Log:
    r"""Read a log of readings and inputs, and check that its rows are evenly spaced steps.

    Separators, decimal commas, titles, units and date spellings are read as they come. What
    could mean two things is refused with a `ValueError` that names the line and the remedy, and
    so are times that repeat, run backwards or keep no period. A gap becomes missing readings if
    there are no inputs, or if they `hold`.

    Args:
        source: the path of a text, Excel or Parquet file, an open text file, or a pandas object.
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
        missing: a code for no value, such as -9999, or a list of them. By default, what looks like
            one is refused. `[]` takes every number as it stands.
        encoding: that of a text file.
        resample: put uneven or repeated times on the period. Each step then has the mean of the
            readings that are nearest to it, and the last of their inputs.
        by: a column that names units, such as engines or patients. Each is one run of a batch.

    >>> import io
    >>> text = "Time;Temp;Heater\n0;20,5;1\n60;20,75;0\n180;20,25;1"
    >>> log = fd.read_log(io.StringIO(text), "temp", "heater", hold=True)
    >>> log.times, log.observations.tolist(), log.inputs.tolist()
    (['0', '60', '120', '180'], [20.5, 20.75, nan, 20.25], [1.0, 0.0, 0.0, 1.0])
    """
    form = LogFormat(readings, inputs, time_column, period, hold, decimal, dayfirst, timezone)
    form = replace(form, missing=missing, encoding=encoding, resample=resample, by=by)
    with open_lines(source, encoding) as lines:
        blocks = list(reader := StepReader(lines, form))
    if not blocks:
        raise ValueError(f"{lines.name} has a header but no rows")
    return reader.log(blocks[0]) if by is None else reader.fleet(blocks[0])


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
        for option in "by", "resample":
            if getattr(form, option) and (lines.live or self.bookmark.covered):
                raise ValueError(f"--{option} needs the whole log: give a file, and no --state")
        self.table = LogTable(lines, form)
        if form.decimal is not None:
            self.bookmark.numbers = NumberFormat.stated(form.decimal)
        if form.dayfirst is not None:
            self.bookmark.timeline.orders = [bool(form.dayfirst)]
        self.bookmark.timeline.timezone = form.timezone

    def _blocks(self, rows: Iterator[Row] | None) -> Iterator[tuple[dict[int, Column], Floats]]:
        """The columns of each block, and the interval above each of its rows."""
        if rows is None:
            return
        table, bookmark = self.table, self.bookmark
        bookmark.time_names = [table.header[index] for index in table.time]
        if table.time and bookmark.timeline.dated is None:
            bookmark.timeline.dated = roles.holds_dates(table.first, table.time)
        if covered := bookmark.covered:
            end = End(self._has_last_time, self._lateness) if table.time else None
            rows = covered.new_rows(rows, self._cells, end, self.symbols)
        numeric = ([] if self.symbols else table.used) + (
            [] if bookmark.timeline.dated else table.time
        )
        for part in ([row] for row in rows) if table.lines.live else [rows]:
            columns = table.block(part)
            if not len(steps := columns[table.used[0]].steps):
                return
            for index in numeric:
                bookmark.numbers.learn(columns[index].cells)
            intervals = np.full(len(steps), np.nan)
            if table.time:
                intervals = self._intervals(columns, bookmark.timeline)
            if not table.time or roles.counts_rows(table.first, table.time[0]):
                self._refuse_units(columns)
            if covered:
                cells = zip(
                    *(columns[index].cells for index in table.used + table.time), strict=True
                )
                for row, interval in zip(cells, intervals.tolist(), strict=True):
                    covered.add(row, same_time=interval == 0)
            yield columns, intervals

    def _times(self, steps: Steps) -> Column:
        return Column(self.table, self.table.time[0], steps, steps["time"], self._note)

    def _intervals(self, columns: dict[int, Column], timeline: Timeline) -> Floats:
        times, label = (
            self._times(columns[self.table.time[0]].steps)._replace(note=""),
            timeline.label,
        )
        intervals = timeline.advance(times, self.bookmark.numbers, exact=not self.symbols)
        wrong = intervals < 0 if self.symbols else intervals <= 0
        for row in first(wrong):
            self._refuse_units(columns, row)
        if self.form.resample:  # It cannot sort times that start again for want of a date.
            wrong = (intervals < -DAY / SECOND / 2) & timeline.vague
        for row in first(wrong):
            hint = "If this is no time, set time_column (--time-column, --no-time-column)"
            if timeline.dated and timeline.vague:
                hint = "If they start again, add the dates, or set time_column=False (--no-time-column)"
            elif timeline.dated:
                hint = "If the clocks went back, state the timezone (--timezone)"
            fix = (
                "" if self.symbols or self.form.resample else ", or set resample=True (--resample)"
            )
            refusal = times.error(
                row,
                f"the time {'runs backwards' if intervals[row] else 'repeats'}, from "
                f"{quote(times.cells[row - 1] if row else label)} to {quote(times.cells[row])}. "
                f"Sort the rows and keep each once{fix}. {hint}",
            )
            raise _OutOfOrder(*refusal.args)
        return intervals

    def _refuse_units(self, columns: dict[int, Column], row: int | None = None) -> None:
        """Refuse a log of several units: by a column that changes where the time goes back, or
        with no such `row` by its name alone."""
        for column in (columns[index] for index in self.table.suspects):
            cells, named = column.cells, roles.UNIT_NAME.fullmatch(self.table.keys[column.place])
            if row is None:
                several = (
                    named and self.form.time_column is None and 1 < len(set(cells)) < len(cells)
                )
            elif row == 0:  # A stream has only this row to go by.
                several = named and self.table.lines.live and not self.bookmark.covered
            else:
                several = cells[row] != cells[row - 1] and (named or _part_runs(column))
            if several:
                name = self.table.header[column.place]
                raise column.error(
                    np.argmax(cells != cells[0]) if row is None else row,
                    f"the log seems to hold several units. State by={name!r} (the option --by) to "
                    "take each as a run of its own, or time_column=False (--no-time-column) for one",
                )

    def _cells(self, row: Row) -> list[str]:
        return [row.cells[index] for index in self.table.used + self.table.time]

    def _has_last_time(self, row: Row) -> bool:
        label = roles.time_label(*(row.cells[index] for index in self.table.time))
        return label == self.bookmark.timeline.label

    def _lateness(self, row: Row) -> ValueError | None:
        try:
            self._intervals(self.table.block([row]), replace(self.bookmark.timeline))
        except ValueError as error:
            return error if isinstance(error, _OutOfOrder) else None
        return None


class _OutOfOrder(ValueError):
    pass


def _part_runs(column: Column) -> bool:
    """Whether a column parts the rows into a few runs, in each of which the time goes on."""
    runs = pd.Series(column.steps["moment"]).groupby(column.cells)
    return 2 * runs.ngroups <= len(column.cells) and not (runs.diff() <= 0).any()


class SymbolReader(LogReader):
    """A log of symbols, which come when they will. A row with no symbol reports nothing."""

    symbols = True

    def __iter__(self) -> Iterator[Steps]:
        for columns, _ in self._blocks(self.table.symbol_rows()):
            column = columns[self.table.used[0]]
            column.steps["symbol"] = [unescape(cell) for cell in column.cells]
            yield column.steps


class StepReader(LogReader):
    """A log of readings and inputs, one row for each step of the model."""

    symbols = False
    _seconds: float | None = 1.0  # in the time column's unit, unless it counts steps

    def __iter__(self) -> Iterator[Steps]:
        clock, steps = self.bookmark.clock, None
        if (rows := self.table.step_rows()) and (period := self._period()):
            clock.period, clock.stated = period, True
        for columns, intervals in self._blocks(rows):
            steps = self._with_values(columns)
            if self.form.resample:
                steps, intervals = self._resampled(steps)
            counts = clock.advance(self._times(steps), intervals) if self.table.time else intervals
            yield self._held(
                self._filled(steps, intervals, counts) if (counts > 1).any() else steps
            )
        if self.table.time and steps is not None:
            clock.check_period(self._times(steps))

    @property
    def interval(self) -> pd.Timedelta | None:
        """The length of a step as a time, if it is known."""
        clock = self.bookmark.clock
        if self.form.period_has_unit:
            return pd.to_timedelta(self.form.period_in(1.0), "s")
        if not (clock.period and self._seconds and self.table.time):
            return None
        seconds = clock.period * self._seconds
        return pd.to_timedelta(seconds if clock.stated else roundest(seconds), "s")

    def expect(self, period: pd.Timedelta | None) -> None:
        """Refuse a log with another period than a requirement's, from now on too."""
        check_interval(self.interval, period)
        clock = self.bookmark.clock
        if period is not None and self._seconds and self.table.time and not clock.stated:
            clock.period, clock.stated = period / pd.to_timedelta(self._seconds, "s"), True

    def log(self, steps: Steps) -> Log:
        """Some of its steps as one run."""
        labels = index = None
        if self.table.time:
            name = " ".join(self.bookmark.time_names) or "time"
            labels, index = steps["time"].tolist(), self.bookmark.timeline.index(steps).rename(name)
        values, period = self.form.arrange(steps["values"]), self.bookmark.clock.period
        return Log(*values, labels, steps["line"].copy(), period, index, self.interval)

    def fleet(self, steps: Steps) -> Log:
        """The steps of several units as a batch."""
        starts = np.flatnonzero(unit_starts(steps))
        lengths = np.diff(starts, append=len(steps))
        return as_fleet(self.log(steps), steps["unit"][starts].tolist(), lengths)

    def _period(self) -> float | None:
        """The stated period, in the unit of the time column."""
        table, period = self.table, self.form.period_in(1.0)
        if self.form.resample and not table.time:
            raise ValueError(f"{table.lines.name} has no times to resample. Name its time_column")
        if not table.time or roles.holds_dates(table.first, table.time):
            return period
        (index,) = table.time
        if self.form.time_column is None and roles.counts_rows(table.first, index):
            self._note = ". The column is taken to count steps: if it is a time, call it so"
            self._seconds = None
            return 1.0
        unit = roles.unit_of(table.header[index])
        unit = unit or (roles.unit_of(table.units.cells[index]) if table.units else None)
        if not unit and self.form.period_has_unit:
            self._note = ". The times are taken as seconds: name another unit as in 'time (h)'"
        self._seconds = unit or 1.0
        return self.form.period_in(self._seconds)

    def _with_values(self, columns: dict[int, Column]) -> Steps:
        extremes = self.bookmark.extremes
        for i, name in enumerate(self.form.columns):
            column = columns[self.table.used[i]]
            column.steps["values"][:, i] = values = self.bookmark.numbers.convert(
                column, self.form.codes
            )
            if self.form.missing is None:
                extremes[name] = refuse_codes(column, values, extremes.get(name, []))
        return column.steps

    def _resampled(self, steps: Steps) -> tuple[Steps, Floats]:
        """The steps that have any row nearest to them, and the interval above each."""
        clock, timeline = self.bookmark.clock, self.bookmark.timeline
        starts = unit_starts(steps)
        units = starts.cumsum() - 1
        steps = steps[np.lexsort((steps["moment"], units))]
        elapsed = (steps["moment"] - steps["moment"][starts][units]) / timeline.scale
        clock.learn(np.diff(elapsed))
        clock.period = period = clock.period if clock.stated else roundest(clock.period or 1)
        clock.stated = clock.regular = True
        nearest = np.floor(elapsed / (period or 1) + 0.5) * period
        new = starts | (np.diff(nearest, prepend=0) > 0)
        groups = pd.DataFrame(steps["values"]).groupby(new.cumsum())
        is_input = np.isin(self.form.columns, self.form.input_columns)
        steps, shifts = steps[new], (nearest - elapsed)[new]
        steps["values"] = np.where(is_input, groups.last(), groups.mean())
        timeline.move(steps, np.where(abs(shifts) < 1e-9 * period, 0, shifts))
        return steps, np.where(starts[new], np.nan, np.diff(nearest[new], prepend=0))

    def _filled(self, steps: Steps, intervals: Floats, counts: np.ndarray) -> Steps:
        """With the steps that gaps leave out, which have no values."""
        times = self._times(steps)
        for row in first(np.cumsum(counts - 1) > MAX_FILLED):
            raise times.error(row, f"the gaps leave out over {MAX_FILLED:,} steps. Split the log")
        self.bookmark.timeline.check_gaps(times, intervals, counts)
        for row in first(counts > 1) if self.form.inputs and not self.form.hold else ():
            raise times.error(
                row,
                f"{counts[row] - 1:,} step(s) of {self.bookmark.clock.period:g} are missing before "
                f"{quote(times.cells[row])}, and their inputs are unknown. Add the rows, or set "
                "hold=True (--hold) if inputs keep their last value. If no step is missing, the "
                "log has another period than the model",
            )
        below = np.repeat(np.arange(len(steps)), counts)
        filled, back = steps[below], counts.cumsum()[below] - 1 - np.arange(len(below))
        filled["line"][back > 0], filled["values"][back > 0] = 0, np.nan
        self.bookmark.timeline.move(filled, -back * np.nan_to_num(intervals / counts)[below])
        return filled

    def _held(self, steps: Steps) -> Steps:
        """With each missing input as it last was, if inputs hold."""
        held = self.bookmark.held
        for name in self.form.input_columns:
            i = self.form.columns.index(name)
            values = np.append(held.get(name, math.nan), steps["values"][:, i])
            if (absent := np.isnan(values[1:])).any():
                unknown = unit_starts(steps) & (name not in held)
                for row in first(absent & (unknown | (not self.form.hold))):
                    hint = (
                        "" if unknown[row] else ", or set hold=True (--hold) to keep its last value"
                    )
                    column = Column(self.table, self.table.used[i], steps, values)
                    raise column.error(row, f"an input is missing. Fill it in{hint}")
                steps["values"][:, i] = pd.Series(values).ffill()[1:]
            held[name] = float(steps["values"][-1, i])
        return steps
