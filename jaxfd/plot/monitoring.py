"""Pictures of one log under a requirement."""

from collections.abc import Iterable, Mapping

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from jaxfd.core.arrays import as_numbers
from jaxfd.core.types import Array, Numbers
from jaxfd.detect.results import Trace
from jaxfd.evaluate.alarms import exceeds, for_requirement, named
from jaxfd.plot.style import BLUE, COLOURS, GREY, RED, label_steps, panels, plain

_STATES = 4  # the most components of the state that get a panel


def trace(
    trace: Trace,
    observations: Numbers | Mapping[str, Numbers] | None = None,
    *,
    times: Iterable[object] | None = None,
    threshold: float | Mapping[str, float] = 0.5,
) -> Figure:
    """Draw one run of a filter: its readings, the state that it infers, and P(fault).

    The first alarm is marked, and so are readings that were skipped and steps that failed.

    Args:
        trace: what `detector.run` gave for a single log.
        observations: the readings, time first, or a dict of them by name.
        times: a label for each step, such as the log's time column.
        threshold: the alarm's, or a dict of them by requirement.

    >>> noisy = lambda x, u: dist.Normal(x / 2)
    >>> plant = fd.System(dist.Normal(), noisy, noisy, signals=lambda x, u: {"x": x})
    >>> detector = fd.GridFilter(plant, fd.Monitor([("ok", "x < 2", "ok")]), bounds=(-9, 9))
    >>> readings = np.array([0.0, 1.0, 2.0, 3.0])
    >>> len(fd.plot.trace(detector.run(readings), readings).axes)
    3

    Reference: Chen and Kumar, Figs. 4 and 5.
    """
    if np.ndim(trace.status) != 1:
        raise ValueError("this trace holds a batch of runs. Run the detector on one log to draw it")
    steps = len(trace.status)
    means, spreads = (_components(part, steps)[:_STATES] for part in (trace.mean, trace.std))
    rows = (observations is not None) + len(means) + 1
    figure, axes = panels(rows, size=(8, 2.1), sharex=True)
    axes[-1].xaxis.set_major_locator(MaxNLocator(5, integer=True))
    labels = label_steps(axes[-1], times, steps)
    if labels:
        axes[-1].tick_params("x", labelsize="small")

    if isinstance(observations, Mapping):
        _draw_readings(axes[0], observations)
    elif observations is not None:
        _draw_readings(axes[0], dict(enumerate(_components(observations, steps))))
    for i, (mean, spread) in enumerate(zip(means, spreads, strict=True)):
        panel = axes[rows - 1 - len(means) + i]
        panel.fill_between(range(steps), mean - 2 * spread, mean + 2 * spread, alpha=0.25, lw=0)
        panel.plot(mean, color=BLUE, lw=1)
        panel.set_ylabel(f"state{f' {i}' * (len(means) > 1)} ± 2 sd")
    _draw_probabilities(axes[-1], trace, threshold, labels)
    figure.align_ylabels()
    return figure


def _components(values: Numbers | None, steps: int) -> Array:
    return np.empty((0, steps)) if values is None else as_numbers(values).reshape(steps, -1).T


def _draw_readings(panel: Axes, readings: Mapping[str, Numbers] | Mapping[int, Array]) -> None:
    for name, values in readings.items():
        panel.plot(as_numbers(values), ".", ms=2.5, label=plain(name))
    if len(readings) > 1:
        panel.legend(fontsize="small", markerscale=3, ncols=4, loc="upper left")
    only = next(iter(readings)) if len(readings) == 1 else None
    panel.set_ylabel(plain(only) if isinstance(only, str) else "readings")


def _draw_probabilities(
    panel: Axes, trace: Trace, threshold: float | Mapping[str, float], labels: list[str] | None
) -> None:
    status = np.asarray(trace.status)
    failed = np.zeros(len(status), bool)
    for i, (name, values) in enumerate(named(trace.p_fault).items()):
        if values is None:
            raise ValueError("this trace has no P(fault). Give the detector a requirement")
        p, level = np.asarray(values), for_requirement(threshold, name)
        colour, failed = COLOURS[i % len(COLOURS)], failed | np.isnan(p)
        panel.plot(p, color=colour, label=None if name is None else plain(name))
        panel.axhline(level, color=GREY, lw=0.8, ls="--")
        for step in np.flatnonzero(exceeds(p, level) & ~np.isnan(p))[:1]:
            when = f"step {step}" if labels is None else labels[step]
            mark = RED if name is None else colour
            panel.plot(step, p[step], "o", color=mark, label=f"alarm at {when}")
    if (skipped := np.flatnonzero((status != 0) & ~failed)).size:
        panel.plot(skipped, np.zeros(len(skipped)), "x", color=RED, label="reading skipped")
    if failed.any():
        panel.axvspan(failed.argmax() - 0.5, len(failed), color=RED, alpha=0.2, label="unknown")
    panel.set(ylabel="P(fault)", ylim=(-0.04, 1.04))
    if panel.get_legend_handles_labels()[0]:
        panel.legend(
            fontsize="small", loc="lower left", bbox_to_anchor=(0, 1), ncols=3, frameon=False
        )
