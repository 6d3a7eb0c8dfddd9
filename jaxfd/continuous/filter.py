"""A detector for a continuous plant, on any engine."""

import math
from collections.abc import Sequence
from functools import partial
from typing import ClassVar, Self, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from jaxfd.continuous.exact_readings import refuse_exact_readings
from jaxfd.continuous.fingerprint import fingerprint
from jaxfd.continuous.monitored import MonitoredPlant, Requirement
from jaxfd.continuous.outlook import tails_of
from jaxfd.continuous.reacquiring import started_again
from jaxfd.continuous.rounding import outgrows_float32
from jaxfd.continuous.simulation import simulate_model
from jaxfd.continuous.system import Plant
from jaxfd.core.arrays import default_float, digest, on_device, transforming
from jaxfd.core.pytrees import derived
from jaxfd.core.status import OnError, check_on_error
from jaxfd.core.types import GivenInputs, Inputs, Numbers, PyTree, Readings, T
from jaxfd.detect.driver import Detector
from jaxfd.detect.engine import Belief, Engine, Update
from jaxfd.detect.inputs import usable
from jaxfd.detect.logs import Batch
from jaxfd.detect.refining import Attempt
from jaxfd.detect.results import FilterState
from jaxfd.detect.scanning import Scan
from jaxfd.detect.smoother import Results, Smoother
from jaxfd.detect.step import Settings
from jaxfd.detect.timed import Log

MOST_RECORDED = 2**28
"""The most numbers in a `p_location` that was not asked for."""


class PlantEngine(Engine[Belief]):
    """An engine for a continuous plant with its monitors, which are its `model`.

    Attributes:
        transformed: whether a JAX transformation is at work, which may ask for a gradient.
        wide: whether it works in float64, whatever JAX is set to.
        smooth_outlook: as in `tails_of`.
    """

    model: MonitoredPlant
    transformed: bool = eqx.field(static=True, default=False, kw_only=True)
    wide: bool = eqx.field(static=True, default=False, kw_only=True)
    smooth_outlook: ClassVar[bool] = True

    @property
    def precision(self) -> np.dtype:
        """The floats that it works in, outside a JAX transformation."""
        return np.dtype(float) if self.wide else default_float()

    @derived
    def widened(self) -> Self:  # type: ignore[override]
        """The same in float64."""
        return self._with(wide=True)

    def resuming(self, belief: Belief) -> Self:
        """The widened engine for a belief in float64."""
        wide = any(leaf.dtype == np.float64 for leaf in jax.tree.leaves(belief))
        return (
            self.widened if wide and self.precision != np.float64 and not transforming() else self
        )

    def holding(self, inputs: Inputs) -> Self:
        """The widened engine for inputs that float32 would round, before any can be lost."""
        return (
            self.widened
            if not self.wide and outgrows_float32(inputs) and self.precision != np.float64
            else self
        )

    def tails(
        self, before: FilterState, update: Update[Belief], readings: jax.Array, u: Inputs | None
    ) -> jax.Array:
        """From each run's `Outlook`."""
        if update.outlook is None or u is None or before.time is None:
            return super().tails(before, update, readings, u)
        one = partial(tails_of, self.model.plant, self.smooth_outlook, usable(u))
        return jax.vmap(one)(update.outlook, readings, jnp.asarray(before.time))

    @property
    def hopeless(self) -> bool:
        """Whether it is known before any log that its floats are too coarse."""
        return False

    def differentiable(self) -> Self:
        """The same, knowing that it is `transformed`."""
        return self._with(transformed=True)

    def with_model(self, model: MonitoredPlant) -> Self:
        """The engine for the same model with other parameters."""
        return self._with(model=model)

    def rebuilt(self, model: MonitoredPlant) -> Self:
        """The engine for the same model with another start."""
        return self._with(model=model)

    @property
    def limits(self) -> np.ndarray:
        """A row (low, high) for each state variable, that the user says it stays within."""
        return np.tile([-np.inf, np.inf], (self.model.plant.dimensions, 1))

    def smoothing(self, model: MonitoredPlant) -> tuple[Self, Smoother[PyTree]]:
        """The engine to filter with and its smoother, for the same plant with some monitors."""
        raise ValueError(f"a {type(self).__name__} has no backward step, so it cannot smooth")

    @property
    def settings(self) -> object:
        """What a live state depends on, beside the model. It must have a lasting `repr`."""
        return type(self).__name__, digest(jax.tree.leaves(self._with(model=None)))


