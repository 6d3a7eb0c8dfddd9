"""How many steps of the model lie between two rows of a log."""

import math
from dataclasses import dataclass

import numpy as np

from jaxfd.core.steps import JITTER
from jaxfd.io.steps import Column, Floats, first

MAX_GAP = 100_000
"""The most steps that one gap may leave out."""

_WINDOW = 100  # intervals over which jitter may not add up to a drift
_TRIAL = 5  # one of the first so many intervals must be a single period
_UNEVEN = "State the right period, or set resample=True (the option --resample)"


@dataclass
class Clock:
    """Counts steps from the intervals between rows, and refuses uneven ones.

    Attributes:
        period: the length of a step: as `stated`, or else the mean of the steps `measured`.
        steps: the steps so far.
        intervals: the intervals so far.
        regular: whether any interval has been a single step.
        drift: the sum of the jitter in the current window, in periods.
    """

    period: float | None = None
    stated: bool = False
    measured: int = 0
    steps: int = 0
    intervals: int = 0
    regular: bool = False
    drift: float = 0.0

    def learn(self, intervals: Floats) -> None:
        """Take the period from the usual interval, unless there is one already."""
        if self.period is None and (forward := intervals[intervals > 0]).size:
            ratios = forward / (usual := np.quantile(forward, 0.5, method="lower"))
            single = ratios[abs(ratios - 1) < 0.5]
            self.period, self.measured = float(usual * single.mean()), len(single)

    def advance(self, times: Column, intervals: Floats) -> np.ndarray:
        """The steps from the row above to each row. That is 1 where the interval is NaN."""
        self.learn(intervals)
        counts, rows = np.ones(len(intervals), int), np.flatnonzero(intervals > 0)
        if not (rows.size and (period := self.period)):
            return counts
        ratios = intervals[rows] / period
        for i in first(~(ratios < MAX_GAP + 1.5)):
            raise times.error(
                rows[i],
                f"the time jumps by {ratios[i]:,.0f} periods of {period:g}, and a gap may leave out "
                f"{MAX_GAP:,} at most. Correct the time or the period, or split the log here",
            )
        counts[rows] = steps = np.maximum(ratios.round(), 1)
        jitter = ratios - steps
        for i in first(abs(jitter) > JITTER):
            raise times.error(
                rows[i],
                f"{intervals[rows[i]]:g} has passed since the row above, which is not a whole "
                f"number of periods of {period:g}. {_UNEVEN}",
            )
        # The mean of n steps is off by about jitter / n, which a longer gap would multiply.
        for i in first((steps > self.measured + 3) & (abs(jitter) > 1e-6) & (not self.stated)):
            message = "the period is not known well enough to span this gap. State it"
            raise times.error(rows[i], message)
        seen = (self.intervals + np.arange(len(rows))) % _WINDOW + 1
        sums = np.append(-self.drift, np.append(0, jitter.cumsum()))
        drift = sums[2:] - sums[np.maximum(np.arange(len(rows)) + 2 - seen, 0)]
        for i in first(abs(drift) > JITTER * np.sqrt(seen)):
            raise times.error(
                rows[i],
                f"the rows here are about {period * (1 + drift[i] / seen[i]):.3g} apart, and the "
                f"period is {period:g}. {_UNEVEN}",
            )
        self.regular |= bool((steps[: max(_TRIAL - self.intervals, 0)] == 1).any())
        self.steps, self.intervals = self.steps + int(steps.sum()), self.intervals + len(rows)
        self.drift = float(drift[-1])
        if not self.stated and self.steps > self.measured:
            self.period, self.measured = period * float(1 + jitter.sum() / self.steps), self.steps
        if self.intervals >= _TRIAL:
            self.check_period(times)
        return counts

    def check_period(self, times: Column) -> None:
        """Refuse a log that is all gaps, since its period is a multiple of the model's."""
        if self.period and self.intervals and not self.regular:
            raise times.error(
                min(_TRIAL, len(times.cells) - 1),
                f"the rows are about {self.period * self.steps / self.intervals:g} apart, and the "
                f"period is {self.period:g}. Use a model made for the log's period",
            )


def roundest(seconds: float) -> float:
    """The period that a measured one most likely stands for, such as 300 s for 300.02."""
    units = 86400, 3600, 60, *(10.0 ** (math.floor(math.log10(seconds)) - k) for k in range(4))
    tries = (round(seconds / unit) * unit for unit in units)
    return float(f"{next(each for each in tries if abs(each / seconds - 1) < 2e-3):.9g}")
