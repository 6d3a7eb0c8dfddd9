"""The filter of Chen and Kumar for linear plants with normal noise, of any size."""

from typing import Self

import jax

from jaxfd.continuous.filter import Filter
from jaxfd.continuous.gaussian.engine import DRAWS, GaussianEngine
from jaxfd.continuous.gaussian.matrices import obstacle
from jaxfd.continuous.monitored import MonitoredPlant, Requirement
from jaxfd.continuous.sampling import as_size, default_key
from jaxfd.continuous.system import Plant
from jaxfd.core.pytrees import derived
from jaxfd.core.status import OnError
from jaxfd.core.types import GivenInputs
from jaxfd.detect.results import FilterState, Trace


class GaussianFilter(Filter):
    """The Kalman filter, with the probability that a requirement has been violated.

    `mean`, `std` and the log-likelihood are exact, and differentiable. P(fault) is the share of
    exact draws of the path that violate the requirement. A hybrid plant gets a Kalman filter for
    each likely history of its modes, so a rare fault is weighed and need not be drawn.

    Args:
        system: a `LinearSystem`, or any plant whose noises are normal, with means that are linear
            in the state. Its guards may not depend on the state. Its signals may be anything.
        requirement: a `Monitor`, a dict of them by name, or None for a plain filter.
        draws: how many paths. The error falls with their square root.
        histories: how many histories of modes. By default 512, or 128 if each needs draws.
        lag: the past steps that each draw keeps at first, in place of choosing. It grows where
            later readings could still change them, which it cannot under a JAX transformation.
        key: the source of its random numbers. Run i of a batch always gets the same ones.
        on_error: what a step that cannot be computed does: "raise", "nan" or "skip".

    Example:
        >>> walk = fd.LinearSystem(A=1, C=1, Q=1, R=0.25, initial=0.0)
        >>> detector = fd.GaussianFilter(walk, fd.Monitor([("ok", "x < 2", "ok")]))
        >>> print(np.round(detector.run([0.0, 0.8, 2.1, 1.0]).p_fault, 1))
        [0.  0.  0.4 0.3]

    Reference:
        Chen and Kumar (2015), equations (5)-(10), with the exact posterior in place of (7)-(9).
    """

    engine: GaussianEngine

    def __init__(
        self,
        system: Plant,
        requirement: Requirement,
        draws: int = DRAWS,
        *,
        histories: int | None = None,
        lag: int | None = None,
        key: jax.Array | None = None,
        on_error: OnError = "raise",
    ) -> None:
        model = MonitoredPlant(system, requirement)
        if cause := obstacle(model):
            raise ValueError(
                f"a GaussianFilter cannot take this plant, since {cause}: use filter_for"
            )
        sizes = (
            as_size("draws", draws, 16),
            None if histories is None else as_size("histories", histories, 1),
            None if lag is None else as_size("lag", lag, 1),
        )
        super().__init__(GaussianEngine(model, default_key(key), *sizes), on_error)

    @property
    def draws(self) -> int:
        """How many paths it draws. That is none if no requirement reads the state."""
        return self.engine.draws if self.engine.watch.reads_state else 0

    @property
    def histories(self) -> int:
        """How many histories of modes it keeps."""
        return self.engine.histories

    @property
    def lag(self) -> int:
        """The past steps that each draw keeps at first."""
        return self.engine.lag

    def forecast(
        self, state: FilterState, us: GivenInputs | None = None, *, steps: int | None = None
    ) -> Trace:
        """As for any detector. With no reading to come, the lag need not grow however far it looks.

        So its last state may be unfit to take one, which that step then reports.
        """
        return Filter.forecast(self._looking_ahead, state, us, steps=steps)

    @derived
    def _looking_ahead(self) -> Self:
        return self._with(engine=self.engine._with(looking_ahead=True))