class Filter(Detector):
    """The exact recursion behind equations (5)-(10) of Chen and Kumar, whatever holds the belief.

    Each step moves the state by the last input, weights it by the reading, normalises over
    locations and states together, and moves the monitor.

    Attributes:
        reason: why `filter_for` picked it, if it did.
    """

    engine: PlantEngine[PyTree]
    reason: str = eqx.field(static=True, default="", kw_only=True)
    _first_row: int = eqx.field(static=True, default=0, kw_only=True)  # once it is found again
    _precision: np.dtype = eqx.field(static=True)

    def __init__(self, engine: PlantEngine[PyTree], on_error: OnError = "raise") -> None:
        self.engine, self.on_error = engine, check_on_error(on_error)
        self._precision = default_float()
        refuse_exact_readings(engine.model)

    def __repr__(self) -> str:
        return f"<{self.reason}>" if self.reason else super().__repr__()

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

    def refined(
        self,
        observations: Readings | Log,
        us: GivenInputs | None = None,
        *,
        lengths: Numbers | None = None,
    ) -> Self:
        """The same filter, starting from the grid or the lag that these logs turn out to need.

        `run` refines those by itself, but not under a JAX transformation. Call this beforehand,
        on typical logs. It also saves `run` the search at each call.
        """
        if transforming():
            raise ValueError("a filter cannot be refined inside a JAX transformation")
        return self._refined_for(self.read(observations, us, lengths, doubtful=False)[0])

    def _refined_for(self, batch: Batch, monitored: bool = True) -> Self:
        settings = Settings(self._engine(monitored), np.True_)
        return self._with(engine=Scan(self.model, settings, batch, thrifty=False)().engine)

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
        if transforming():
            return engine.differentiable()
        return engine.widened if self._hopeless else engine

    def _smoothing(
        self, index: int | None, restarts: bool
    ) -> tuple[Engine[PyTree], Smoother[PyTree]]:
        engine = cast(PlantEngine[PyTree], self._engine())
        if index is None:
            return engine.smoothing(self.model)
        model = self.model.blaming(index, restarts)
        return engine.smoothing(model._with(first_row=np.array([self._first_row], np.int32)))

    def found_again(self, known: Results, batch: Batch) -> tuple[int, Self | None]:
        """The first step whose reading some state explains, and the filter that starts there."""
        step, plant = started_again(self.system, self.engine.limits, known, batch)
        if plant is None:
            return step, None
        engine = self.engine.rebuilt(self.model._with(plant=plant))
        return step, self._with(engine=engine, _first_row=int(known.get("row", 0)))

    @derived
    def _hopeless(self) -> bool:
        return self.engine.hopeless

    def _recorded(self, record: Sequence[str] | None, batch: Batch) -> Sequence[str]:
        names, size = super()._recorded(record, batch), math.prod(batch.readings.shape[:2])
        if record is None and size * self.model.rows > MOST_RECORDED:
            return [name for name in names if name != "p_location"]
        return names

    def _deliver(self, attempt: Attempt, results: T) -> T:
        """What needed float64 stays in NumPy, where JAX cannot round it."""
        narrow = transforming() or attempt.engine.precision == default_float()
        return on_device(results) if narrow else results

    @derived
    def _unwatched(self) -> PlantEngine[PyTree]:
        return self.engine._with(model=self.model.unwatched())

    def _unmonitored_model(self) -> MonitoredPlant:
        return self._unwatched.model
