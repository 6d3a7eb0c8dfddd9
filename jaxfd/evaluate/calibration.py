"""Whether P(fault) means what it says."""

import numpy as np
import pandas as pd

from jaxfd.core.types import ByName, Numbers
from jaxfd.evaluate.alarms import PerRequirement, for_requirement, named, unwrap
from jaxfd.evaluate.intervals import check_share, clustered_proportion, ratio
from jaxfd.evaluate.rates import labelled_runs


def calibration(
    p_fault: PerRequirement[Numbers],
    fault: PerRequirement[Numbers],
    bins: int | Numbers = 10,
    *,
    confidence: float = 0.95,
    lengths: Numbers | None = None,
) -> ByName[pd.DataFrame]:
    """Compare P(fault) with how often the run was in fact faulty, in bins of P(fault).

    The steps of one run are far from independent, so the sampling error is taken between runs.
    The intervals hold together: a calibrated detector is `consistent` in every bin with
    probability `confidence`.

    Args:
        p_fault: probabilities of shape (runs, time), or a dict of them by requirement.
        fault: the truth, in the same shape. A run is faulty from its first true step on.
        bins: the number of equal bins, or their edges, rising from 0 to 1.
        confidence: the joint level of the intervals.
        lengths: each run's number of steps, where they differ.

    Returns:
        A table with a row for each bin that is not empty: its edges (`start`, `end`), the `steps`
        and `runs` in it, the mean `predicted` probability, the `observed` share of faulty steps
        with `observed_low` and `observed_high`, and whether those two enclose the prediction
        (`consistent`).

    >>> p_fault = np.random.default_rng(0).random((2000, 1))
    >>> fault = np.random.default_rng(1).random((2000, 1)) < p_fault
    >>> bool(fd.calibration(p_fault, fault).consistent.all())
    True
    >>> bool(fd.calibration(p_fault**2, fault).consistent.all())
    False
    """
    check_share("confidence", confidence)
    edges = np.linspace(0, 1, bins + 1) if isinstance(bins, int | np.integer) else np.ravel(bins)
    if edges.size < 2 or edges[0] != 0 or edges[-1] != 1 or not np.all(np.diff(edges) > 0):
        raise ValueError(f"bins must be a count, or edges that rise from 0 to 1, not {bins!r}")
    tables = {}
    for name, p in named(p_fault).items():
        runs = labelled_runs(p, for_requirement(fault, name), lengths, on_nan="alarm")
        tables[name] = _table(*runs, edges, confidence)
    return unwrap(tables)


def _table(
    p_fault: np.ndarray,
    onset: np.ndarray,
    lengths: np.ndarray,
    edges: np.ndarray,
    confidence: float,
) -> pd.DataFrame:
    if np.isnan(p_fault).any():
        raise ValueError("p_fault holds NaN. See the trace's `status` for the failed runs")
    run, step = np.nonzero(np.arange(p_fault.shape[1]) < lengths[:, None])
    claims, shape = p_fault[run, step].clip(0, 1), (len(p_fault), edges.size - 1)
    cell = np.ravel_multi_index((run, np.digitize(claims, edges[1:-1])), shape)
    steps, faulty, predicted = (
        np.bincount(cell, weights, shape[0] * shape[1]).reshape(shape)
        for weights in (None, step >= onset[run], claims)
    )
    used = steps.any(0)
    observed = clustered_proportion(faulty, steps, 1 - (1 - confidence) / used.sum())
    predicted = ratio(predicted.sum(0), steps.sum(0))
    table = pd.DataFrame(
        {
            "start": edges[:-1],
            "end": edges[1:],
            "steps": steps.sum(0),
            "runs": np.count_nonzero(steps, axis=0),
            "predicted": predicted,
            **observed.columns("observed"),
            "consistent": (observed.low <= predicted) & (predicted <= observed.high),
        }
    )
    return table[used].reset_index(drop=True)
