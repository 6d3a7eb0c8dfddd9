"""The picture of how well a log fits a model."""

import textwrap

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.special import ndtri

from jaxfd.evaluate import misfit
from jaxfd.evaluate.checking import ModelCheck
from jaxfd.plot.style import BLUE, GREY, RED, panels, plain
from jaxfd.plot.timeline import Timeline

MOST, EDGE = 4, 6.0
"""The most sensors that are drawn, the worst first, and the error at which the axes end."""


def model_check(check: ModelCheck) -> Figure:
    """Draw what `fd.check_model` found, in a row for each sensor.

    The panels are the forecasts' errors over time with the stretches that do not fit, their
    quantiles against the model's, and their correlations. Of a batch, the first has the worst run.

    >>> walk = fd.LinearSystem(A=1, C=1, Q=0.04, R=0.25, initial=0.0)
    >>> check = fd.check_model(fd.GaussianFilter(walk, None), np.sin(np.arange(99) / 5))
    >>> len(fd.plot.model_check(check).axes)
    3
    """
    if not isinstance(check, ModelCheck) or check.tests.empty:
        raise ValueError(
            "give what fd.check_model gave, for a log with readings that it could test"
        )
    worst = check.tests.groupby("sensor", sort=False).p_value.min().nsmallest(MOST).index
    figure, axes = panels(len(worst), 3, size=(3.8, 2.4 + 1 / len(worst)), widths=[3, 1.1, 1.1])
    for row, name in enumerate(name for name in check.names if name in worst):
        errors = check.errors[..., check.names.index(name)]
        _over_time(axes[3 * row], check, name, errors)
        _quantiles(axes[3 * row + 1], errors)
        _correlations(axes[3 * row + 2], errors)
    lines = (
        textwrap.shorten(line, 140, placeholder=" ...") for line in str(check).splitlines()[:4]
    )
    figure.suptitle(plain("\n".join(lines)), x=0.01, ha="left", fontsize="medium")
    return figure


def _over_time(panel: Axes, check: ModelCheck, name: str, errors: np.ndarray) -> None:
    own = check.stretches[check.stretches.sensor == name]
    run = int(own.run.iloc[0]) if len(own) else 0
    times = check.times.of(run) if check.times else None
    shown = errors[run, : None if times is None else len(times)]
    timeline = Timeline(panel, times, len(shown))
    (dots,) = panel.plot(timeline.x, np.clip(shown, -EDGE, EDGE), ".", color=BLUE, mew=0)
    dots.set(ms=3.5 if len(shown) < 3000 else 1.5, alpha=0.6, rasterized=len(shown) > 5000)
    for side in -1, 1:
        panel.axhline(side * ndtri(misfit.FAR / 2), color=GREY, lw=1, ls="--")
    ends = [
        timeline.span(e.start, min(e.end, len(shown) - 1)) for e in own[own.run == run].itertuples()
    ]
    bars, up = [(low, high - low) for low, high in ends], panel.get_xaxis_transform()
    panel.broken_barh(bars, (0, 1), transform=up, color=(RED, 0.3), lw=1, zorder=0)
    title = "dashed: 99% should lie within" + "; shaded: does not fit" * bool(bars)
    if len(errors) > 1:
        title += (
            f"; unit {check.times.units[run]}"
            if check.times and check.times.units
            else f"; run {run}"
        )
    panel.set_title(plain(title), fontsize="small", loc="left")
    panel.set(ylabel=plain(f"{name}: error (sd)"), ylim=(-1.05 * EDGE, 1.05 * EDGE))


def _quantiles(panel: Axes, errors: np.ndarray) -> None:
    found = np.sort(errors[np.isfinite(errors)])
    expected = ndtri((np.arange(len(found)) + 0.5) / len(found))
    some = np.unique(np.searchsorted(expected, np.linspace(expected[0], expected[-1], 200)))
    panel.axline((0, 0), slope=1, color=GREY, lw=1)
    panel.plot(expected[some], np.clip(found[some], -EDGE, EDGE), ".", color=BLUE, ms=4)
    panel.set(xlabel="expected quantile", ylabel="found")


def _correlations(panel: Axes, errors: np.ndarray) -> None:
    values, pairs = misfit.correlations(errors)
    lags, chance = (
        np.arange(1, len(values) + 1),
        -ndtri(misfit.FAR / 2) / np.maximum(pairs, 7) ** 0.5,
    )
    panel.fill_between(lags, -chance, chance, color=GREY, alpha=0.25, lw=0, step="mid")
    panel.bar(lags, values, 0.5, color=BLUE)
    reach = max(1.1 * np.abs([*values, *chance]).max(), 0.2)
    panel.set(xlabel="lag (steps)", ylabel="correlation", ylim=(-reach, reach))
