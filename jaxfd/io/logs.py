"""Logs of readings and inputs, with one row for each step of the model."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import timedelta
from typing import Literal

import numpy as np
import pandas as pd

from jaxfd.detect.timed import Log, as_fleet, check_interval
from jaxfd.io import roles
from jaxfd.io.clock import roundest
from jaxfd.io.form import ColumnNames, LogFormat
from jaxfd.io.numbers import meanings, refuse_codes
from jaxfd.io.reader import LogReader
from jaxfd.io.steps import Column, Floats, Steps, unit_starts
from jaxfd.io.table import Source, open_lines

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


class StepReader(LogReader):
    """A log of readings and inputs, one row for each step of the model."""

    symbols = False
    _seconds: float | None = 1.0  # in the time column's unit, unless it counts steps
    _may_be_days = False  # since a spreadsheet's dates are such numbers

    def __iter__(self) -> Iterator[Steps]:
        clock, steps = self.bookmark.clock, None
        if not (rows := self.table.step_rows()):
            return
        if period := self._period():
            clock.period, clock.stated = period, True
        for steps, columns, intervals in self._blocks(rows):
            self._read_values(steps, [columns[place] for place in self.table.used])
            if self.form.resample:
                steps, intervals = self._resampled(steps)
            if self.table.time:
                steps = self._filled(steps, intervals)
            self._hold(steps)
            yield steps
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
        if self._may_be_days and clock.period <= 1 and not clock.stated:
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
            self._note = ". The times are taken as seconds: name another unit as in 'time (d)'"
        firsts = meanings(table.first.cells[index]).values()
        if not unit and (size := min(firsts, default=0)) > 1e11:  # since 1970, and not in seconds
            unit = 1e-3 if size < 1e14 else 1e-6 if size < 1e17 else 1e-9
        self._may_be_days = not unit and any(25_000 < first < 75_000 for first in firsts)
        self._seconds = unit or 1.0
        return self.form.period_in(self._seconds)

    def _read_values(self, steps: Steps, columns: list[Column]) -> None:
        numbers, extremes = self.bookmark.numbers, self.bookmark.extremes
        for i, (name, column) in enumerate(zip(self.form.columns, columns, strict=True)):
            steps["values"][:, i] = values = numbers.convert(column, self.form.codes)
            if self.form.missing is None:
                extremes[name] = refuse_codes(column, values, extremes.get(name, []))

    def _resampled(self, steps: Steps) -> tuple[Steps, Floats]:
        """The steps that have any row nearest to them, and the interval above each."""
        clock, timeline = self.bookmark.clock, self.bookmark.timeline
        starts = unit_starts(steps)
        units = starts.cumsum() - 1
        steps = steps[np.lexsort((steps["moment"], units))]
        elapsed = (steps["moment"] - steps["moment"][starts][units]) / timeline.scale
        clock.learn(np.diff(elapsed))
        if clock.period and not clock.stated:
            clock.period = roundest(clock.period)
        period, clock.stated, clock.regular = clock.period or 1.0, bool(clock.period), True
        nearest = np.floor(elapsed / period + 0.5) * period
        new = starts | (np.diff(nearest, prepend=0) > 0)
        groups = pd.DataFrame(steps["values"]).groupby(new.cumsum())
        is_input = np.isin(self.form.columns, self.form.input_columns)
        steps, shifts = steps[new], (nearest - elapsed)[new]
        steps["values"] = np.where(is_input, groups.last(), groups.mean())
        timeline.move(steps, np.where(abs(shifts) < 1e-9 * period, 0, shifts))
        return steps, np.where(starts[new], np.nan, np.diff(nearest[new], prepend=0))

    def _filled(self, steps: Steps, intervals: Floats) -> Steps:
        """With the steps that gaps leave out, which have no values."""
        times = self._times(steps)
        if (counts := self.bookmark.clock.advance(times, intervals)).max() == 1:
            return steps
        too_many = np.cumsum(counts - 1) > MAX_FILLED
        times.refuse(too_many, f"the gaps leave out over {MAX_FILLED:,} steps. Split the log")
        self.bookmark.timeline.check_gaps(times, intervals, counts)
        times.refuse(
            (counts > 1) & bool(self.form.inputs and not self.form.hold),
            "{left:,} step(s) of {period:g} are missing before {cell}, and their inputs are "
            "unknown. Add the rows, or set hold=True (--hold) if inputs keep their last value. If "
            "no step is missing, the log has another period than the model",
            left=counts - 1,
            period=self.bookmark.clock.period,
        )
        below = np.repeat(np.arange(len(steps)), counts)
        filled, back = steps[below], counts.cumsum()[below] - 1 - np.arange(len(below))
        filled["line"][back > 0], filled["values"][back > 0] = 0, np.nan
        self.bookmark.timeline.move(filled, -back * np.nan_to_num(intervals / counts)[below])
        return filled

    def _hold(self, steps: Steps) -> None:
        """Give each missing input its last value, if inputs hold."""
        held = self.bookmark.held
        for name in self.form.input_columns:
            values = steps["values"][:, (i := self.form.columns.index(name))]
            if (absent := np.isnan(values)).any():
                refuse = Column(self.table, self.table.used[i], steps, steps["time"]).refuse
                message = "an input is missing. Fill it in"
                refuse(absent & unit_starts(steps) & (name not in held), message)
                hint = ", or set hold=True (--hold) to keep its last value"
                refuse(absent & (not self.form.hold), message + hint)
                values[:] = pd.Series(values).ffill().fillna(held.get(name, math.nan))
            held[name] = float(values[-1])
