"""False alarms, missed detections and delays of the latching alarm."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import jax
import numpy as np
import pandas as pd

from jaxfd.core.arrays import as_numbers
from jaxfd.core.types import ByName, Numbers
from jaxfd.evaluate.alarms import (
    PerRequirement,
    as_steps,
    as_thresholds,
    check_probabilities,
    for_requirement,
    named,
    unwrap,
)
from jaxfd.evaluate.intervals import Interval, check_share, mean, proportion, ratio

OnNan = Literal["raise", "alarm"]

_BLOCK = 2**20
"""The most pairs of a run and a threshold that are judged at once."""


@dataclass(frozen=True, eq=False)
class ErrorRates:
    """What `error_rates` found. Axes run threshold, delay; each is there if a list was given.

    Attributes:
        thresholds: the thresholds that were tried.
        delays: the delays that were tried.
        confidence: the level of each interval.
        runs: the number of runs.
        faulty: the runs with a fault.
        failed: the runs with a NaN, which counted as an alarm.
        false_alarms: the runs whose alarm rose while they were not yet faulty.
        judged: the faulty runs that went on for at least the delay after their fault.
        misses: those of them whose alarm was still silent after the delay.
        false_alarm_rate: false alarms as a share of all runs, equation (13).
        false_alarms_per_step: false alarms over the fault-free steps of all runs.
        miss_rate: misses as a share of all runs, equation (14).
        miss_rate_judged: misses as a share of the faulty runs judged. NaN if there is none.
        delay_counts: along its last axis, the alarms that rose 0, 1, 2, ... steps after a fault.
        mean_delay: the mean of those delays. It leaves out faults that were never detected.

    >>> fd.error_rates([[0.1, 0.9], [0.1, 0.2]], [[0, 1], [0, 1]]).table().misses.tolist()
    [1]
    """

    thresholds: np.ndarray
    delays: np.ndarray
    confidence: float
    runs: int
    faulty: int
    failed: int
    false_alarms: np.ndarray
    judged: np.ndarray
    misses: np.ndarray
    false_alarm_rate: Interval
    false_alarms_per_step: Interval
    miss_rate: Interval
    miss_rate_judged: Interval
    delay_counts: np.ndarray
    mean_delay: Interval

    def table(self) -> pd.DataFrame:
        """A row for each threshold and delay, with the ends of intervals as `_low` and `_high`."""
        per_threshold = {
            "false_alarms": self.false_alarms,
            **self.false_alarm_rate.columns("false_alarm_rate"),
            **self.false_alarms_per_step.columns("false_alarms_per_step"),
            **self.mean_delay.columns("mean_delay"),
        }
        per_pair = {
            "misses": self.misses,
            **self.miss_rate.columns("miss_rate"),
            **self.miss_rate_judged.columns("miss_rate_judged"),
        }
        thresholds, delays = self.thresholds.size, self.delays.size
        return pd.DataFrame(
            {
                "threshold": np.repeat(self.thresholds, delays),
                "delay": np.tile(self.delays, thresholds),
                **{name: np.repeat(column, delays) for name, column in per_threshold.items()},
                "judged": np.tile(self.judged, thresholds),
                **{name: np.ravel(column) for name, column in per_pair.items()},
            }
        )

    def __str__(self) -> str:
        table = self.table()
        brief = table.loc[:, ~table.columns.str.endswith(("_low", "_high"))]
        failed = f", {self.failed} failed" if self.failed else ""
        rows = brief.to_string(index=False, float_format="{:.4g}".format)
        return f"{self.runs} runs, {self.faulty} faulty{failed}\n{rows}"


class Tally(NamedTuple):
    """Whole numbers that add up over runs, and from which every rate follows.

    Attributes:
        runs, failed: all runs, and those with a NaN.
        healthy_steps, healthy_squares: the sum of each run's fault-free steps, and of its square.
        false_alarms, healthy_steps_alarmed: by threshold, those runs and their fault-free steps.
        watched, silent, detected: histograms of the steps from a fault to the run's end, of those
            that passed in silence, and of those to the alarm where there was one.
    """

    runs: int
    failed: int
    healthy_steps: int
    healthy_squares: float
    false_alarms: np.ndarray
    healthy_steps_alarmed: np.ndarray
    watched: np.ndarray
    silent: np.ndarray
    detected: np.ndarray

    def plus(self, other: "Tally") -> "Tally":
        """The tally of both sets of runs."""
        return jax.tree.map(np.add, self, other)


def error_rates(
    p_fault: PerRequirement[Numbers],
    fault: PerRequirement[Numbers],
    thresholds: PerRequirement[Numbers] = 0.5,
    delays: PerRequirement[Numbers] = 0,
    *,
    confidence: float = 0.95,
    last_step: bool = False,
    lengths: Numbers | None = None,
    on_nan: OnNan = "raise",
) -> ByName[ErrorRates]:
    """Judge the latching alarm against the truth, for each threshold and delay.

    A run is a false alarm if the alarm rises while the run is not yet faulty. It is missed at
    delay n if the alarm is still silent n steps after the fault. A fault in the last n steps is
    not judged.

    Args:
        p_fault: probabilities of shape ([runs,] time), or a dict of them by requirement.
        fault: the truth, in the same shape. A run is faulty from its first true step on.
        thresholds: one threshold or a list, or a dict of either by requirement. For a schedule,
            pass `fd.alarm(p_fault, schedule)` in place of `p_fault`.
        delays: the same, in steps.
        confidence: the level of the intervals. Those of shares of runs are exact.
        last_step: judge only each run's last step, as the paper does. That hides the false
            alarms that P(fault) fell back from, or that a later fault made true.
        lengths: each run's number of steps, where they differ.
        on_nan: "raise" refuses a NaN. With "alarm" it raises the alarm, as in `fd.alarm`.

    Returns:
        An `ErrorRates`, or a dict of them by requirement.

    >>> p_fault = [[0.0, 0.6, 0.7, 0.9], [0.0, 0.1, 0.3, 0.8]]
    >>> fault = [[0, 0, 1, 1], [0, 1, 1, 1]]
    >>> rates = fd.error_rates(p_fault, fault, thresholds=0.5, delays=[0, 2])
    >>> print(rates.false_alarms, rates.misses, rates.judged)
    1 [1 0] [2 1]

    Reference: Chen and Kumar, equations (11), (13) and (14).
    """
    rates = {}
    for name, p in named(p_fault).items():
        levels, lags = check_sweep(
            for_requirement(thresholds, name), for_requirement(delays, name), confidence
        )
        runs = labelled_runs(p, for_requirement(fault, name), lengths, on_nan)
        rates[name] = summarise(tally(*runs, levels, last_step), levels, lags, confidence)
    return unwrap(rates)


def check_sweep(
    thresholds: object, delays: object, confidence: float
) -> tuple[np.ndarray, np.ndarray]:
    """The thresholds and delays to try, as arrays."""
    check_share("confidence", confidence)
    levels, steps = as_thresholds(thresholds), as_numbers(delays, "a delay")
    if max(levels.ndim, steps.ndim) > 1 or not (levels.size and steps.size):
        raise ValueError("thresholds and delays must each be a number or a flat list of some")
    if not np.all((steps >= 0) & (steps < 2**62) & (steps == steps.round())):
        raise ValueError(f"a delay is a whole number of steps, 0 or more, but got {delays}")
    return np.asarray(levels), np.asarray(steps, int)


def labelled_runs(
    p_fault: object, fault: object, lengths: Numbers | None = None, on_nan: OnNan = "raise"
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Check runs with known faults, and give their `(p_fault, onset, lengths)`.

    `onset` is the first faulty step, or the length if there is none. Padding becomes 0.
    """
    if on_nan not in ("raise", "alarm"):
        raise ValueError(f'on_nan must be "raise" or "alarm", not {on_nan!r}')
    p_fault, fault = np.atleast_2d(as_steps(p_fault)), _as_truth(fault)
    if p_fault.ndim != 2 or p_fault.shape != fault.shape or not p_fault.size:
        raise ValueError(
            "p_fault and fault must have one shape, ([runs,] time), with at least one step, "
            f"but have {p_fault.shape} and {fault.shape}"
        )
    runs, steps = p_fault.shape
    if lengths is None:
        lengths = np.full(runs, steps)
    else:
        lengths = np.atleast_1d(lengths)
        if lengths.shape != (runs,) or not np.isin(lengths, np.arange(1, steps + 1)).all():
            raise ValueError(f"lengths must be {runs} whole numbers from 1 to {steps}")
        p_fault = np.where(np.arange(steps) < lengths[:, None], p_fault, 0)
    check_probabilities(p_fault)
    if on_nan == "raise" and np.isnan(p_fault).any():
        run, step = np.argwhere(np.isnan(p_fault))[0]
        raise ValueError(
            f"p_fault is NaN in run {run}, step {step}, so that run cannot be judged. See the "
            'trace\'s `status` for the cause, or count failures as alarms with on_nan="alarm"'
        )
    onset = np.minimum(np.where(fault.any(1), fault.argmax(1), steps), lengths)
    return p_fault, onset.astype(int), lengths.astype(int)


