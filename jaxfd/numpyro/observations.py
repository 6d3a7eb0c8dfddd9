"""The NumPyro distribution of a detector's logs."""

import copy
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from jaxfd.core.arrays import namespace, on_device
from jaxfd.core.types import Array, GivenInputs, Inputs, Numbers, PyTree, Shape, T
from jaxfd.detect.driver import Detector
from jaxfd.detect.logs import NO_REPORT, blank_ends
from jaxfd.numpyro.failures import in_sampler, report_failures


class Observations(dist.Distribution):
    """The distribution of a plant's readings, or of an event plant's symbols.

    The hidden state is summed out by the detector, so `log_prob` is log p(y_0..y_T | u). One log
    is one event, and logs are the batch. No monitor runs unless the dynamics depend on it.
    A missing reading is NaN, and symbols are the indices that `counter.encode` gives.

    Where the detector fails, `log_prob` and its gradient are NaN, and a `LikelihoodWarning` says
    why, from inside a compiled sampler too. A symbol log that the
    model rules out gives -inf.

    Args:
        detector: any detector, which may hold traced values. A `ParticleFilter` has no gradient.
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

    pytree_data_fields = ("detector", "inputs", "lengths", "each")
    pytree_aux_fields = ("_build", "_steps", "_runs", "_sampling")

    def __init__(
        self,
        detector: Detector | Callable[[PyTree], Detector],
        us: GivenInputs | None = None,
        *,
        steps: int | None = None,
        lengths: Numbers | None = None,
        each: PyTree = None,
        validate_args: bool | None = None,
    ):
        self.each = jax.tree.map(jnp.asarray, each)
        runs = {leaf.shape[:1] for leaf in jax.tree.leaves(self.each)}
        if callable(detector) != (len(runs) == 1) or () in runs or len(runs) > 1:
            raise ValueError(
                "give a detector, or a function that builds one together with `each`, whose "
                "arrays all have the runs as their first axis"
            )
        self._build = detector if callable(detector) else None
        if callable(detector):
            detector = detector(jax.tree.map(lambda leaf: leaf[0], self.each))
        if not isinstance(detector, Detector):
            raise ValueError(
                f"Observations needs a filter or a diagnoser, not {type(detector).__name__}"
            )
        self.detector, self._sampling = detector, in_sampler()
        self.inputs: Inputs | None
        self.inputs, lead = (None, (steps,)) if us is None else detector.model.read_inputs(us)
        whole = lead and (
            lead[-1] is None or (isinstance(lead[-1], int | np.integer) and lead[-1] > 0)
        )
        if not whole or steps not in (None, lead[-1]):
            raise ValueError(
                f"inputs with the axes {lead} and steps={steps} give no length of a log"
            )
        self._steps = lead[-1]
        self.lengths = None if lengths is None else namespace(lengths).asarray(lengths)
        self._runs = _broadcast(lead[:-1], getattr(self.lengths, "shape", ()), *runs)
        # A length of 1 stands for any, as NumPyro only checks that shapes broadcast.
        event = (self._steps or 1, *detector.model.reading_shape)
        super().__init__(self._runs, event, validate_args=validate_args)

    @property
    def support(self) -> dist.constraints.Constraint:  # type: ignore[override]
        """Logs, in which anything may be missing."""
        return _Logs(self.event_dim, self.detector.model.input_template is None)

    def expand(self, batch_shape: Sequence[int]) -> "Observations":
        """The same distribution for a larger batch of logs, as under `plate`."""
        expanded = copy.copy(self)
        expanded._batch_shape = _broadcast(self.batch_shape, tuple(batch_shape))
        return expanded

    def mask(self, mask: bool | Array) -> dist.Distribution:
        """Leave out whole logs. Single readings are left out by marking them as missing."""
        return self if mask is True else _MaskedLogs(self, mask)

    def _read(self, value: object) -> tuple[Array, Shape]:
        """The logs as numbers, and the batch that they make with the plates and masks."""
        logs, lead = self.detector.model.read_readings(value)
        if not lead or self._steps not in (None, lead[-1]):
            raise ValueError(f"logs with the axes {lead} do not have {self._steps or 'any'} steps")
        runs, steps = _broadcast(lead[:-1], self._runs), lead[-1]
        if steps > 1 and self.batch_shape.count(steps) > runs.count(steps):
            raise ValueError(
                f"a plate or a mask runs over the {steps} steps, which would count the whole log "
                "once for each. A log is one event, so use plates and masks for runs alone, and "
                "mark a missing reading as NaN, or a missing symbol as -1"
            )
        logs = logs.reshape(lead + self.event_shape[1:])
        # As a JAX array, indices are not taken for symbols that are named like numbers.
        return on_device(logs) if self.support.is_discrete else logs, _broadcast(
            runs, self.batch_shape
        )

    def log_prob(self, value: object, intermediates: None = None) -> jax.Array:
        """The log-likelihood of each log."""
        logs, batch = self._read(value)
        logs = _flatten(logs, batch, self.event_dim)
        total, status = self._over_runs(_likelihood, logs, batch)
        report_failures(total, status.reshape(len(total), -1), self._sampling)
        # As a factor, NaN reaches the gradient too, which stops SVI from going on without data.
        return (jnp.where(jnp.isnan(total), jnp.nan, 1) * total).reshape(batch)

    def sample(self, key: jax.Array, sample_shape: Shape = ()) -> jax.Array:
        """Simulate logs."""
        if (steps := self._steps) is None:
            raise ValueError("to sample logs, give Observations their length as `steps`")
        batch = (*sample_shape, *self.batch_shape)
        keys = jax.random.split(key, math.prod(batch))

        def draw(
            detector: Detector, keys: Array, inputs: Inputs | None, lengths: Array | None
        ) -> jax.Array:
            logs = detector.sample_logs(jnp.asarray(keys), inputs, steps)
            return logs if lengths is None else jnp.asarray(blank_ends(logs, lengths)[0])

        return self._over_runs(draw, keys, batch).reshape(batch + self.event_shape)

    def _over_runs(
        self,
        function: Callable[[Detector, Array, Inputs | None, Array | None], T],
        values: Array,
        batch: Shape,
    ) -> T:
        """Call `function(detector, values, inputs, lengths)` on one flat axis of runs."""
        inputs, build = self.inputs, self._build
        lengths = None if self.lengths is None else _flatten(self.lengths, batch, 0)
        if lengths is None and self._steps == 1:  # The length was stated, so this is no column.
            lengths = np.ones(len(values))
        axes = 0 if inputs is None else len(self.detector.model.read_inputs(inputs)[1]) - 1
        if axes:
            inputs = jax.tree.map(lambda u: _flatten(u, batch, u.ndim - axes), inputs)
            if lengths is not None:
                inputs = jax.tree.map(lambda u: _fill_padding(u, lengths), inputs)
        if build is None:
            return function(self.detector, values, inputs, lengths)

        def one(parameters: PyTree, value: Array, inputs: Inputs | None, length: Array | None) -> T:
            value, length = jax.tree.map(lambda leaf: leaf[None], (value, length))
            result = function(build(parameters), value, inputs, length)
            return jax.tree.map(lambda leaf: leaf[0], result)

        each = jax.tree.map(lambda leaf: _flatten(leaf, batch, leaf.ndim - 1), self.each)
        return jax.vmap(one, (0, 0, 0 if axes else None, 0))(each, values, inputs, lengths)


def _likelihood(
    detector: Detector, logs: Array, inputs: Inputs | None, lengths: Array | None
) -> tuple[Array, Array]:
    return detector.likelihood(logs, inputs, lengths=lengths)


class _MaskedLogs(dist.MaskedDistribution):
    """It reads and checks the logs first, since NumPyro broadcasts them against the mask."""

    base_dist: Observations

    def expand(self, batch_shape: Sequence[int]) -> "_MaskedLogs":
        return _MaskedLogs(self.base_dist.expand(batch_shape), self._mask)

    def log_prob(self, value: object, intermediates: None = None) -> jax.Array:
        return super().log_prob(self.base_dist._read(value)[0])


class _Logs(dist.constraints.ParameterFreeConstraint):
    """Every log. NumPyro puts `feasible_like` in place of a masked one, so that is an empty log."""

    def __init__(self, event_dim: int, is_discrete: bool):
        self.event_dim, self.is_discrete = event_dim, is_discrete

    def __call__(self, value: Array) -> np.ndarray:
        return np.ones(np.shape(value)[: np.ndim(value) - self.event_dim], bool)

    def feasible_like(self, prototype: Array) -> jax.Array:
        return jnp.full(np.shape(prototype), NO_REPORT if self.is_discrete else jnp.nan)

    def tree_flatten(self) -> tuple[tuple[()], PyTree]:
        return (), ((), vars(self))


def _broadcast(*shapes: Shape) -> Shape:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise ValueError(
            f"the logs, inputs, lengths and plates differ in their runs: {shapes}"
        ) from None


def _flatten(array: Array, batch: Shape, kept: int) -> Array:
    """Broadcast all but the last `kept` axes to the batch, and make them one."""
    xp = jnp if isinstance(array, jax.Array) else np
    tail = array.shape[array.ndim - kept :]
    return xp.broadcast_to(array, batch + tail).reshape(math.prod(batch), *tail)


def _fill_padding(inputs: Array, lengths: Array) -> Array:
    """Past a log's end an input may be NaN, which would reach the gradient or fail a sample."""
    active = np.arange(inputs.shape[1]) < lengths[:, None]
    active = active.reshape(active.shape + (1,) * (inputs.ndim - 2))
    return namespace(inputs, lengths).where(active, inputs, inputs[:, :1])
