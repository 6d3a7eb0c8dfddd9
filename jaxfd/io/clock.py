"""How many steps of the model lie between two rows of a log."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from jaxfd.core.steps import JITTER

MAX_GAP = 100_000
"""The most steps that one gap may leave out."""

_WINDOW = 100  # intervals over which jitter may not add up to a drift
_TRIAL = 5  # one of the first so many intervals must be a single period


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

    def learn(self, intervals: Sequence[float]) -> None:
        """Take the period from the usual interval of a whole log, unless there is one already."""
        forward = np.array([interval for interval in intervals if 0 < interval < math.inf])
        if self.period is None and forward.size:
            ratios = forward / (usual := np.quantile(forward, 0.5, method="lower"))
            single = ratios[abs(ratios - 1) < 0.5]
            self.period, self.measured = float(usual * single.mean()), len(single)

    def advance(self, interval: float) -> int:
        """The number of steps in a positive interval."""
        period = self.period or interval
        ratio = interval / period
        if not ratio < MAX_GAP + 1.5:
            raise ValueError(
                f"the time jumps by {ratio:,.0f} periods of {period:g}, and a gap may leave out "
                f"{MAX_GAP:,} at most. Correct the time or the period, or split the log here"
            )
        steps = max(round(ratio), 1)
        if abs(ratio - steps) > JITTER:
            raise ValueError(
                f"{interval:g} has passed since the row above, which is not a whole number of "
                f"periods of {period:g}. State the right period, or resample the log evenly"
            )
        # The mean of n steps is off by about jitter / n, which a longer gap would multiply.
        if not self.stated and steps > self.measured + 3 and abs(ratio - steps) > 1e-6:
            raise ValueError("the period is not known well enough to span this gap. State it")
        seen = self.intervals % _WINDOW
        self.drift = ratio - steps + (self.drift if seen else 0.0)
        if abs(self.drift) > JITTER * math.sqrt(seen + 1):
            raise ValueError(
                f"the rows here are about {period * (1 + self.drift / (seen + 1)):.3g} apart, and "
                f"the period is {period:g}. State the right period, or resample the log evenly"
            )
        self.steps, self.intervals = self.steps + steps, self.intervals + 1
        self.regular |= steps == 1
        if not self.stated and self.steps > self.measured:
            self.period = period + (interval - steps * period) / self.steps
            self.measured = self.steps
        if self.intervals == _TRIAL:
            self.check_period()
        return steps

    def check_period(self) -> None:
        """Refuse a log that is all gaps, since its period is a multiple of the model's."""
        if self.period and self.intervals and not self.regular:
            raise ValueError(
                f"the rows are about {self.period * self.steps / self.intervals:g} apart, and the "
                f"period is {self.period:g}. Use a model made for the log's period"
            )


def roundest(seconds: float) -> float:
    """The period that a measured one most likely stands for, such as 300 s for 300.02."""
    units = 86400, 3600, 60, *(10.0 ** (math.floor(math.log10(seconds)) - k) for k in range(4))
    tries = (round(seconds / unit) * unit for unit in units)
    return float(f"{next(each for each in tries if abs(each / seconds - 1) < 2e-3):.9g}")
