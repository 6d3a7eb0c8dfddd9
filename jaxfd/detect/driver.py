"""The driver: logs, batches, live steps, resets, forecasts and likelihoods, for any engine."""

import math
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext

import equinox as eqx
import jax
import numpy as np

from jaxfd.core.arrays import (
    as_numbers,
    default_float,
    namespace,
    on_device,
    on_host,
    repeat_leading,
    reshape_leading,
    transforming,
    violated,
)
from jaxfd.core.devices import chunk_size
from jaxfd.core.packing import packed
from jaxfd.core.pytrees import Frozen, derived
from jaxfd.core.scan import scan_runs
from jaxfd.core.status import OnError, check_on_error, raise_first_failure
from jaxfd.core.types import Array, GivenInputs, Numbers, PyTree, Readings, Scalar, Shape
from jaxfd.detect.engine import Engine
from jaxfd.detect.inputs import along_log
from jaxfd.detect.logs import Batch, Model, first_if_equal, read_batch, refuse_column
from jaxfd.detect.results import RECORD, FilterState, Trace
from jaxfd.detect.step import Moment, Settings, Step, live_step, next_inputs

Thresholds = Scalar | Mapping[str, Scalar]

_live_step = jax.jit(live_step)
_restart = jax.jit(lambda engine, belief, which: engine.restart(belief, which))


