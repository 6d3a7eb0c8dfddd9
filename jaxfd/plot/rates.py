"""Pictures of error rates, calibration, diagnosability and credible bands."""

from collections.abc import Iterable, Mapping

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxfd.core.types import T
from jaxfd.evaluate.diagnosis import Diagnosability
from jaxfd.evaluate.intervals import Interval
from jaxfd.evaluate.rates import ErrorRates
from jaxfd.plot.style import BLUE, GREY, RED, label_steps, panels, plain


def error_rates(rates: ErrorRates, threshold: float = 0.5) -> Figure:
    """False alarms and misses against the threshold, and misses against the delay.

    Args:
        rates: an `ErrorRates` over several thresholds and delays. Up to five delays are drawn.
        threshold: the last panel is for the nearest threshold to this.

    >>> rates = fd.error_rates([[0.1, 0.6]], [[0, 1]], thresholds=[0.3, 0.7], delays=[0, 1])
    >>> len(fd.plot.error_rates(rates).axes)
    3

    Reference: Chen and Kumar, Fig. 6.
    """
    table = _one(rates).table().sort_values(["threshold", "delay"])
    figure, (alarms, misses, waiting) = panels(1, 3, size=(3.7, 3.2))
    delays = table.delay.unique()
    _curve(alarms, table[table.delay == delays[0]], "threshold", "false_alarm_rate", rates.runs)
    for delay in delays[np.unique(np.linspace(0, len(delays) - 1, 5).round().astype(int))]:
        rows = table[table.delay == delay]
        _curve(misses, rows, "threshold", "miss_rate", rates.runs, label=f"delay {delay}")
    nearest = min(table.threshold, key=lambda tried: abs(tried - threshold))
    rows = table if np.isnan(nearest) else table[table.threshold == nearest]
    _curve(waiting, rows, "delay", "miss_rate", rates.runs)
    alarms.set(title="False alarms", ylabel=f"runs of {rates.runs:,}")
    misses.set(title="Missed detections")
    misses.legend(frameon=False)
    waiting.set(title=f"Missed at threshold {nearest:.3g}", xlabel="delay (steps)")
    for panel in figure.axes:
        panel.set_ylim(bottom=0)
    return figure


def diagnosability(result: Diagnosability) -> Figure:
    """The share of faults still missed against the delay, for each threshold of a `Diagnosability`.

    Reference: Chen and Kumar, Definition 3.
    """
    figure, (panel,) = panels()
    for threshold, rows in _one(result).rates.table().groupby("threshold"):
        _curve(panel, rows, "delay", "miss_rate_judged", label=f"threshold {threshold:g}")
    panel.set(xlabel="delay (steps)", ylabel="share of faults still missed", ylim=(0, 1))
    panel.set_title(f"Evidence from {result.rates.runs:,} runs: {result.verdict}")
    panel.legend(frameon=False)
    return figure


def calibration(table: pd.DataFrame) -> Figure:
    """The observed share of faulty steps against P(fault), from the table of `fd.calibration`.

    >>> figure = fd.plot.calibration(fd.calibration([[0.1, 0.6], [0.2, 0.3]], [[0, 1], [0, 0]]))
    """
    figure, (panel,) = panels(size=(4.2, 4.0))
    panel.plot([0, 1], [0, 1], color=GREY, linestyle="--", linewidth=1, label="calibrated")
    for consistent, rows in _one(table).groupby("consistent"):
        colour, label = (BLUE, "within") if consistent else (RED, "outside")
        panel.vlines(rows.predicted, rows.observed_low, rows.observed_high, color=colour)
        panel.plot(
            rows.predicted, rows.observed, "o", color=colour, label=f"{label} sampling error"
        )
    panel.set(xlabel="P(fault)", ylabel="share of steps that were faulty", title="Calibration")
    panel.legend(frameon=False)
    return figure


def band(
    band: Interval, times: Iterable[object] | None = None, *, label: str = "P(fault)"
) -> Figure:
    """One log's posterior mean and credible band, such as `fd.posterior_band(...).p_fault`.

    Args:
        band: an `Interval` with one value for each step.
        times: the log's time column. The default is the step number.
        label: what the band is of.

    >>> figure = fd.plot.band(fd.Interval(np.array([0.1, 0.5]), np.zeros(2), np.ones(2)))
    """
    if np.ndim(_one(band).value) != 1:
        raise ValueError(f"a band of shape {np.shape(band.value)} is not one log's: index it")
    figure, (panel,) = panels(size=(8.0, 3.0))
    clock = np.arange(len(band.value))
    label_steps(panel, times, len(clock))
    panel.fill_between(
        clock, band.low, band.high, color=BLUE, alpha=0.25, linewidth=0, label="credible band"
    )
    panel.plot(clock, band.value, color=BLUE, label="posterior mean")
    failed = np.isnan(band.value)
    if failed.any():
        whole = panel.get_xaxis_transform()
        panel.fill_between(
            clock, 0, 1, failed, transform=whole, color=RED, alpha=0.2, label="failed"
        )
    panel.set_ylabel(plain(label))
    panel.legend(frameon=False)
    return figure


def _one(result: T) -> T:
    if isinstance(result, Mapping):
        raise ValueError(f"a picture is of one requirement: index this by one of {list(result)}")
    return result


def _curve(
    panel: Axes, rows: pd.DataFrame, x: str, y: str, scale: int = 1, label: str = ""
) -> None:
    low, high = scale * rows[f"{y}_low"], scale * rows[f"{y}_high"]
    marker = "." if len(rows) < 30 else ""
    (line,) = panel.plot(rows[x], scale * rows[y], marker=marker, label=label)
    panel.fill_between(rows[x], low, high, color=line.get_color(), alpha=0.2, linewidth=0)
    panel.set_xlabel(x)
