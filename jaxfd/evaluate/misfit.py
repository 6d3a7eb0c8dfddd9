"""Tests that the errors of one-step forecasts are independent unit normals.

An *error* is the normal quantile of where a reading fell in its forecast. Each test takes those of
one sensor, with the axes (runs, time) and NaN where there was no reading.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from scipy import stats
from scipy.special import ndtr, ndtri

LAGS = 10
"""The steps back over which errors are tested for a correlation."""

FAR = 0.01
"""The share of the readings that should lie far out."""

SHORTEST, LONGER = 16, 4
"""The shortest stretch that is tested by itself, and how much longer each next size is."""


class Finding(NamedTuple):
    """The outcome of one test.

    Attributes:
        p_value: the chance of one as bad under the model.
        material: whether it is large enough to matter. A long log shows the slightest misfit.
        text: what it means.
    """

    p_value: float
    material: bool
    text: str


class Stretch(NamedTuple):
    """Steps of one run that do not fit, with both ends included."""

    p_value: float
    run: int
    start: int
    end: int
    problem: str


def errors_of(tails: np.ndarray) -> np.ndarray:
    """From the `tails` of a trace. What lies between the two is shared out at random."""
    below, above = np.moveaxis(np.asarray(tails, float), -1, 0)
    between = 1 - below - above
    between = np.where(between > 1e-5, between, 0.0)
    share = np.random.default_rng(0).random(below.shape)
    below, above = np.maximum([below + share * between, above + (1 - share) * between], 1e-37)
    return np.where(below < above, ndtri(below), -ndtri(above))


def correlations(errors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The autocorrelation at each lag, and the pairs of readings behind it."""
    seen, own = ~np.isnan(errors), np.nan_to_num(np.clip(errors, -4, 4))
    power = max((own**2).sum() / max(seen.sum(), 1), 1e-300)
    sums, pairs = (
        np.array([(each[:, lag:] * each[:, :-lag]).sum() for lag in range(1, LAGS + 1)])
        for each in (own, seen)
    )
    return sums / power / np.maximum(pairs, 1), pairs


def _bias(errors: np.ndarray) -> Finding:
    mean, count = np.nanmean(errors), np.isfinite(errors).sum()
    text = f"readings are {abs(mean):.2g} sd {'above' if mean > 0 else 'below'} their forecasts"
    return Finding(2 * ndtr(-abs(mean) * count**0.5), abs(mean) > 0.05, f"{text} on average")


def _spread(errors: np.ndarray) -> Finding:
    squares, count = np.nansum(errors**2), np.isfinite(errors).sum()
    ratio = (squares / count) ** 0.5
    p = 2 * min(stats.chi2.sf(squares, count), stats.chi2.cdf(squares, count))
    text = f"the forecasts' errors are {ratio:.3g} times as large as the model expects"
    return Finding(p, abs(ratio - 1) > 0.05, text)


def _shape(errors: np.ndarray) -> Finding:
    found = stats.ks_1samp(errors[np.isfinite(errors)], ndtr)
    text = f"the forecasts' errors have another shape, by up to {found.statistic:.0%} of them"
    return Finding(found.pvalue, found.statistic > 0.03, text)


def _far(errors: np.ndarray) -> Finding:
    far, count = (np.abs(errors) > -ndtri(FAR / 2)).sum(), np.isfinite(errors).sum()
    text = f"{far / count:.1%} of the readings lie outside their forecasts' {1 - FAR:.0%} intervals"
    return Finding(stats.binom.sf(far - 1, count, FAR), far > 1.5 * FAR * count, text)


def _next(errors: np.ndarray) -> Finding:
    (value, *_), (pairs, *_) = correlations(errors)
    text = f"each forecast's error is correlated with the next, by {value:.2f}"
    return Finding(2 * ndtr(-abs(value) * pairs**0.5), abs(value) > 0.05, text)


def _later(errors: np.ndarray) -> Finding:
    values, pairs = correlations(errors)
    worst, enough = np.abs(values * pairs**0.5).argmax(), pairs >= 5 * LAGS
    p = stats.chi2.sf((values**2 * pairs)[enough].sum(), enough.sum()) if enough.any() else 1.0
    text = f"the forecasts' errors are correlated, by {values[worst]:.2f} at a lag of {worst + 1}"
    return Finding(p, abs(values[worst]) > 0.05, text)