class Detector(Frozen):
    """What `GridFilter`, `ParticleFilter` and `WindowDiagnoser` have in common.

    A detector is a frozen pytree, so it can be an argument of `jit`, `vmap` and `grad`.

    Attributes:
        on_error: what a step that cannot be computed does: "raise", "nan" or "skip".
    """

    on_error: OnError = eqx.field(static=True)

    @property
    @abstractmethod
    def model(self) -> Model:
        """The plant and its requirements, as far as reading their logs needs them."""

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """A hash of all that a live state depends on. A saved state opens only under the same."""

    @abstractmethod
    def _engine(self, monitored: bool = True) -> Engine[PyTree]:
        """The engine to use now. One that is not `monitored` need only give likelihoods."""

    @abstractmethod
    def sample_logs(self, keys: jax.Array, us: GivenInputs | None, steps: int) -> jax.Array:
        """One log for each key, drawn from the model."""

    def __repr__(self) -> str:
        return f"<{type(self).__name__}, on_error={self.on_error!r}>"

    def init(self) -> FilterState:
        """The live state before the first reading."""
        engine = self._engine()
        with _precision_of(engine):
            return reshape_leading(self._start(engine, np.arange(1)), (1,), ())

    def step(
        self, state: FilterState, y: Readings, u: GivenInputs | None = None
    ) -> tuple[FilterState, Trace]:
        """Take one reading `y` and its input `u`.

        A reading that cannot be used is skipped, and `status` says why. Nothing is raised for it.
        """
        engine = self._engine()
        reading, lead = self.model.read_readings(y, self.on_error == "raise")
        inputs, given = self.model.read_inputs(u)
        if lead or given or state.failure.shape:
            raise ValueError("step takes one state, one reading and one input: for more, use `run`")
        try:
            if inputs is not None and not transforming() and engine.cache:
                prepared = engine.cache.for_step(next_inputs(state, inputs))
                return self._packed_step(prepared, (state, reading, inputs))
            with _precision_of(engine):
                return _live_step(engine, None, (_in_default_float(state), reading, inputs))
        except (TypeError, ValueError):
            self._resume(engine, state, ())  # which names a state that does not fit
            raise

    @derived
    def _packed_step(self) -> Callable[[PyTree, PyTree], tuple[FilterState, Trace]]:
        """With all else prepared, a step's time goes on passing arrays. This passes the fewest."""
        reading, _ = self.model.read_readings(np.zeros(self.model.reading_shape))
        return packed(live_step, self._engine(), (self.init(), reading, self.model.input_template))

    def reset(
        self, state: FilterState, requirements: Sequence[str] | str | None = None
    ) -> FilterState:
        """Restart the monitor, or only some named ones, and keep the belief about the plant.

        A window diagnoser counts from 0 again. A run that has failed stays failed: start it again
        from `init`.
        """
        engine, names = self._engine(), self.model.names or ("",)
        chosen = [requirements] if isinstance(requirements, str) else requirements
        if unknown := set(chosen or ()) - set(names):
            raise ValueError(f"{sorted(unknown)} is not among the named requirements")
        shape, runs = state.failure.shape, state.failure.size
        which = np.tile([chosen is None or name in chosen for name in names], (runs, 1))
        with _precision_of(engine):
            belief = reshape_leading(on_host(_in_default_float(state).belief), shape, (runs,))
            belief = on_host(_restart(engine, belief, which))
        return state._replace(belief=reshape_leading(belief, (runs,), shape))

    def run(
        self,
        observations: Readings,
        us: GivenInputs | None = None,
        *,
        lengths: Numbers | None = None,
        on_error: OnError | None = None,
        rearm: Thresholds | None = None,
        record: Sequence[str] = RECORD,
        state: FilterState | None = None,
        first_run: int = 0,
    ) -> Trace:
        """Filter a log, or a batch of them.

        Args:
            observations: the readings, with axes ([runs,] time, one reading). NaN is missing.
            us: one input for each step, shared by the runs or given for each.
            lengths: the number of steps in each log, if they are padded to one length. Past its
                end, a log's results stay as they were.
            on_error: the policy for this call, in place of the detector's own.
            rearm: a threshold, or one for each named requirement. A monitor is reset after each
                step at which its P(fault) is above it.
            record: which of "p_location", "p_mode", "mean" and "std" to keep.
            state: the live state to go on from.
            first_run: the number of the first run, which picks a particle filter's random numbers.
        """
        policy = check_on_error(self.on_error if on_error is None else on_error)
        if unknown := set(record) - set(RECORD):
            raise ValueError(f"`record` takes some of {RECORD}, not {sorted(unknown)}")
        settings = Settings(self._engine(), np.bool_(policy == "skip"), self._thresholds(rearm))
        batch = read_batch(self.model, observations, us, lengths, strict=policy == "raise")
        if lengths is None and state is None:
            refuse_column(self.model, batch, us)
        trace = self._scan(settings, batch, record, state, first_run)
        if policy == "raise":
            raise_first_failure(trace.status, lambda at: self.model.describe(batch.readings[at]))
        shown = on_device(self._present(trace._replace(state=None), policy))
        return shown._replace(state=trace.state)

    def _present(self, trace: Trace, policy: OnError) -> Trace:
        """A last chance to rearrange a trace, while it is still on the host."""
        return trace

    def likelihood(
        self,
        observations: Readings,
        us: GivenInputs | None = None,
        *,
        lengths: Numbers | None = None,
    ) -> tuple[Array, Array]:
        """The log-likelihood of each run, and each step's status.

        No monitor is run unless the dynamics depend on it. Nothing is raised for a failed step:
        its run's log-likelihood is NaN, unless the detector skips such readings.
        """
        return on_device(self._likelihood(observations, us, lengths, self.on_error == "skip"))

    def _likelihood(
        self, observations: Readings, us: GivenInputs | None, lengths: Numbers | None, skip: bool
    ) -> tuple[Array, Array]:
        engine = self._engine(monitored=False)
        batch = read_batch(self._unmonitored_model(), observations, us, lengths)
        if lengths is None:
            refuse_column(self.model, batch, us)
        if transforming() and not skip and (quick := engine.quick_likelihood(batch)):
            return reshape_leading(quick, (len(batch.readings),), batch.shape)
        trace = self._scan(Settings(engine, np.bool_(skip)), batch, record=())
        return trace.log_likelihood, trace.status

    def _unmonitored_model(self) -> Model:
        return self.model

    def forecast(
        self, state: FilterState, us: GivenInputs | None = None, *, steps: int | None = None
    ) -> Trace:
        """Look ahead from a live state, with planned inputs and no readings.

        `p_fault[n]` is the probability of a violation by n + 1 steps from now, one in the past
        included. Inputs with a leading axis of plans give a forecast for each plan.
        """
        if self.model.input_template is None:
            raise ValueError("this detector moves on only by reports, so it cannot look ahead")
        if us is None and steps is None:
            raise ValueError("give the planned inputs `us` or, for a plant with none, `steps`")
        lead = (steps or 0,) if us is None else self.model.read_inputs(us)[1]
        if steps is not None and lead[-1:] != (steps,):
            raise ValueError(f"there are planned inputs of shape {lead} for {steps} steps")
        shape = np.broadcast_shapes(state.failure.shape, lead[:-1])
        nothing = np.full((*shape, *lead[-1:], *self.model.reading_shape), np.nan)
        return self.run(nothing, us, state=state)

    def _start(self, engine: Engine[PyTree], runs: np.ndarray) -> FilterState:
        zeros, inputs = np.zeros(len(runs), np.int32), self.model.input_template
        time = None if inputs is None else zeros
        belief = on_host(engine.start(runs))
        return FilterState(belief, repeat_leading(inputs, runs.shape), time, zeros, zeros)

    def _resume(self, engine: Engine[PyTree], state: FilterState, shape: Shape) -> FilterState:
        """A user's state, checked, and with one leading axis of runs."""
        state, runs = on_host(_in_default_float(state)), math.prod(shape)
        own = state.failure.shape
        expected = jax.tree.leaves(self._start(engine, np.arange(1)))
        if [x.shape[len(own) :] for x in jax.tree.leaves(state)] != [x.shape[1:] for x in expected]:
            raise ValueError("this state is from another detector. Start from init()")
        if own not in ((), shape):
            raise ValueError(f"the state is for runs of shape {own}, not {shape}")
        return reshape_leading(state, own, (runs,)) if own else repeat_leading(state, (runs,))

    def _scan(
        self,
        settings: Settings,
        batch: Batch,
        record: Sequence[str],
        state: FilterState | None = None,
        first_run: int = 0,
    ) -> Trace:
        """Step through a batch, on all devices."""
        engine, runs = settings.engine, len(batch.readings)
        with _precision_of(engine):
            if state is None:
                start = self._start(engine, first_run + np.arange(runs))
            else:
                start = self._resume(engine, state, batch.shape)
            moments, shared = Moment(None), True
            if batch.inputs is not None:
                before = start if state is None or state.failure.shape else _alone(state)
                previous, time = first_if_equal((before.input, before.time))
                assert previous is not None and time is not None
                inputs = along_log(batch.inputs, previous, time)
                prepared, index = (engine.cache and engine.cache.for_log(inputs)) or (None, None)
                settings = settings._replace(prepared=prepared)
                moments, shared = Moment(inputs, index), len(inputs.phase) == 1
            batching = engine.batching(runs, shared)
            kept = tuple(name for name in RECORD if name in record)
            end, trace = scan_runs(
                Step(kept, self.model.names, batching.vectorise, transforming()),
                settings,
                start,
                reshape_leading(moments, (1,), ()) if shared else None,
                (batch.readings, batch.active, None if shared else moments),
                chunk=chunk_size(runs, batching.bytes_per_run),
                block=batching.steps,
            )
        return reshape_leading(_finish(trace, batch.active, end), (runs,), batch.shape)

    def _thresholds(self, rearm: Thresholds | None) -> Array | None:
        if rearm is None:
            return None
        names = self.model.names or ("",)
        if isinstance(rearm, Mapping) and set(rearm) != set(names):
            raise ValueError(f"`rearm` must be one threshold, or one for each of {names}")
        values = as_numbers(
            [rearm[name] if isinstance(rearm, Mapping) else rearm for name in names]
        )
        if values.ndim > 1 or violated((values > 0) & (values < 1)):
            raise ValueError(f"`rearm` is the alarm's threshold, between 0 and 1, not {rearm}")
        return values.astype(default_float())


