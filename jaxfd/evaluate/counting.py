"""How well a diagnoser counts: windows, the trade-off curve, two scores, and the ANE."""

from typing import Any, NamedTuple

import numpy as np

from jaxfd.core.names import as_names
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

    windows: Any
    false_counts: Any
    misses: Any
    late_misses: Any
    occurrences: Any


def tally(count: Any, true_count: Any, occurrences: Any) -> Windows:
    """Total the windows along the last axis. A count that holds NaN gives NaN.

    Args:
        count: the diagnoser's count after each symbol.
        true_count: the true count at each symbol.
        occurrences: the true count at the end, which may come after the last symbol.
    """
    count, true_count = (_from_zero(values) for values in np.broadcast_arrays(count, true_count))
    closes = np.diff(count) > 0
    covered = np.maximum.accumulate(_from_zero(np.where(closes, true_count[..., 1:], 0)), axis=-1)
    windows = count[..., -1].astype(float)
    false_counts = (closes & (np.diff(covered) == 0)).sum(-1) + 0 * windows
    misses = covered[..., -1] - (windows - false_counts)
    occurrences = occurrences + 0 * windows
    return Windows(windows, false_counts, misses, occurrences - covered[..., -1], occurrences)


def tradeoff(windows: Windows) -> tuple[np.ndarray, np.ndarray]:
    """False counts and misses per window, as in Fig. 2. They are NaN where there is no window."""
    return _ratio(windows.false_counts, windows.windows), _ratio(windows.misses, windows.windows)


def error_share(windows: Windows) -> np.ndarray:
    """False counts plus all misses, per true occurrence. It is NaN where there is none."""
    return _ratio(windows.false_counts + windows.misses + windows.late_misses, windows.occurrences)


def errors_score(windows: Windows) -> np.ndarray:
    """The error share at the best tolerance, which is the last axis. Never counting scores 1."""
    return error_share(windows).min(-1)


def area_score(windows: Windows) -> np.ndarray:
    """The area under the trade-off curve, over the last axis. With no window it is infinite."""
    false_counts, misses = tradeoff(windows)
    order = np.lexsort((-misses, false_counts))  # Tolerances with no window sort last.
    x, y = (np.take_along_axis(values, order, -1) for values in (false_counts, misses))
    area = x[..., 0] * y[..., 0] + np.nansum(np.diff(x) * (y[..., 1:] + y[..., :-1]) / 2, -1)
    area = np.where(np.isnan(x[..., 0]), np.inf, area)
    return np.where(np.isnan(windows.windows).any(-1), np.nan, area)


def normalised_error(estimates: Any) -> np.ndarray:
    """Equation (18), from the count just after each true occurrence, along the last axis."""
    k = np.arange(1, np.shape(estimates)[-1] + 1)
    return _ratio((np.abs(k - estimates) / k).sum(-1), len(k))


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
    count = np.asarray(counter.run(runs.log).count)
    names = as_names(counter.special)
    count = count[None] if isinstance(counter.special, str) else count
    axes = count.shape[: -runs.events.ndim]
    count = count.reshape(len(names), np.prod(axes[1:], dtype=int), *runs.log.shape)
    results = [_judge(each, runs, name) for each, name in zip(count, names, strict=True)]
    *totals, ane = np.stack(results, 1)
    windows = Windows(*totals)
    shape = axes[isinstance(counter.special, str) :]
    by_tolerance = (*tradeoff(windows), error_share(windows), ane)
    scores = errors_score(windows), area_score(windows)
    return CountingErrors(
        Windows(*(total.reshape(shape) for total in totals)),
        *(values.reshape(shape) for values in by_tolerance),
        *(score[0] if isinstance(counter.special, str) else score for score in scores),
    )


def _judge(count: np.ndarray, runs: EventRuns, special: str) -> np.ndarray:
    """The fields of `Windows` and then the ANE, each by tolerance."""
    windows = tally(count, runs.true_count(special), runs.occurrences(special))
    totals = [total.reshape(len(count), -1).sum(1) for total in windows]
    happened = np.atleast_2d(runs.happened(special))
    estimates = runs.by_event(count).reshape(len(count), *happened.shape)
    errors = [normalised_error(estimates[:, i, at]) for i, at in enumerate(happened) if at.any()]
    return np.array([*totals, np.mean(errors, 0) if errors else np.full(len(count), np.nan)])


def _from_zero(values: np.ndarray) -> np.ndarray:
    return np.insert(values, 0, 0, axis=-1)


def _ratio(amount: Any, total: Any) -> np.ndarray:
    return amount / np.where(total > 0, total, np.nan)
