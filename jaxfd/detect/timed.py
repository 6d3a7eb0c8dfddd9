"""Logs that know their times, and results that keep them."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np
import pandas as pd
from numpy.typing import NDArray

from jaxfd.core.durations import check_period, other_period
from jaxfd.core.types import GivenInputs, Inputs, Readings

SAME_PERIOD = 0.01
"""The share by which a log's mean interval may differ from a requirement's period."""


@dataclass(frozen=True, eq=False)
class Log:
    """A log with one entry for each step of the model. `detector.run` takes it whole.

    Attributes:
        observations: the readings, time first, with NaN where one is missing.
        inputs: the inputs, as an array or a dict of arrays, or None.
        times: each step's time as the log writes it, or None if it has no time column.
        lines: each step's line in the file, or 0 where a gap was filled.
        period: the length of a step: in seconds for dates, else in the time column's own unit.
        index: the times as dates or numbers, or as written if they leave the date in doubt.
        interval: the length of a step as a time, if the log shows it or it was stated.
    """

    observations: NDArray[np.float64]
    inputs: Inputs | None
    times: list[str] | None
    lines: NDArray[np.int_]
    period: float | None
    index: pd.Index | None = None
    interval: pd.Timedelta | None = None


@jax.tree_util.register_static
@dataclass(frozen=True, eq=False)
class Times:
    """A log's times, as a part of a pytree that holds no arrays."""

    index: pd.Index

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Times) and self.index.equals(other.index)

    def __hash__(self) -> int:
        return len(self.index)


class Timed(NamedTuple):
    """A log in its parts."""

    observations: Readings
    us: GivenInputs | None
    times: Times | None


def take_apart(
    observations: Readings | Log, us: GivenInputs | None, period: pd.Timedelta | None
) -> Timed:
    """Those of a `Log` or of pandas data, unless its steps are not the requirement's `period`."""
    index = None
    if isinstance(observations, Log):
        if us is not None and observations.inputs is not None:
            raise ValueError("this log has inputs of its own: leave out `us`")
        check_interval(observations.interval, period)
        us, index = observations.inputs if us is None else us, observations.index
        observations = observations.observations
    elif isinstance(observations, pd.Series | pd.DataFrame):
        index = observations.index
        index = None if index.equals(pd.RangeIndex(len(index))) else index
    if period is not None:
        check_period(observations, period, "the readings")
    return Timed(observations, us, None if index is None else Times(index))


def check_interval(interval: pd.Timedelta | None, period: pd.Timedelta | None) -> None:
    """Refuse a log whose steps are not a requirement's period, where both are known."""
    if interval is not None and period is not None and abs(interval / period - 1) > SAME_PERIOD:
        raise other_period("the log", interval, period)
