"""An axis of time that can be read at a glance."""

from collections.abc import Iterable
from contextlib import suppress

import numpy as np
import pandas as pd
from matplotlib import dates
from matplotlib.axes import Axes

from jaxfd.plot.style import label_steps, plain


class Timeline:
    """Lays out the steps of a log along a panel, by their dates or numbers if they have any.

    Attributes:
        x: where each step lies.
    """

    def __init__(self, panel: Axes, times: Iterable[object] | None, steps: int):
        self._index = index = None if times is None else _as_index(times)
        if index is not None and len(index) != steps:
            raise ValueError(f"there are {len(index)} times for {steps} steps")
        if isinstance(index, pd.DatetimeIndex):
            self.x = dates.date2num(index.tz_convert(None) if index.tz else index)
            locator = dates.AutoDateLocator(index.tz, minticks=4, maxticks=11)
            formatter = dates.ConciseDateFormatter(locator, index.tz, show_offset=False)
            formatter.formats[2] = formatter.zero_formats[2] = formatter.zero_formats[3] = "%d %b"
            panel.xaxis.set(major_locator=locator, major_formatter=formatter)
            first, last = (f"{index[at]:%d %b %Y}".lstrip("0") for at in (0, -1))
            days = first if first == last else f"{first} to {last}"
            panel.set_xlabel(f"{days} ({index.tz})" if index.tz else days)
        elif index is not None and index.dtype.kind in "iuf":
            self.x = index.to_numpy(float)
            panel.set_xlabel(plain(index.name or "time"))
        else:
            self.x = np.arange(steps, dtype=float)
            label_steps(panel, index, steps)
        self._half = (self.x[-1] - self.x[0]) / (steps - 1) / 2 if steps > 1 else 0.5
        panel.set_xlim(self.span(0, steps - 1))

    def span(self, first: int, last: int) -> tuple[float, float]:
        """The stretch of the axis that some steps take up."""
        return self.x[first] - self._half, self.x[last] + self._half

    def label(self, step: int) -> str:
        """A step's time in few words."""
        if self._index is None:
            return f"step {step}"
        time = self._index[step]
        if not isinstance(time, pd.Timestamp):
            return f"{time:g}" if isinstance(time, float) else plain(time)
        return f"{time:%d %b %H:%M}".lstrip("0") + f"{time::%S}" * bool(time.second)


def _as_index(times: Iterable[object]) -> pd.Index:
    index = times if isinstance(times, pd.Index) else pd.Index(list(times))
    if isinstance(index, pd.PeriodIndex):
        return index.to_timestamp()
    if index.inferred_type == "string" and index.str.match(r"\d{4}-\d\d-\d\d").all():
        with suppress(ValueError):
            return pd.to_datetime(index, format="ISO8601")
    return index
