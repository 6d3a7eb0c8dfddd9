"""How many steps of the model lie between two rows of a log."""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np

from jaxfd.core.steps import JITTER
from jaxfd.io.steps import Column, Floats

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
        if not ((known := intervals > 0).any() and (period := self.period)):
            return np.ones(len(intervals), int)
        refuse = partial(times.refuse, period=period, interval=intervals)
        ratios = np.where(known, intervals / period, 1)
        refuse(
            ratios >= MAX_GAP + 1.5,
            "the time jumps by {ratio:,.0f} periods of {period:g}, and a gap may leave out "
            f"{MAX_GAP:,} at most. Correct the time or the period, or split the log here",
            ratio=ratios,
        )
        steps = np.maximum(ratios.round(), 1).astype(int)
        jitter = ratios - steps
        refuse(
            abs(jitter) > JITTER,
            "{interval:g} has passed since the row above, which is not a whole number of periods "
            "of {period:g}. " + _UNEVEN,
        )
        # The mean of n steps is off by about jitter / n, which a longer gap would multiply.
        guessed = (steps > self.measured + 3) & (abs(jitter) > 1e-6) & (not self.stated)
        refuse(guessed, "the period is not known well enough to span this gap. State it")
        number = self.intervals + known.cumsum() - 1
        windows, seen = number.clip(0) // _WINDOW, number % _WINDOW + 1
        carried = self.drift * (windows == (self.intervals - 1) // _WINDOW)
        sums = np.append(0, jitter.cumsum())
        drift = carried + sums[1:] - sums[np.searchsorted(windows, windows)]
        message = "the rows here are about {apart:.3g} apart, and the period is {period:g}. "
        apart = period * (1 + drift / seen)
        refuse(abs(drift) > JITTER * np.sqrt(seen), message + _UNEVEN, apart=apart)
        self.regular |= bool((known & (number < _TRIAL) & (steps == 1)).any())
        self.steps, self.intervals = self.steps + int(steps[known].sum()), int(number[-1] + 1)
        self.drift = float(drift[-1])
        if not self.stated and self.steps > self.measured:
            self.period, self.measured = period * float(1 + jitter.sum() / self.steps), self.steps
        if self.intervals >= _TRIAL:
            self.check_period(times)
        return steps

    def check_period(self, times: Column) -> None:
        """Refuse a log that is all gaps, since its period is a multiple of the model's."""
        if self.period and self.intervals and not self.regular:
            times.refuse(
                np.array([True]),
                f"the rows are about {self.period * self.steps / self.intervals:g} apart, which is "
                f"another period than {self.period:g}. Use a model made for the log's period",
            )


def roundest(seconds: float) -> float:
    """The period that a measured one most likely stands for, such as 300 s for 300.02."""
    units = 86400, 3600, 60, *(10.0 ** (math.floor(math.log10(seconds)) - k) for k in range(4))
    tries = (round(seconds / unit) * unit for unit in units)
    return float(f"{next(each for each in tries if abs(each / seconds - 1) < 2e-3):.9g}")
