"""The filter of Chen and Kumar, section IV-C, by quadrature on a grid."""

from collections.abc import Sequence

import numpy as np

from jaxfd.continuous.filter import Filter
from jaxfd.continuous.grid.adaptive import AdaptiveGrid
from jaxfd.continuous.grid.request import ACCURACY, read_request
from jaxfd.continuous.monitored import MonitoredPlant, Requirement
from jaxfd.continuous.system import Plant
from jaxfd.core.status import OnError
from jaxfd.core.types import GivenInputs, Numbers

MAX_BYTES = 2**31
"""The most working memory that one run may need, unless `max_bytes` says otherwise."""


class GridFilter(Filter):
    """The probability that a plant has violated a requirement, for up to three state variables.

    It carries the joint distribution of the state and the monitor's location on quadrature nodes.
    Each step measures its own error, which is `trace.error`. Where that passes `accuracy`, the
    filter takes the log again on a better grid. Where it cannot, as under `jit`, the step fails.

    Args:
        system: a `System` or a `HybridSystem`.
        requirement: a `Monitor`, a dict of them by name, or None for a plain filter.
        bounds: a pair (low, high) that the state stays within, or one for each state variable, with
            None for no bound. The grid covers only where the belief goes.
        accuracy: the most error in P(fault).
        points: about how many nodes to start with on each axis, in place of choosing. Give it when
            the model's parameters are traced, since the filter then cannot look at them.
        inputs: some typical inputs to size the first grid for, which saves refining it.
        on_error: what a step that cannot be computed does: "raise", "nan" or "skip".
        max_bytes: the most working memory for one run. A larger grid is refused.

    Example:
        >>> walk = fd.System(0.0, lambda x, u: dist.Normal(x), lambda x, u: dist.Normal(x, 0.5))
        >>> detector = fd.GridFilter(walk, fd.Monitor([("ok", "x < 2", "ok")]))
        >>> print(np.round(detector.run([0.0, 0.8, 2.1, 1.0]).p_fault, 2))
        [0.   0.   0.37 0.28]

    Reference:
        Chen and Kumar (2015), equations (5)-(10), with the exact posterior in place of (7)-(9).
    """

    engine: AdaptiveGrid

    def __init__(
        self,
        system: Plant,
        requirement: Requirement,
        bounds: Numbers | None = None,
        *,
        accuracy: float = ACCURACY,
        points: int | Sequence[int] | None = None,
        inputs: GivenInputs | None = None,
        on_error: OnError = "raise",
        max_bytes: float = MAX_BYTES,
    ) -> None:
        model = MonitoredPlant(system, requirement)
        request = read_request(model.plant, bounds, points, inputs, accuracy, max_bytes)
        super().__init__(AdaptiveGrid(model, request), on_error)

    @property
    def points(self) -> tuple[int, ...]:
        """The number of nodes that it starts with on each axis."""
        return (self.engine.widened if self._hopeless else self.engine).points

    @property
    def bounds(self) -> np.ndarray:
        """A row (low, high) for each state variable, infinite where none was given."""
        return self.engine.layout.limits
