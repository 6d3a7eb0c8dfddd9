"""The likelihood of some logs as a function of a plant's `params`."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from jaxfd.continuous.filter import Filter
from jaxfd.continuous.gaussian.filter import GaussianFilter
from jaxfd.continuous.gaussian.matrices import is_normal, obstacle
from jaxfd.continuous.grid.filter import GridFilter
from jaxfd.continuous.grid.refusal import NoGrid
from jaxfd.continuous.levels.filter import LevelFilter
from jaxfd.continuous.levels.system import LevelSystem
from jaxfd.continuous.linear import LinearSystem
from jaxfd.continuous.system import Plant
from jaxfd.core.arrays import in_default_float
from jaxfd.core.pytrees import Structure
from jaxfd.core.status import raise_first_failure
from jaxfd.core.types import Inputs, Numbers, PyTree
from jaxfd.detect.logs import Batch, joined_batches
from jaxfd.detect.timed import Log

FEW = 6
"""For up to so many numbers, a Kalman filter's derivatives are quicker forward than in reverse."""


class Likelihood:
    """It needs float64. The arguments are as for `fit`.

    Attributes:
        one_input: the first in the logs.
    """

    def __init__(self, detector: Filter, logs: PyTree, us: PyTree, lengths: Numbers | None) -> None:
        self._plant, self._filter = detector.system, _smooth_filter(detector)
        self._batch = batch = in_default_float(_as_batch(detector, logs, us, lengths))
        if np.isnan(np.asarray(batch.readings)).all():
            raise ValueError("the logs have no reading to fit to")
        self.one_input = jax.tree.map(lambda u: u[0, 0], batch.inputs)
        self.regrid({})

    def __call__(self, params: dict[str, PyTree]) -> tuple[float, PyTree]:
        """The log-likelihood, and its gradient."""
        known = _Known(self._batch.inputs if isinstance(self._filter, GridFilter) else None)
        arrays = self._batch[1:] if known.inputs is None else self._batch._replace(inputs=None)[1:]
        gradient, value = _with_gradient(params, self._plant, self._filter, known, arrays)
        return float(value), gradient

    def regrid(self, params: dict[str, PyTree]) -> bool:
        """Go over to a grid that serves some values, and say if that is another."""
        if not isinstance(before := self._filter, GridFilter):
            return False
        with suppress(NoGrid):
            self._filter = after = before.with_params(**params)._refined_for(self._batch, False)
            return after.engine.plan != before.engine.plan
        return False

    def explain_failure(self) -> None:
        """Say why there is no likelihood at the start."""
        detector = self._filter or GaussianFilter(self._plant, None)
        raise_first_failure(detector._likelihood_of(self._batch, False)[1], lambda _: "")
        raise ValueError("the likelihood or its gradient is not finite: start from other values")


def _smooth_filter(detector: Filter) -> Filter | None:
    """The quickest with a gradient. None is for the Kalman filter, built only to be compiled."""
    plant = detector.system
    linear = isinstance(detector, GaussianFilter)
    linear |= isinstance(plant, LinearSystem) and is_normal(plant.initial)
    if not plant.switches and (linear or not obstacle(detector.model)):
        return None
    if isinstance(plant, LevelSystem):
        return LevelFilter(plant, None)
    if isinstance(detector, GridFilter):
        return detector._with(engine=detector.engine.widened, _precision=np.dtype(float))
    with suppress(NoGrid):
        if plant.dimensions <= 2:
            return GridFilter(plant, detector.requirement if plant.after_fault else None)
    if isinstance(detector, GaussianFilter):
        return GaussianFilter(plant, None, histories=detector.histories)
    raise ValueError(
        "the likelihood of particles has no usable gradient, and this plant is neither linear nor "
        "small enough for a grid. Fit a simpler model, or compare values with `likelihood`"
    )


@dataclass(frozen=True, eq=False)
class _Known(Structure):
    """Inputs that are compiled in, so that a grid makes the kernel of each only once."""

    inputs: Inputs | None


@partial(jax.jit, static_argnums=3)
def _with_gradient(
    params: PyTree, plant: Plant, detector: Filter | None, known: _Known, arrays: PyTree
) -> tuple[PyTree, jax.Array]:
    batch = Batch(arrays[0].shape[:1], *arrays)
    batch = batch if known.inputs is None else batch._replace(inputs=known.inputs)
    few = detector is None and sum(map(np.size, jax.tree.leaves(params))) <= FEW
    own = detector or GaussianFilter(plant, None)

    def twice(params: PyTree) -> tuple[jax.Array, jax.Array]:
        return (jnp.sum(own.with_params(**params)._likelihood_of(batch, False)[0]),) * 2

    return (jax.jacfwd if few else jax.grad)(twice, has_aux=True)(params)


def _as_batch(detector: Filter, logs: PyTree, us: PyTree, lengths: Numbers | None) -> Batch:
    """One log, a batch of them, or a list of logs of any lengths."""
    model, ranks = detector._unmonitored_model(), len(detector.model.reading_shape)
    listed = isinstance(logs, list | tuple) and len(logs) > 0 and lengths is None
    if not (listed and all(isinstance(own, Log) or np.ndim(own) > ranks for own in logs)):
        return detector._read_unmonitored(logs, us, lengths)
    template = np.ndim(jax.tree.leaves(model.input_template)[0])
    apart = isinstance(us, list | tuple) and len(us) == len(logs)
    apart = apart and all(isinstance(own, Mapping) or np.ndim(own) > template for own in us)
    pairs = zip(logs, us if apart else [us] * len(logs), strict=True)
    return joined_batches([detector._read_unmonitored(*pair, None) for pair in pairs])
