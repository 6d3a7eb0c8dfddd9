"""Pictures of one log under a requirement."""

from collections.abc import Iterable, Mapping

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxfd.core.arrays import as_numbers
from jaxfd.core.types import Array, Numbers
from jaxfd.detect.results import Trace
from jaxfd.evaluate.alarms import exceeds, for_requirement, named
from jaxfd.plot.style import BLUE, COLOURS, GREY, RED, panels, plain
from jaxfd.plot.timeline import Timeline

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
    `incidents` draws the requirement's limits, and when it broke.

    Args:
        trace: what `detector.run` gave for a single log.
        observations: the readings, time first, or a dict of them by name.
        times: a label for each step, such as the log's time column. By default the trace's own.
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
    times = trace.times.index if times is None and trace.times else times
    timeline = Timeline(axes[-1], times, steps)
    x = timeline.x

    if isinstance(observations, Mapping):
        _draw_readings(axes[0], x, observations)
    elif observations is not None:
        _draw_readings(axes[0], x, dict(enumerate(_components(observations, steps))))
    for i, (mean, spread) in enumerate(zip(means, spreads, strict=True)):
        panel = axes[rows - 1 - len(means) + i]
        panel.fill_between(x, mean - 2 * spread, mean + 2 * spread, alpha=0.25, lw=0)
        panel.plot(x, mean, color=BLUE, lw=1)
        panel.set_ylabel(f"state{f' {i}' * (len(means) > 1)} ± 2 sd")
    draw_probabilities(axes[-1], trace, threshold, timeline)
    figure.align_ylabels()
    return figure


def _components(values: Numbers | None, steps: int) -> Array:
    return np.empty((0, steps)) if values is None else as_numbers(values).reshape(steps, -1).T


def _draw_readings(
    panel: Axes, x: Array, readings: Mapping[str, Numbers] | Mapping[int, Array]
) -> None:
    for name, values in readings.items():
        panel.plot(x, as_numbers(values), ".", ms=2.5, label=plain(name))
    if len(readings) > 1:
        panel.legend(fontsize="small", markerscale=3, ncols=4, loc="upper left")
    only = next(iter(readings)) if len(readings) == 1 else None
    panel.set_ylabel(plain(only) if isinstance(only, str) else "readings")


def draw_probabilities(
    panel: Axes, trace: Trace, threshold: float | Mapping[str, float], timeline: Timeline
) -> None:
    """P(fault), with the alarm, the readings that were skipped and the steps that failed."""
    status, x = np.asarray(trace.status), timeline.x
    failed = np.zeros(len(status), bool)
    for i, (name, values) in enumerate(named(trace.p_fault).items()):
        if values is None:
            raise ValueError("this trace has no P(fault). Give the detector a requirement")
        p, level = np.asarray(values), for_requirement(threshold, name)
        colour, failed = COLOURS[i % len(COLOURS)], failed | np.isnan(p)
        panel.plot(x, p, color=colour, label=None if name is None else plain(name))
        panel.axhline(level, color=GREY, lw=0.8, ls="--")
        for step in np.flatnonzero(exceeds(p, level) & ~np.isnan(p))[:1].tolist():
            mark = RED if name is None else colour
            panel.plot(x[step], p[step], "o", color=mark, label=f"alarm at {timeline.label(step)}")
    if (skipped := np.flatnonzero((status != 0) & ~failed)).size:
        panel.plot(x[skipped], np.zeros(len(skipped)), "x", color=RED, label="reading skipped")
    if failed.any():
        panel.axvspan(
            *timeline.span(int(failed.argmax()), -1), color=GREY, alpha=0.25, label="unknown"
        )
    panel.set(ylabel="P(fault)", ylim=(-0.04, 1.04))
    if panel.get_legend_handles_labels()[0]:
        panel.legend(
            fontsize="small", loc="lower left", bbox_to_anchor=(0, 1), ncols=3, frameon=False
        )