TESTS: dict[str, Callable[[np.ndarray], Finding]] = {
    "bias": _bias,
    "spread": _spread,
    "shape": _shape,
    "tails": _far,
    "next": _next,
    "correlation": _later,
}
"""Those of a whole log, by name."""

FOR_SYMBOLS = {
    **dict.fromkeys(TESTS, "some symbols come more often than the model expects, and others less"),
    **dict.fromkeys(
        ("next", "correlation"), "symbols come in another order than the model expects"
    ),
    "stretch": "other symbols than the model expects",
}
"""What each means for an event plant, whose errors rank a symbol by how likely it was."""


def number_of(symbol: str, tails: np.ndarray) -> Finding:
    """Whether a symbol came as often as it was forecast, from the tails of whether it did."""
    below, above = tails[..., 0], tails[..., 1]
    came, expected = (
        (below > 0).sum(),
        np.nansum(np.where(below > 0, 1 - below, above), dtype=float),
    )
    p = 2 * min(stats.poisson.cdf(came, expected), stats.poisson.sf(came - 1, expected))
    text = f"{symbol!r} came {came:,} times where {expected:,.1f} were expected"
    return Finding(p, abs(came - expected) > 0.1 * expected, text)


def stretches(errors: np.ndarray, level: float) -> tuple[float, list[Stretch]]:
    """The chance of so bad a stretch anywhere, and those whose chance is under a level.

    Single readings are tested, and half-overlapping windows of each size. They come worst first,
    and one that overlaps a worse one is left out.
    """
    found, least, taken = [], 1.0, np.zeros(errors.shape, bool)
    sizes = [1, *SHORTEST * LONGER ** np.arange(9)]
    sizes = [size for size in sizes if size == 1 or 2 * size <= errors.shape[1]]
    for size in sizes:
        for problem, chances, starts in _windows(errors, size):
            chances = chances * len(sizes)
            least = min(least, chances.min())
            for run, at in np.argwhere(chances < level).tolist():
                first = int(starts[at])
                found.append(Stretch(chances[run, at], run, first, first + int(size) - 1, problem))
    kept = []
    for each in sorted(found):
        if not (own := taken[each.run, each.start : each.end + 1]).any():
            own[:] = True
            kept.append(each)
    return least, sorted(_joined(kept))


def _joined(found: list[Stretch]) -> list[Stretch]:
    """Neighbours with one problem as one."""
    joined: list[Stretch] = []
    for each in sorted(found, key=lambda stretch: stretch[1:]):
        last = joined[-1] if joined else None
        if last and (last.run, last.end + 1, last.problem) == (each.run, each.start, each.problem):
            joined[-1] = last._replace(p_value=min(last.p_value, each.p_value), end=each.end)
        else:
            joined.append(each)
    return joined


def _windows(errors: np.ndarray, size: int) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """For each problem, every window's chance times the number of tests, and where they start."""
    if size == 1:
        chances = np.nan_to_num(2 * ndtr(-np.abs(errors)), nan=1.0) * np.isfinite(errors).sum()
        yield "a wild reading", chances, np.arange(errors.shape[1])
        return
    starts = np.unique([*range(0, errors.shape[1] - size, size // 2), errors.shape[1] - size])
    own = np.nan_to_num(np.clip(errors, -4, 4))  # so that one wild reading does not spoil a window
    sums = np.pad(np.cumsum([~np.isnan(errors), own, own**2], 2), [(0, 0), (0, 0), (1, 0)])
    count, total, squares = sums[..., starts + size] - sums[..., starts]
    tests, count = 4 * max((count > 0).sum(), 1), np.maximum(count, 1e-9)
    mean, ratio = total / count, np.sqrt(np.abs(squares) / count)
    for problem, material, chances in (
        ("readings above their forecasts", mean > 0.25, ndtr(-mean * count**0.5)),
        ("readings below their forecasts", mean < -0.25, ndtr(mean * count**0.5)),
        ("more scatter than expected", ratio > 1.25, stats.chi2.sf(squares, count)),
        ("less scatter than expected", ratio < 0.8, stats.chi2.cdf(squares, count)),
    ):
        yield problem, np.where(material & (count >= 1), chances * tests, np.inf), starts