def _precision_of(engine: Engine[PyTree]) -> AbstractContextManager[object]:
    """JAX set to the engine's floats. A user's transformation leaves no choice."""
    return nullcontext() if transforming() else jax.enable_x64(engine.precision == np.float64)


def _in_default_float(state: FilterState) -> FilterState:
    """A state may pass between plain calls and transformed ones, whose floats can differ."""

    def convert(leaf: Array) -> Array:
        other = leaf.dtype.kind == "f" and leaf.dtype != default_float()
        return on_host(leaf).astype(default_float()) if other else leaf

    return jax.tree.map(convert, state)


def _alone(state: FilterState) -> FilterState:
    return repeat_leading(on_host(state._replace(belief=None)), (1,))


def _finish(trace: Trace, active: Array | None, end: FilterState) -> Trace:
    """Sum the log-likelihood, and hold each log's last results past its end."""
    xp, terms = namespace(trace, active), trace.log_likelihood
    if active is not None:
        terms = xp.where(active, terms, 0)
        last = xp.maximum(xp.cumsum(active, 1) - 1, 0)
        held = jax.tree.map(lambda leaf: leaf[np.arange(len(last))[:, None], last], trace)
        trace = held._replace(status=xp.where(active, trace.status, 0))
    return trace._replace(log_likelihood=terms.sum(1, dtype=float), state=end)
