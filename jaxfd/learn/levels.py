"""A model for someone who has none: the level behind each column of a log."""

import warnings
from collections.abc import Mapping, Sequence

import jax
import numpy as np
import pandas as pd
from tqdm.auto import tqdm

from jaxfd.continuous.levels.filter import LevelFilter
from jaxfd.continuous.levels.system import LevelSystem
from jaxfd.continuous.monitored import Requirement
from jaxfd.core.arrays import as_numbers, transforming
from jaxfd.core.names import as_names
from jaxfd.core.types import GivenInputs, Numbers, Readings
from jaxfd.detect.timed import Log, lengths_of, take_apart
from jaxfd.learn.fitting import Fit, FitWarning
from jaxfd.learn.level_search import Search

FEWEST = 5
"""The readings that a column needs."""


def fit_levels(
    observations: Readings | Log,
    us: GivenInputs | None = None,
    *,
    names: str | Sequence[str] | None = None,
    requirement: Requirement = None,
    lengths: Numbers | None = None,
) -> Fit:
    """Choose and fit a `Level` for each column of a log, with no model to start from.

    Each gets those of a pull to a mean, a drift, a changing trend, a response to each input, spikes
    and jumps that lower the Bayesian information criterion. Spikes or jumps that the log lacks are
    still allowed for, as very rare, and have NaN for their errors.

    Args:
        observations: a log or a batch of them, with several columns on a last axis.
        us: the known inputs, as a dict of columns by name, or one column, which is then called `u`.
        names: the signal that each column is. By default those of pandas data, or else `x`.
        requirement: that of the result's `detector`.
        lengths: as for `run`.

    Returns:
        The fit, whose `system` is a `LevelSystem`.

    Example:
        >>> readings = 4 + np.random.default_rng(0).normal(0, 0.2, 300)
        >>> readings[100], readings[200:220] = 30, readings[200:220] + 6
        >>> found = fd.fit_levels(readings, names="temp", requirement=fd.ltl("G(temp < 8)"))
        >>> fd.incidents(found.detector, readings)[["start", "end"]]
           start  end
        0    200  219
    """
    if transforming():
        raise ValueError("a fit is led from the host: call it outside jit, vmap and grad")
    readings, inputs = _columns(observations, us, names, lengths)
    found = {}
    with jax.enable_x64(True), tqdm(unit=" passes", disable=None, delay=1, leave=False) as bar:
        for name, column in readings.items():
            bar.set_description(f"fitting {name!r}", refresh=False)
            found[name] = Search(column, inputs, bar.update)()
    system = LevelSystem({name: own.level for name, own in found.items()}, [*inputs])
    if failed := [name for name, own in found.items() if not own.converged]:
        warnings.warn(f"the fit of {', '.join(failed)} has not converged", FitWarning, 2)
    return Fit(
        LevelFilter(system, requirement),
        jax.tree.map(float, system.params),
        {name: own.errors for name, own in found.items()},
        sum(own.log_likelihood for own in found.values()),
        not failed,
    )


def _columns(
    observations: Readings | Log,
    us: GivenInputs | None,
    names: str | Sequence[str] | None,
    lengths: Numbers | None,
) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """The readings and the inputs by name, each with the axes (runs, time)."""
    if names is None and isinstance(observations, pd.Series | pd.DataFrame):
        names = observations.columns if observations.ndim > 1 else observations.name
    names = as_names("x" if names is None else names)
    lengths = lengths_of(observations, lengths)
    observations, us = take_apart(observations, us, None)[:2]
    given = values = np.array(as_numbers(observations, "the readings"), float)
    if len(names) == 1 and not isinstance(observations, pd.DataFrame):
        values = values[..., None]
    if values.ndim not in (2, 3) or values.shape[-1] != len(names) or len(names) > len({*names}):
        raise ValueError(
            f"readings of shape {given.shape} do not fit the `names` {names}: give each "
            "column a name of its own, and the axes ([runs,] time[, columns])"
        )
    values = values.reshape(-1, *values.shape[-2:])
    if values.shape[1] < FEWEST < len(values):
        raise ValueError(
            "these readings look like one log with several columns: give their `names`"
        )
    if lengths is not None:
        values[np.arange(values.shape[1]) >= np.reshape(lengths, (-1, 1))] = np.nan
    readings = dict(zip(names, np.moveaxis(values, -1, 0), strict=True))
    for name, column in readings.items():
        if np.isinf(column).any() or np.isfinite(column).sum(1).max() < FEWEST:
            raise ValueError(
                f"{name!r} needs {FEWEST} readings or more in a log, and no infinite one"
            )
    return readings, _inputs(us, values.shape[:2])


def _inputs(us: GivenInputs | None, shape: tuple[int, ...]) -> dict[str, np.ndarray]:
    given = {} if us is None else us if isinstance(us, Mapping | pd.DataFrame) else {"u": us}
    inputs = {
        str(name): np.asarray(as_numbers(u, "the inputs"), float) for name, u in given.items()
    }
    for name, u in inputs.items():
        if u.shape not in (shape, shape[1:]):
            raise ValueError(
                f"the input {name!r} has the shape {u.shape}: give one number for each step, and "
                "several inputs as a dict"
            )
    return {name: np.broadcast_to(u, shape) for name, u in inputs.items()}
