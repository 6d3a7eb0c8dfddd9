"""The picture that explains a log: what broke its limits, when, and how surely."""

import textwrap
from collections.abc import Iterator, Sequence

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from jaxfd.continuous.monitored import MonitoredPlant
from jaxfd.core.types import GivenInputs, Readings
from jaxfd.detect.driver import Detector
from jaxfd.detect.results import Trace
from jaxfd.detect.timed import Log
from jaxfd.evaluate.alarms import Name, PerRequirement, unwrap
from jaxfd.evaluate.grouping import Incident
from jaxfd.evaluate.incidents import Survey, surveys
from jaxfd.plot.monitoring import draw_probabilities
from jaxfd.plot.signals import curves_of, draw_curve, keys_of
from jaxfd.plot.style import COLOURS, GREY, RED, panels, plain
from jaxfd.plot.timeline import Timeline

LISTED = 8
"""Up to this many incidents are numbered, and listed above the picture."""

_SHADES = {"violated": (RED, 0.3), "deadline running": (RED, 0.12), "unknown": (GREY, 0.25)}


def incidents(
    detector: Detector,
    observations: Readings | Log,
    us: GivenInputs | None = None,
    *,
    threshold: PerRequirement[float] = 0.5,
) -> Figure:
    """Draw one log's incidents over the signals that the requirement names, with its limits.

    Each incident is shaded and has a line at its onset. The last panel has the probability that one
    starts at each step. The arguments are those of `fd.incidents`.

    >>> tank = fd.System(5.0, lambda x, u: dist.Normal(x), lambda x, u: dist.Normal(x, 0.1))
    >>> detector = fd.GridFilter(tank, fd.Monitor([("ok", "x < 7", "ok")]), bounds=(0, 14))
    >>> [panel.get_ylabel() for panel in fd.plot.incidents(detector, [5, 6, 8, 9, 8, 6]).axes]
    ['x', 'P(onset)']
    """
    survey = next(surveys(detector, observations, us, threshold))
    if survey.batch.shape:
        raise ValueError("this is a batch of runs. Give one log to draw")
    return picture(detector, survey)


def picture(
    detector: Detector,
    survey: Survey,
    trace: Trace | None = None,
    names: Sequence[str] | None = None,
) -> Figure:
    """That of a survey, with a panel for a filter's own `trace`, and the `names` of the readings.

    A survey with no findings shows the trace's state.
    """
    if survey.findings:
        state = next(iter(survey.findings.values())).curves
    else:
        state = {k: v for k, v in trace._asdict().items() if v is not None} if trace else {}
    model = detector.model
    curves = (
        curves_of(model, survey.batch, state, names) if isinstance(model, MonitoredPlant) else []
    )
    heights = [2.6 if curve.limits or curve.readings else 1.2 for curve in curves]
    heights += [1.1] * bool(survey.findings) + [1.5] * (trace is not None)
    lines = min(len(_rows(survey)), LISTED)
    size = 9, (sum(heights) + 1.1 + 0.17 * lines) / len(heights)
    figure, axes = panels(len(heights), size=size, sharex=True, heights=heights)
    timeline = Timeline(axes[-1], survey.times, survey.batch.readings.shape[1])
    for panel, curve in zip(axes, curves, strict=False):
        draw_curve(panel, timeline.x, curve)
    if trace is not None:
        draw_probabilities(axes[-1], trace, unwrap(survey.thresholds), timeline)
    keys = keys_of(curves)
    if survey.findings:
        _draw_onsets(axes[len(curves)], survey, timeline)
        keys += _shade(axes[: len(curves) + 1], survey, timeline)
        axes[0].set_title(_caption(survey, timeline), loc="left", fontsize="medium", pad=18)
    if keys:
        figure.legend(
            handles=keys, loc="outside lower center", ncols=7, frameon=False, fontsize="small"
        )
    figure.align_ylabels()
    return figure


