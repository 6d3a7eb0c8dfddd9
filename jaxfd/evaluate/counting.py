"""How well a diagnoser counts: windows, the trade-off curve, two scores, and the ANE."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxfd.core.names import as_names
from jaxfd.evaluate.intervals import ratio
from jaxfd.events.filtering.diagnoser import WindowDiagnoser
from jaxfd.events.simulation import EventRuns

TOLERANCES = tuple(round(0.05 + 0.1 * i, 2) for i in range(10))
"""The sweep 0.05, 0.15, ..., 0.95 of section III-B."""


class Windows(NamedTuple):
    """Totals over windows. A window runs from one increase of the count to the next.

    Attributes:
        windows: how many there are, which is the final count.
        false_counts: the windows with no true occurrence.
        misses: the occurrences after the first in each window.
        late_misses: the occurrences after the last window.
        occurrences: all true occurrences.
    """

    windows: np.ndarray
    false_counts: np.ndarray
    misses: np.ndarray
    late_misses: np.ndarray
    occurrences: np.ndarray


def tally_windows(counts: np.ndarray, edges: np.ndarray) -> Windows:
    """Total the windows in each stretch of a run, along the last axis. A NaN count gives NaN.

    A window belongs to the stretch of the last occurrence before its end.

    Args:
        counts: the diagnoser's count just before each true occurrence, and then at the end of the
            run. That last one may be repeated as padding.
        edges: the occurrences before each stretch, and then all of them.
    """
    edges = np.broadcast_to(edges, counts.shape[:-1] + edges.shape[-1:])
    final = counts[..., -1:]
    # An occurrence is a hit if the count rises before the next one.
    hits = np.zeros(counts.shape, np.int32)
    np.cumsum(counts[..., 1:] > counts[..., :-1], axis=-1, out=hits[..., 1:])
    windows, hits = np.take_along_axis(counts, edges, -1), np.take_along_axis(hits, edges, -1)
    windows[..., 0] = 0
    covered = np.minimum(edges, (counts < final).sum(-1, keepdims=True))
    so_far = np.array([windows, windows - hits, covered - hits, edges - covered, edges], float)
    return Windows(*np.diff(so_far) + 0 * final)


def tally_runs(count: np.ndarray, runs: EventRuns, special: Sequence[str]) -> Windows:
    """The windows of each run, from counts with the axes (special event, tolerance, [run,] log)."""
    end, totals = runs.events.shape[-1], []
    symbols_before = _from_zero(np.cumsum(runs.symbols >= 0, axis=-1))
    for counts, name in zip(_from_zero(count), special, strict=True):
        occurrences = np.asarray(runs.occurrences(name))
        times = np.sort(np.where(runs.happened(name), np.arange(end), end))
        times = np.insert(times, end, end, axis=-1)[..., : occurrences.max() + 1]
        counts = np.take_along_axis(counts, np.take_along_axis(symbols_before, times, -1)[None], -1)
        totals.append(tally_windows(counts, _from_zero(occurrences[..., None])))
    return Windows(*np.stack(totals, 1)[..., 0])


def tradeoff(windows: Windows) -> tuple[np.ndarray, np.ndarray]:
    """False counts and misses per window, as in Fig. 2. They are NaN where there is no window."""
    return ratio(windows.false_counts, windows.windows), ratio(windows.misses, windows.windows)


def error_share(windows: Windows) -> np.ndarray:
    """False counts plus all misses, per true occurrence, or NaN. Never counting gives 1."""
    return ratio(windows.false_counts + windows.misses + windows.late_misses, windows.occurrences)


def area_score(windows: Windows) -> np.ndarray:
    """The area under the trade-off curve, over the last axis. With no window it is infinite."""
    false_counts, misses = tradeoff(windows)
    order = np.lexsort((-misses, false_counts))  # Tolerances with no window sort last.
    x, y = (np.take_along_axis(values, order, -1) for values in (false_counts, misses))
    area = x[..., 0] * y[..., 0] + np.nansum(np.diff(x) * (y[..., 1:] + y[..., :-1]) / 2, -1)
    area = np.where(np.isnan(x[..., 0]), np.inf, area)
    return np.where(np.isnan(windows.windows).any(-1), np.nan, area)


def normalised_error(estimates: np.ndarray) -> np.ndarray:
    """Equation (18), from the count just after each true occurrence, along the last axis."""
    k = np.arange(1, np.shape(estimates)[-1] + 1)
    return ratio((np.abs(k - estimates) / k).sum(-1), len(k))


class CountingErrors(NamedTuple):
    """A diagnoser's errors on simulated runs. The axes are ([special event,] [tolerance]).

    Attributes:
        totals: the `Windows`, summed over the runs.
        false_counts, misses: per window. Against each other they are the trade-off curve.
        errors: false counts plus misses, those after the last window too, per true occurrence.
        ane: the average normalised error of equation (18), averaged over the runs.
        score, area: the least of `errors`, and the area under the curve, over the tolerances.
    """

    totals: Windows
    false_counts: np.ndarray
    misses: np.ndarray
    errors: np.ndarray
    ane: np.ndarray
    score: np.ndarray
    area: np.ndarray


def counting_errors(counter: WindowDiagnoser, runs: EventRuns) -> CountingErrors:
    """Run a diagnoser on simulated runs, and compare its counts with the truth.

    The runs may come from another plant or other reliabilities than the diagnoser assumes. What
    they report of events that it has no sensor on is left out.

    Example:
        >>> coin = fd.Automaton([("up", "heads", "up", 0.5), ("up", "tails", "up", 0.5)])
        >>> eye = fd.Sensor("eye", ["heads", "tails"])
        >>> runs = fd.simulate_events(jax.random.key(0), coin, [eye], 100)
        >>> float(fd.counting_errors(fd.WindowDiagnoser(coin, [eye], "heads"), runs).score)
        0.0

    Reference:
        Lin, Garcia and Yoo (2011), sections III-B and V-F.
    """
    runs = runs.seen_by(counter.sensors)
    names, log = as_names(counter.special), runs.log
    count = np.asarray(counter.run(log).count)
    shape = count.shape[: -log.ndim]
    grid = len(names), math.prod(shape) // len(names)
    count = count.reshape(grid + log.shape)
    windows = Windows(*np.reshape(tally_runs(count, runs, names), (5, *grid, -1)).sum(-1))
    ane = np.array([_mean_ane(each, runs, name) for each, name in zip(count, names, strict=True)])
    by_tolerance = (*tradeoff(windows), error_share(windows), ane)
    scores = error_share(windows).min(-1), area_score(windows)
    return CountingErrors(
        Windows(*(total.reshape(shape) for total in windows)),
        *(values.reshape(shape) for values in by_tolerance),
        *(score[0] if isinstance(counter.special, str) else score for score in scores),
    )


def _mean_ane(count: np.ndarray, runs: EventRuns, special: str) -> np.ndarray:
    """For each tolerance, over the runs in which the event happened."""
    happened = np.atleast_2d(runs.happened(special))
    estimates = runs.by_event(count).reshape(len(count), *happened.shape)
    errors = [normalised_error(estimates[:, i, at]) for i, at in enumerate(happened) if at.any()]
    return np.mean(errors, 0) if errors else np.full(len(count), np.nan)


def _from_zero(values: np.ndarray) -> np.ndarray:
    return np.insert(values, 0, 0, axis=-1)
