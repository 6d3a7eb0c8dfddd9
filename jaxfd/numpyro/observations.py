"""The NumPyro distribution of a detector's logs."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from jaxfd.continuous.logs import as_inputs, as_readings, library
from jaxfd.continuous.simulation import simulate
from jaxfd.core.arrays import is_traced
from jaxfd.detect.driver import Filter
from jaxfd.events.filtering.diagnoser import WindowDiagnoser
from jaxfd.numpyro.failures import report_failures


class Observations(dist.Distribution):
    """The distribution of a plant's readings, or of an event plant's symbols.

    The hidden state is summed out by the detector, so `log_prob` is log p(y_0..y_T | u). One log
    is one event, and logs are the batch. No monitor runs unless the dynamics depend on it.
    A missing reading is NaN, and symbols are the indices that `counter.encode` gives.

    Where the detector fails, `log_prob` and its gradient are NaN, and a `LikelihoodWarning` says
    why, from inside a compiled sampler too, once it is past its warm-up. A symbol log that the
    model rules out gives -inf.

    Args:
        detector: a `GridFilter`, a `ParticleFilter` or a `WindowDiagnoser`, which may be built
            from traced values. Gradients need the grid or the diagnoser.
        us: the inputs, with axes ([runs,] time, one input).
        steps: the length of a log, for `sample`, where the inputs do not give it.
        lengths: each run's length, where they differ. Samples are padded with NaN or -1.
        each: parameters that differ between runs, with the runs as their first axis. `detector`
            is then a function from one run's parameters to its detector.

    >>> import numpyro
    >>> def model(readings=None):
    ...     noise = numpyro.sample("noise", dist.Uniform(0.5, 2.0))
    ...     plant = fd.System(dist.Normal(0, 1), lambda x, u: dist.Normal(x / 2, 1.0),
    ...                       lambda x, u: dist.Normal(x, noise))
    ...     detector = fd.GridFilter(plant, None, bounds=(-9, 9), points=64)
    ...     numpyro.sample("readings", fd.Observations(detector, steps=20), obs=readings)
    >>> numpyro.infer.Predictive(model, num_samples=3)(jax.random.key(0))["readings"].shape
    (3, 20)
    """

    pytree_data_fields = ("inputs", "lengths", "each")
    pytree_aux_fields = ("_kind", "_steps", "_runs")

    def __init__(
        self,
        detector: Any,
        us: Any = None,
        *,
        steps: int | None = None,
        lengths: Any = None,
        each: Any = None,
        validate_args: bool | None = None,
    ):
        self.each = jax.tree.map(jnp.asarray, each)
        runs = {leaf.shape[:1] for leaf in jax.tree.leaves(self.each)}
        if callable(detector) != (len(runs) == 1) or () in runs or len(runs) > 1:
            raise ValueError(
                "give a detector, or a function that builds one together with `each`, whose "
                "arrays all have the runs as their first axis"
            )
        first = detector(jax.tree.map(lambda leaf: leaf[0], self.each)) if runs else detector
        if not isinstance(first, Filter | WindowDiagnoser):
            raise ValueError(
                f"Observations needs a filter or a diagnoser, not {type(first).__name__}"
            )
        self._kind = (_Readings if isinstance(first, Filter) else _Symbols)(first, detector)
        self.inputs: Any
        self.inputs, lead = (None, (steps,)) if us is None else self._kind.inputs(us)
        whole = lead and (
            lead[-1] is None or (isinstance(lead[-1], int | np.integer) and lead[-1] > 0)
        )
        if not whole or steps not in (None, lead[-1]):
            raise ValueError(
                f"inputs with the axes {lead} and steps={steps} give no length of a log"
            )
        self._steps = lead[-1]
        self.lengths: Any = None if lengths is None else library(lengths).asarray(lengths)
        self._runs = _broadcast(lead[:-1], getattr(self.lengths, "shape", ()), *runs)
        # A length of 1 stands for any, as NumPyro only checks that shapes broadcast.
        event = (self._steps or 1, *self._kind.shape)
        super().__init__(self._runs, event, validate_args=validate_args)

    @property
    def support(self) -> dist.constraints.Constraint:  # type: ignore[override]
        """Logs, in which anything may be missing."""
        return _Logs(self.event_dim, isinstance(self._kind, _Symbols))

    def expand(self, batch_shape: Sequence[int]) -> "Observations":
        """The same distribution for a larger batch of logs, as under `plate`."""
        expanded = copy.copy(self)
        expanded._batch_shape = _broadcast(self.batch_shape, tuple(batch_shape))
        return expanded

    def mask(self, mask: Any) -> Any:
        """Leave out whole logs. Single readings are left out by marking them as missing."""
        return self if mask is True else _MaskedLogs(self, mask)

    def _read(self, value: Any) -> tuple[Any, tuple[int, ...]]:
        """The logs as numbers, and the batch that they make with the plates and masks."""
        logs, lead = self._kind.logs(value)
        if not lead or self._steps not in (None, lead[-1]):
            raise ValueError(f"logs with the axes {lead} do not have {self._steps or 'any'} steps")
        runs, steps = _broadcast(lead[:-1], self._runs), lead[-1]
        if steps > 1 and self.batch_shape.count(steps) > runs.count(steps):
            raise ValueError(
                f"a plate or a mask runs over the {steps} steps, which would count the whole log "
                "once for each. A log is one event, so use plates and masks for runs alone, and "
                "mark a missing reading as NaN, or a missing symbol as -1"
            )
        return logs, _broadcast(runs, self.batch_shape)

    def log_prob(self, value: Any, intermediates: Any = None) -> jax.Array:
        """The log-likelihood of each log."""
        logs, batch = self._read(value)
        logs = _flatten(logs, batch, self.event_dim)
        total, status = self._over_runs(self._kind.likelihood, logs, batch)
        report_failures(total, status)
        # As a factor, NaN reaches the gradient too, which stops SVI from going on without data.
        return (total * jnp.where(jnp.isnan(total), jnp.nan, 1)).reshape(batch)

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> jax.Array:
        """Simulate logs."""
        if self._steps is None:
            raise ValueError("to sample logs, give Observations their length as `steps`")
        batch = (*sample_shape, *self.batch_shape)
        keys = jax.random.split(key, math.prod(batch))

        def draw(detector: Any, keys: jax.Array, inputs: Any, lengths: Any) -> jax.Array:
            logs = self._kind.sample(detector, keys, inputs, self._steps)
            if lengths is None:
                return logs
            active = _active(lengths, self._steps, self.event_dim)
            return jnp.where(active, logs, self.support.feasible_like(logs))

        return self._over_runs(draw, keys, batch).reshape(batch + self.event_shape)

    def _over_runs(self, function: Any, values: Any, batch: tuple[int, ...]) -> Any:
        """Call `function(detector, values, inputs, lengths)` on one flat axis of runs."""
        inputs = self.inputs
        lengths = None if self.lengths is None else _flatten(self.lengths, batch, 0)
        own = inputs is not None and len(self._kind.inputs(inputs)[1]) > 1
        if own:
            axes = len(self._kind.inputs(inputs)[1]) - 1
            inputs = jax.tree.map(lambda u: _flatten(u, batch, u.ndim - axes), inputs)
            if lengths is not None:
                inputs = jax.tree.map(lambda u: _fill_padding(u, lengths), inputs)
        if self.each is None:
            return function(self._kind.detector, values, inputs, lengths)

        def one(parameters: Any, value: Any, inputs: Any, length: Any) -> Any:
            value, length = jax.tree.map(lambda leaf: leaf[None], (value, length))
            result = function(self._kind.build(parameters), value, inputs, length)
            return jax.tree.map(lambda leaf: leaf[0], result)

        each = jax.tree.map(lambda leaf: _flatten(leaf, batch, leaf.ndim - 1), self.each)
        return jax.vmap(one, (0, 0, 0 if own else None, 0))(each, values, inputs, lengths)


class _MaskedLogs(dist.MaskedDistribution):
    """It reads and checks the logs first, since NumPyro broadcasts them against the mask."""

    base_dist: Observations

    def expand(self, batch_shape: Sequence[int]) -> "_MaskedLogs":
        return _MaskedLogs(self.base_dist.expand(batch_shape), self._mask)

    def log_prob(self, value: Any, intermediates: Any = None) -> Any:
        return super().log_prob(self.base_dist._read(value)[0])


@dataclass(frozen=True, eq=False)
class _Readings:
    """What is particular to a continuous plant."""

    detector: Any
    build: Any

    @property
    def shape(self) -> tuple[int, ...]:
        return self.detector.system.reading_shape

    def inputs(self, us: Any) -> tuple[Any, tuple]:
        return as_inputs(self.detector.system, us)

    def logs(self, value: Any) -> tuple[Any, tuple]:
        readings, lead = as_readings(self.detector.system, value)
        return readings.reshape(lead + self.shape), lead

    @staticmethod
    def likelihood(detector: Any, logs: Any, inputs: Any, lengths: Any) -> tuple:
        return detector.likelihood(logs, inputs, lengths=lengths)

    @staticmethod
    def sample(detector: Any, keys: jax.Array, inputs: Any, steps: int) -> jax.Array:
        requirement = None if detector.system.after_fault is None else detector.requirement
        runs = simulate(keys[0], detector.system, requirement, inputs, runs=len(keys), steps=steps)
        return runs.observations


@dataclass(frozen=True, eq=False)
class _Symbols:
    """What is particular to an event plant."""

    detector: Any
    build: Any
    shape = ()

    def inputs(self, us: Any) -> tuple[Any, tuple]:
        raise ValueError("an event plant has no inputs. Give a log's length as `steps`")

    def logs(self, value: Any) -> tuple[Any, tuple]:
        symbols = self.detector.encode(value)
        return symbols, symbols.shape

    @staticmethod
    def likelihood(detector: Any, logs: Any, inputs: None, lengths: Any) -> tuple:
        total, status = detector.likelihood(logs, lengths=lengths)
        return total, status[:, None]

    @staticmethod
    def sample(detector: Any, keys: jax.Array, inputs: None, steps: int) -> jax.Array:
        return jax.vmap(lambda key: detector.sample(key, steps))(keys)


class _Logs(dist.constraints.ParameterFreeConstraint):
    """Every log. NumPyro puts `feasible_like` in place of a masked one, so that is an empty log."""

    def __init__(self, event_dim: int, is_discrete: bool):
        self.event_dim, self.is_discrete = event_dim, is_discrete

    def __call__(self, value: Any) -> Any:
        return np.ones(np.shape(value)[: np.ndim(value) - self.event_dim], bool)

    def feasible_like(self, prototype: Any) -> jax.Array:
        return jnp.full(np.shape(prototype), -1 if self.is_discrete else jnp.nan)

    def tree_flatten(self) -> tuple:
        return (), ((), vars(self))


def _broadcast(*shapes: tuple) -> tuple[int, ...]:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise ValueError(
            f"the logs, inputs, lengths and plates differ in their runs: {shapes}"
        ) from None


def _flatten(array: Any, batch: tuple[int, ...], kept: int) -> Any:
    """Broadcast all but the last `kept` axes to the batch, and make them one."""
    xp = jnp if isinstance(array, jax.Array) else np
    tail = array.shape[array.ndim - kept :]
    return xp.broadcast_to(array, batch + tail).reshape(math.prod(batch), *tail)


def _active(lengths: Any, steps: int, axes: int) -> Any:
    return (np.arange(steps) < lengths[:, None]).reshape(-1, steps, *[1] * (axes - 1))


def _fill_padding(inputs: Any, lengths: Any) -> Any:
    """Past a log's end an input may be NaN, which would reach the gradient."""
    xp = jnp if is_traced(inputs, lengths) else np
    return xp.where(_active(lengths, inputs.shape[1], inputs.ndim - 1), inputs, inputs[:, :1])
