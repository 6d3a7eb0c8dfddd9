"""Fitting a plant's `params` to logs, by maximum likelihood."""

import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import jax
import numpy as np
import pandas as pd
from tqdm.auto import tqdm

from jaxfd.continuous.filter import Filter
from jaxfd.continuous.system import Plant
from jaxfd.core.arrays import transforming
from jaxfd.core.types import GivenInputs, Numbers, PyTree, Readings
from jaxfd.detect.timed import Log
from jaxfd.learn.likelihood import Likelihood
from jaxfd.learn.optimising import TOLERANCE, descend, minimise, standard_errors, starting
from jaxfd.learn.parameters import Parameters, Range

GRIDS = 5
"""The most grids that one fit plans, each of which is compiled."""


class FitWarning(UserWarning):
    """A fit has not converged, or the logs do not determine a parameter."""


@dataclass(frozen=True)
class Fit:
    """The parameters that make some logs most likely. It prints as a table.

    Attributes:
        detector: the filter with those parameters.
        params, errors: the values and their standard errors, in the form of the plant's `params`.
            An error is 0 for what was fixed, and infinite for what the logs do not determine.
        log_likelihood: the maximum.
        converged: whether the search reached it.
    """

    detector: Filter
    params: dict[str, PyTree]
    errors: dict[str, PyTree]
    log_likelihood: float
    converged: bool

    @property
    def system(self) -> Plant:
        """The fitted plant."""
        return self.detector.system

    @property
    def unidentified(self) -> list[str]:
        """The parameters that the logs do not determine, or that end at a bound."""
        frame = self.to_frame()
        return frame.index[np.isinf(frame.error)].tolist()

    def to_frame(self) -> pd.DataFrame:
        """The `value` and the `error` of each number."""
        rows, name = {}, partial(jax.tree_util.keystr, simple=True, separator=".")
        pairs = zip(
            jax.tree.leaves_with_path(self.params), jax.tree.leaves(self.errors), strict=True
        )
        for (path, values), errors in pairs:
            for at, value in np.ndenumerate(values):
                rows[name(path) + str([*at]) * bool(at)] = value, np.asarray(errors)[at]
        return pd.DataFrame.from_dict(rows, orient="index", columns=["value", "error"])

    def __str__(self) -> str:
        ending = "converged" if self.converged else "NOT CONVERGED"
        table = self.to_frame().to_string(formatters=["{:.6g}".format, "{:.2g}".format])
        return f"{table}\nlog-likelihood {self.log_likelihood:.2f}, {ending}"


def fit(
    detector: Filter,
    observations: Readings | Log | Sequence[Log],
    us: GivenInputs | Sequence[GivenInputs] | None = None,
    *,
    lengths: Numbers | None = None,
    constraints: Mapping[str, Range] | None = None,
    fixed: Collection[str] = (),
    max_steps: int = 500,
) -> Fit:
    """Fit a filter's `params` to logs by maximum likelihood, from their present values.

    It works in float64, with optax's L-BFGS. The standard errors come from the curvature at the
    maximum. A `FitWarning` says if that was not reached, or does not determine some parameter.

    Args:
        detector: any filter of a plant with `params`. A linear plant gets its Kalman filter.
        observations, us, lengths: as for `run`. Logs of different lengths may also come as lists.
        constraints: by name, a pair (low, high) with None for no bound, or a NumPyro constraint.
            Without one, what starts positive stays so if its negative is invalid or the same.
        fixed: the names of those to leave as they are. A dot reaches into a dict.
        max_steps: the most steps of the search.

    Example:
        >>> walk = fd.LinearSystem(
        ...     A=1, C=1, Q=0.04, R=lambda u, p: p["noise"] ** 2, initial=0.0, params={"noise": 0.5}
        ... )
        >>> readings = fd.simulate(jax.random.key(0), walk, None, steps=2000).observations
        >>> found = fd.fit(fd.GaussianFilter(walk.with_params(noise=3), None), readings)
        >>> bool(abs(found.params["noise"] - 0.5) < 3 * found.errors["noise"] < 0.03)
        True
    """
    if not isinstance(detector, Filter) or not detector.params:
        raise ValueError(
            "fit takes a filter of a continuous plant with `params`. For an event plant use "
            "estimate_automaton, and with no model at all use fit_levels"
        )
    if transforming():
        raise ValueError("a fit is led from the host: call it outside jit, vmap and grad")
    with jax.enable_x64(True), tqdm(unit=" passes", disable=None, delay=2, leave=False) as bar:
        likelihood = Likelihood(detector, observations, us, lengths)
        space = Parameters(detector.system, constraints or {}, fixed, likelihood.one_input)

        def loss(point: np.ndarray) -> tuple[float, np.ndarray]:
            value, gradient = likelihood(space.at(point))
            bar.update()
            return -value, -space.slope(point, gradient)

        at = starting(loss, space.start)
        if not np.isfinite([at.value, *at.slope]).all():
            likelihood.explain_failure()
        for _ in range(GRIDS):
            at = descend(loss, at, np.diag(space.scales), TOLERANCE, max_steps)
            if at.wall is None or not likelihood.regrid(space.at(at.wall)):
                break
            at = starting(loss, at.point)._replace(steps=at.steps)
        found = minimise(loss, at, space.start, space.scales, max_steps)
        if found.converged and found.weak:  # A curved ridge is flat only just on its crest.
            at = descend(loss, found.descent, found.basis, TOLERANCE**2, found.descent.steps + 8)
            found = minimise(loss, at, space.start, space.scales, max_steps)
        params = space.shaped(space.flat(found.descent.point))
        errors = space.shaped(standard_errors(space.flat, found))
    result = Fit(
        detector.with_params(**params), params, errors, -found.descent.value, found.converged
    )
    _warn(result, found.descent.wall is not None, found.descent.steps)
    return result


def _warn(result: Fit, blocked: bool, steps: int) -> None:
    if not result.converged:
        cause = (
            "it met values at which the model is not valid, or no grid serves. Give `constraints`"
            if blocked
            else "start from other values, or raise `max_steps`"
        )
        warnings.warn(f"the fit has not converged after {steps} steps: {cause}", FitWarning, 3)
    elif names := result.unidentified:
        warnings.warn(
            f"not identified: {', '.join(names)}. The likelihood is flat there, or highest at a "
            "bound. Name one in `fixed`, or give logs that show more",
            FitWarning,
            3,
        )