def _as_truth(fault: object) -> np.ndarray:
    if getattr(fault, "dtype", None) != np.dtype(bool):
        fault = as_steps(fault)
        if not np.isin(fault, (0, 1)).all():
            raise ValueError("fault must hold only true and false, or 1 and 0, with no gaps")
    return np.atleast_2d(np.asarray(fault, bool))


def first_alarms(p_fault: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    """Equation (11): the step at which each run's alarm rises, (runs, thresholds).

    It is the number of steps where the alarm never does. The running maximum never falls, and
    stays NaN after a NaN, so bisection finds the step.
    """
    runs, steps = p_fault.shape
    highest = np.maximum.accumulate(p_fault, axis=1)
    silent = np.zeros((runs, thresholds.size), int)
    for bit in reversed(range(steps.bit_length())):
        further = np.minimum(silent + 2**bit, steps)
        quiet = np.take_along_axis(highest, further - 1, axis=1) <= thresholds
        silent = np.where(quiet, further, silent)
    return silent


def tally(
    p_fault: np.ndarray,
    onset: np.ndarray,
    lengths: np.ndarray,
    thresholds: np.ndarray,
    last_step: bool = False,
) -> Tally:
    """Count the false alarms of equation (13) and the silent steps of equation (14)."""
    runs, steps = p_fault.shape
    if runs > 1 and runs * thresholds.size > _BLOCK:
        halves = zip(*(np.array_split(a, 2) for a in (p_fault, onset, lengths)), strict=True)
        return Tally.plus(*(tally(p, at, n, thresholds, last_step) for p, at, n in halves))
    levels = np.atleast_1d(thresholds).astype(p_fault.dtype)
    start, end = onset[:, None], lengths[:, None]
    rise = np.minimum(first_alarms(p_fault, levels), end)
    false_alarm, silent = rise < start, np.maximum(rise - start, 0)
    detected = (rise >= start) & (rise < end)
    if last_step:
        quiet = np.take_along_axis(p_fault, end - 1, axis=1) <= levels
        false_alarm, silent = ~quiet & (start == end), quiet * (end - start)
    return Tally(
        runs=runs,
        failed=int(np.isnan(p_fault).any(1).sum()),
        healthy_steps=int(onset.sum()),
        healthy_squares=float((onset**2.0).sum()),
        false_alarms=false_alarm.sum(0),
        healthy_steps_alarmed=(false_alarm * start).sum(0),
        watched=_histogram(end - start, steps)[0],
        silent=_histogram(silent, steps),
        detected=_histogram(np.where(detected, rise - start, steps), steps)[:, :-1],
    )


def _histogram(values: np.ndarray, most: int) -> np.ndarray:
    """How often each of 0..most occurs in each column."""
    columns = values.shape[1]
    cells = values + (most + 1) * np.arange(columns)
    return np.bincount(cells.ravel(), minlength=(most + 1) * columns).reshape(columns, -1)


def _longer_than(histogram: np.ndarray, delays: np.ndarray) -> np.ndarray:
    longer = histogram.sum(-1, keepdims=True) - histogram.cumsum(-1)
    return longer[..., np.minimum(delays, histogram.shape[-1] - 1)]


def _per_healthy_step(counts: Tally, confidence: float) -> Interval:
    """False alarms per fault-free step, at the number of trials that has the ratio's variance."""
    alarms, steps = counts.false_alarms, counts.healthy_steps
    rate = ratio(alarms, steps)
    spread = alarms - 2 * rate * counts.healthy_steps_alarmed + rate**2 * counts.healthy_squares
    trials = steps * np.fmin(ratio(alarms * (1 - rate), spread), 1)
    return replace(proportion(rate * trials, trials, confidence), value=rate)


def summarise(
    counts: Tally, thresholds: np.ndarray, delays: np.ndarray, confidence: float
) -> ErrorRates:
    """Turn a tally into rates with intervals."""
    which = slice(None) if thresholds.ndim else 0
    false_alarms, detected = counts.false_alarms[which], counts.detected[which]
    misses, judged = (_longer_than(h, delays) for h in (counts.silent[which], counts.watched))
    lag = np.arange(detected.shape[-1], dtype=float)
    waited = mean(detected @ lag, detected @ lag**2, detected.sum(-1), confidence)
    return ErrorRates(
        thresholds=thresholds,
        delays=delays,
        confidence=confidence,
        runs=int(counts.runs),
        faulty=int(counts.watched[1:].sum()),
        failed=int(counts.failed),
        false_alarms=false_alarms,
        judged=judged,
        misses=misses,
        false_alarm_rate=proportion(false_alarms, counts.runs, confidence),
        false_alarms_per_step=_per_healthy_step(counts, confidence)[which],
        miss_rate=proportion(misses, counts.runs, confidence),
        miss_rate_judged=proportion(misses, judged, confidence),
        delay_counts=detected,
        mean_delay=replace(waited, low=np.maximum(waited.low, 0)),
    )