def _draw_onsets(panel: Axes, survey: Survey, timeline: Timeline) -> None:
    for i, (name, found) in enumerate(survey.findings.items()):
        onset, colour = found.curves.get("onset", np.nan * timeline.x), COLOURS[(i + 1) % 6]
        label = None if name is None else plain(name)
        panel.plot(timeline.x, onset, color=colour, lw=1, drawstyle="steps-mid", label=label)
    if None not in survey.findings:
        panel.legend(fontsize="small", loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    panel.set_ylabel("P(onset)")
    panel.set_ylim(0, max(panel.get_ylim()[1], 0.05))


def _shade(axes: list[Axes], survey: Survey, timeline: Timeline) -> list[Artist]:
    """Mark the incidents on some panels, and give the legend's keys for that."""
    rows = [row for _, row in _rows(survey)]
    known = [row for row in rows if not np.isnan(row.probability)]
    stretches = {
        "violated": [(row.start, row.end) for row in known],
        "deadline running": [
            (r.since, r.until) for r in known if r.until - r.since > r.end - r.start
        ],
        "unknown": [(row.start, row.end) for row in rows if np.isnan(row.probability)],
    }
    onsets = timeline.x[[row.start for row in known]]
    handles: list[Artist] = []
    for name, ends in stretches.items():
        bars = [(low, high - low) for low, high in (timeline.span(*each) for each in ends)]
        for panel in axes:
            up = panel.get_xaxis_transform()
            panel.broken_barh(bars, (0, 1), transform=up, lw=0, zorder=0, color=_SHADES[name])
        handles += [Patch(label=name, lw=0, color=_SHADES[name])] * bool(bars)
    for panel in axes[:-1]:
        panel.vlines(onsets, 0, 1, transform=panel.get_xaxis_transform(), color=RED, lw=1.2)
    for x, label in _numbers([timeline.x[row.start] for row in rows], np.ptp(timeline.x)):
        axes[0].text(x, 1.01, label, transform=axes[0].get_xaxis_transform(), ha="center")
    handles += [Line2D([], [], color=RED, lw=1.2, label="likeliest onset")] * bool(known)
    return handles


def _rows(survey: Survey) -> list[tuple[Name, Incident]]:
    """A stretch that is unknown to several requirements is shown once."""
    rows = {
        (row.start, row.end) if np.isnan(row.probability) else number: (name, row)
        for number, (name, row) in enumerate(survey.rows())
    }
    return [*rows.values()]


def _numbers(places: list[float], width: float) -> Iterator[tuple[float, str]]:
    """Where to write the numbers of a few incidents. Close ones share a label."""
    if 1 < len(places) <= LISTED:
        cuts = 1 + np.flatnonzero(np.diff(places) > width / 30)
        for own in np.split(np.arange(len(places)), cuts):
            label = f"{own[0] + 1}" + f"-{own[-1] + 1}" * (len(own) > 1)
            yield (places[own[0]] + places[own[-1]]) / 2, label


def _caption(survey: Survey, timeline: Timeline) -> str:
    rows, lines = _rows(survey), []
    if not rows or len(rows) > LISTED:
        unknown = sum(np.isnan(row.probability) for _, row in rows)
        found = f"{len(rows) - unknown:,} incidents" if rows else "No incident"
        return found + f", and {unknown:,} unknown stretches" * bool(unknown)
    for number, (name, row) in enumerate(rows, 1):
        when = f"{number}. " * (len(rows) > 1) + timeline.label(row.start)
        whose = "" if name in (None, row.cause) else f"{name}: "
        what = f"P = {row.probability:.2f}: {whose}{row.cause}"
        what = row.cause if np.isnan(row.probability) else what
        text = f"{when}, {what}" + f" ({row.note})" * bool(row.note)
        lines.append(plain(textwrap.shorten(text, 105, placeholder=" ...")))
    return "\n".join(lines)
