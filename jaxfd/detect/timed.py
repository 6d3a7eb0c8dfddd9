"""Logs that know their times, and results that keep them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import jax
import numpy as np
import pandas as pd
from numpy.typing import NDArray

from jaxfd.core.durations import check_period, other_period
from jaxfd.core.types import GivenInputs, Inputs, Numbers, Readings

SAME_PERIOD = 0.01
"""The share by which a log's mean interval may differ from a requirement's period."""

MAX_PADDING = 20_000_000
"""The most steps that may be added to give the units of a log one length."""


@dataclass(frozen=True, eq=False)
class Log:
    """A log with one entry for each step of the model. `detector.run` takes it whole.

    A log of several units is a batch. Its `observations` and `inputs` have the axes (units, time,
    ...), padded with NaN and with the last input. Its `times`, `lines` and `index` hold one unit's
    steps after another's, with no padding.

    Attributes:
        observations: the readings, time first, with NaN where one is missing.
        inputs: the inputs, as an array or a dict of arrays, or None.
        times: each step's time as the log writes it, or None if it has no time column.
        lines: each step's line in the file, or 0 where a gap was filled.
        period: the length of a step: in seconds for dates, else in the time column's own unit.
        index: the times as dates or numbers, or as written if they leave the date in doubt.
        interval: the length of a step as a time, if the log shows it or it was stated.
        units, lengths: the name of each unit and the number of its steps, or None for one run.
    """

    observations: NDArray[np.float64]
    inputs: Inputs | None
    times: list[str] | None
    lines: NDArray[np.int_]
    period: float | None
    index: pd.Index | None = None
    interval: pd.Timedelta | None = None
    units: list[str] | None = None
    lengths: NDArray[np.int_] | None = None

    def split(self) -> dict[str | None, "Log"]:
        """Each unit's own log, by its name. A log with no units has the one key None."""
        if self.units is None or self.lengths is None:
            return {None: self}
        stops = self.lengths.cumsum()
        spans = map(slice, stops - self.lengths, stops)
        return {unit: self._unit(run, next(spans)) for run, unit in enumerate(self.units)}

    def _unit(self, run: int, span: slice) -> "Log":
        values = self.observations, self.inputs
        observations, inputs = jax.tree.map(lambda a: a[run, : span.stop - span.start], values)
        times, index = (None if each is None else each[span] for each in (self.times, self.index))
        return Log(observations, inputs, times, self.lines[span], self.period, index, self.interval)


def as_fleet(log: Log, units: Sequence[str], lengths: NDArray[np.int_]) -> Log:
    """The batch of a log that holds one unit's steps after another's."""
    check_padding(units, lengths)
    steps, ends = np.arange(lengths.max()), lengths[:, None]
    rows = (lengths.cumsum() - lengths)[:, None] + np.minimum(steps, ends - 1)
    observations, inputs = jax.tree.map(lambda a: a[rows], (log.observations, log.inputs))
    observations[steps >= ends] = np.nan
    return replace(log, observations=observations, inputs=inputs, units=[*units], lengths=lengths)


def check_padding(units: Sequence[str], lengths: NDArray[np.int_]) -> None:
    """Refuse units whose lengths differ too much for one batch."""
    if (padding := len(units) * lengths.max() - lengths.sum()) > MAX_PADDING:
        raise ValueError(
            f"unit {units[int(lengths.argmax())]!r} has {lengths.max():,} steps, and padding the "
            f"others to that adds {padding:,}. The limit is {MAX_PADDING:,}: read long ones apart"
        )


@jax.tree_util.register_static
@dataclass(frozen=True, eq=False)
class Times:
    """A log's times, as a part of a pytree that holds no arrays.

    Attributes:
        index: the times, or for several units those of one after another's. None if there are none.
        units, lengths: as in a `Log`.
    """

    index: pd.Index | None
    units: tuple[str, ...] = ()
    lengths: tuple[int, ...] = ()

    def of(self, run: int) -> pd.Index | None:
        """The times of one run of a batch."""
        if self.index is None or not self.units:
            return self.index
        return self.index[self._stops[run] - self.lengths[run] : self._stops[run]]

    @cached_property
    def _stops(self) -> NDArray[np.int_]:
        return np.cumsum(self.lengths)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Times) or (self.units, self.lengths) != (
            other.units,
            other.lengths,
        ):
            return False
        return other.index is None if self.index is None else self.index.equals(other.index)

    def __hash__(self) -> int:
        return hash((self.lengths, self.index is not None and len(self.index)))


class Timed(NamedTuple):
    """A log in its parts."""

    observations: Readings
    us: GivenInputs | None
    times: Times | None


def take_apart(
    observations: Readings | Log, us: GivenInputs | None, period: pd.Timedelta | None
) -> Timed:
    """Those of a `Log` or of pandas data, unless its steps are not the requirement's `period`."""
    index, times = None, None
    if isinstance(observations, Log):
        if us is not None and observations.inputs is not None:
            raise ValueError("this log has inputs of its own: leave out `us`")
        check_interval(observations.interval, period)
        us, index = observations.inputs if us is None else us, observations.index
        if observations.units is not None and observations.lengths is not None:
            times = Times(index, tuple(observations.units), tuple(observations.lengths.tolist()))
        observations = observations.observations
    elif isinstance(observations, pd.Series | pd.DataFrame):
        index = observations.index
        index = None if index.equals(pd.RangeIndex(len(index))) else index
    if period is not None:
        check_period(observations, period, "the readings")
    return Timed(observations, us, times or (None if index is None else Times(index)))


def lengths_of(observations: Readings | Log, lengths: Numbers | None) -> Numbers | None:
    """The lengths of a batch's runs: those of a log of several units, or else those given."""
    if not isinstance(observations, Log) or observations.lengths is None:
        return lengths
    if lengths is not None:
        raise ValueError("this log has lengths of its own: leave out `lengths`")
    return observations.lengths


def check_interval(interval: pd.Timedelta | None, period: pd.Timedelta | None) -> None:
    """Refuse a log whose steps are not a requirement's period, where both are known."""
    if interval is not None and period is not None and abs(interval / period - 1) > SAME_PERIOD:
        raise other_period("the log", interval, period)
