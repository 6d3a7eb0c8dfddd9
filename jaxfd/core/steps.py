"""Refusing pandas data whose index shows that its rows are not evenly spaced steps."""

import numpy as np
import pandas as pd

JITTER = 0.25
"""How far an interval may be from a whole number of periods, in periods."""


def check_even(values: object, what: str) -> None:
    """Refuse a column or a frame, or a list of them, with rows left out or times out of order.

    An index of whole numbers that does not rise throughout is taken for labels, not for steps.
    """
    if isinstance(values, list | tuple) and values and hasattr(values[0], "iloc"):
        for run in values:
            check_even(run, what)
    if not isinstance(values, pd.Series | pd.DataFrame) or len(index := values.index) < 2:
        return
    if isinstance(index, pd.PeriodIndex):
        intervals = np.diff(index.asi8)
    elif index.dtype.kind in "mM" and index.freq is None:
        intervals = np.asarray((index[1:] - index[:-1]).total_seconds())
    elif index.dtype.kind in "iuf" and index.is_monotonic_increasing and index.is_unique:
        intervals = np.diff(index.to_numpy(float))
    else:
        return
    usual = np.quantile(np.nan_to_num(intervals), 0.5, method="lower")
    for row in np.flatnonzero(~(np.abs(intervals - usual) < JITTER * usual))[:1]:
        raise ValueError(
            f"the index of {what} goes from {index[row]} to {index[row + 1]}, so its rows are not "
            "evenly spaced steps. Fill a gap with missing readings, as `asfreq` or `reindex` "
            "does, or pass `.to_numpy()` if each row is one step all the same"
        )
