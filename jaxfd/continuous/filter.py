"""A detector for a continuous plant, on any engine."""

from typing import Self, cast

import equinox as eqx
import jax
import numpy as np

from jaxfd.continuous.fingerprint import fingerprint
from jaxfd.continuous.monitored import MonitoredPlant, Requirement
from jaxfd.continuous.simulation import simulate_model
from jaxfd.continuous.system import Plant
from jaxfd.core.arrays import default_float, digest, transforming
from jaxfd.core.pytrees import derived
from jaxfd.core.status import OnError, check_on_error
from jaxfd.core.types import GivenInputs, Numbers, PyTree
from jaxfd.detect.driver import Detector
from jaxfd.detect.engine import Belief, Engine


class PlantEngine(Engine[Belief]):
    """An engine for a continuous plant with its monitors, which are its `model`.

    Attributes:
        transformed: whether a JAX transformation is at work, which may ask for a gradient.
    """

    model: MonitoredPlant
    transformed: bool = eqx.field(static=True, default=False, kw_only=True)

    def differentiable(self) -> Self:
        """The same, knowing that it is `transformed`."""
        return self._with(transformed=True)

    def with_model(self, model: MonitoredPlant) -> Self:
        """The engine for the same model with other parameters."""
        return self._with(model=model)

    @property
    def settings(self) -> object:
        """What a live state depends on, beside the model. It must have a lasting `repr`."""
        return type(self).__name__, digest(jax.tree.leaves(self._with(model=None)))


class Filter(Detector):
    """The exact recursion behind equations (5)-(10) of Chen and Kumar, whatever holds the belief.

    Each step moves the state by the last input, weights it by the reading, normalises over
    locations and states together, and moves the monitor.
    """

    engine: PlantEngine[PyTree]
    _precision: np.dtype = eqx.field(static=True)

    def __init__(self, engine: PlantEngine[PyTree], on_error: OnError = "raise") -> None:
        self.engine, self.on_error = engine, check_on_error(on_error)
        self._precision = default_float()

    @property
    def model(self) -> MonitoredPlant:
        """The plant with its monitors."""
        return self.engine.model

    @property
    def system(self) -> Plant:
        """The plant."""
        return self.model.plant

    @property
    def requirement(self) -> Requirement:
        """The monitor, or a dict of them by name, or None."""
        return cast(Requirement, self.model.by_name(self.model.monitors))

    @property
    def params(self) -> dict[str, PyTree] | None:
        """The plant's parameters."""
        return self.system.params

    def with_params(self, **values: Numbers) -> Self:
        """The same filter with other values, which may be traced, for some of its plant's `params`.

        Nothing is compiled, unless a grid needs other nodes for them.
        """
        self._engine()
        model = self.model._with(plant=self.system.with_params(**values))
        return self._with(engine=self.engine.with_model(model))

    @derived
    def fingerprint(self) -> str:
        """A hash of the model's behaviour, the requirement and the filter's settings."""
        return fingerprint(self.model, self.engine.settings)

    def sample_logs(self, keys: jax.Array, us: GivenInputs | None, steps: int) -> jax.Array:
        """One log for each key, drawn from the model."""
        return simulate_model(keys[0], self.model.unwatched(), us, len(keys), steps).observations

    def _engine(self, monitored: bool = True) -> Engine[PyTree]:
        if default_float() != self._precision:
            raise ValueError(
                f"this filter was built in {self._precision}: build one for {default_float()}"
            )
        engine = self.engine if monitored else self._unwatched
        return engine.differentiable() if transforming() else engine

    @derived
    def _unwatched(self) -> PlantEngine[PyTree]:
        return self.engine._with(model=self.model.unwatched())

    def _unmonitored_model(self) -> MonitoredPlant:
        return self._unwatched.model
