"""The driver: logs, batches, live steps, resets, forecasts and likelihoods, for any engine."""

import math
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence

import equinox as eqx
import jax
import numpy as np

from jaxfd.core.arrays import (
    as_numbers,
    default_float,
    in_default_float,
    in_floats,
    on_device,
    on_host,
    repeat_leading,
    reshape_leading,
    transforming,
    violated,
)
from jaxfd.core.packing import packed
from jaxfd.core.pytrees import Frozen, derived, from_named_leaves, named_leaves
from jaxfd.core.status import OnError, check_on_error, raise_first_failure
from jaxfd.core.types import Array, GivenInputs, Inputs, Numbers, PyTree, Readings, Scalar, Shape, T
from jaxfd.detect.engine import Engine
from jaxfd.detect.explanation import Explanation, Story, account_of
from jaxfd.detect.logs import Batch, Model, read_batch, refuse_column
from jaxfd.detect.refining import Attempt, is_content
from jaxfd.detect.results import RECORD, FilterState, Trace, check_record, check_state
from jaxfd.detect.scanning import Scan, start
from jaxfd.detect.smoother import Results, Smoother
from jaxfd.detect.smoothing import Smoothing
from jaxfd.detect.step import Settings, live_step, next_inputs
from jaxfd.detect.timed import Log, Times, take_apart

Thresholds = Scalar | Mapping[str, Scalar]
PackedStep = Callable[[PyTree, PyTree], tuple[FilterState, Trace]]

_live_step = jax.jit(live_step)
_restart = jax.jit(lambda engine, belief, which: engine.restart(belief, which))


class Detector(Frozen):
    """What the filters and the window diagnoser have in common.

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
        with in_floats(engine.precision):
            return reshape_leading(start(self.model, engine, np.arange(1)), (1,), ())

    def step(
        self, state: FilterState, y: Readings, u: GivenInputs | None = None
    ) -> tuple[FilterState, Trace]:
        """Take one reading `y` and its input `u`.

        A reading that cannot be used is skipped, and `status` says why. Nothing is raised for it.
        """
        check_state(state)
        engine = self._engine().resuming(state.belief)
        reading, lead = self.model.read_readings(y, self.on_error == "raise")
        inputs, given = self.model.read_inputs(u)
        if lead or given or state.failure.shape:
            raise ValueError("step takes one state, one reading and one input: for more, use `run`")
        if inputs is None or transforming() or engine.holding(inputs) is engine:
            try:
                new, step = self._step(engine, state, reading, inputs)
            except (TypeError, ValueError):
                self._checked(engine, state, ())  # which names a state that does not fit
                raise
            if transforming() or is_content(engine, new, step) or state.failure:
                return new, step

        # It needs another engine, which is sought as for a log.
        batch = Batch((), *repeat_leading((reading, inputs), (1, 1)), None)
        trace = Scan(
            self.model, Settings(engine, np.True_), batch, RECORD, self._checked(engine, state, ())
        )().trace
        step = trace._replace(state=None, log_likelihood=trace.log_likelihood[None])
        return reshape_leading(trace.state, (1,), ()), reshape_leading(step, (1, 1), ())  # type: ignore[return-value]

    def _step(
        self, engine: Engine[PyTree], state: FilterState, reading: Array, inputs: Inputs | None
    ) -> tuple[FilterState, Trace]:
        with in_floats(engine.precision):
            reading, inputs = in_default_float((reading, inputs))
            if inputs is not None and not transforming() and engine.cache:
                prepared = engine.cache.for_step(next_inputs(state, inputs))
                return self._packed_step(engine, (state, reading, inputs))(
                    prepared, (state, reading, inputs)
                )
            result = _live_step(engine, None, (in_default_float(state), reading, inputs))
        return result if transforming() or engine.precision == default_float() else on_host(result)

    @derived
    def _packed_steps(self) -> dict[Engine[PyTree], PackedStep]:
        return {}

    def _packed_step(self, engine: Engine[PyTree], example: PyTree) -> PackedStep:
        """With all else prepared, a step's time goes on passing arrays. This passes the fewest."""
        if engine not in (known := self._packed_steps):
            fresh = reshape_leading(start(self.model, engine, np.arange(1)), (1,), ())
            known[engine] = packed(live_step, engine, (fresh, *example[1:]))
        return known[engine]

    def reset(
        self, state: FilterState, requirements: Sequence[str] | str | None = None
    ) -> FilterState:
        """Restart the monitor, or only some named ones, and keep the belief about the plant.

        A window diagnoser counts from 0 again. A run that has failed stays failed: start it again
        from `init`.
        """
        check_state(state)
        engine, names = self._engine().resuming(state.belief), self.model.names or ("",)
        chosen = [requirements] if isinstance(requirements, str) else requirements
        if unknown := set(chosen or ()) - set(names):
            raise ValueError(f"{sorted(unknown)} is not among the named requirements")
        shape, runs = state.failure.shape, state.failure.size
        which = np.tile([chosen is None or name in chosen for name in names], (runs, 1))
        with in_floats(engine.precision):
            belief = reshape_leading(on_host(in_default_float(state).belief), shape, (runs,))
            belief = on_host(_restart(engine, belief, which))
        return state._replace(belief=reshape_leading(belief, (runs,), shape))

    def run(
        self,
        observations: Readings | Log,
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
                Or what `read_log` gave, with its inputs.
            us: one input for each step, shared by the runs or given for each.
            lengths: the number of steps in each log, if they are padded to one length. Past its
                end, a log's results stay as they were.
            on_error: the policy for this call, in place of the detector's own.
            rearm: a threshold, or one for each named requirement. A monitor is reset after each
                step at which its P(fault) is above it.
            record: which of "p_location", "p_mode", "mean" and "std" to keep, or an event filter's
                "p_state".
            state: the live state to go on from.
            first_run: the number of the first run, which picks a filter's random numbers.
        """
        policy, record = self._policy(on_error), check_record(record)
        if state is not None:
            check_state(state)
        engine = self._engine()
        engine = self._quickest(engine) if state is None else engine.resuming(state.belief)
        settings = Settings(engine, np.bool_(policy == "skip"), self._thresholds(rearm))
        batch, times = self.read(observations, us, lengths, policy, doubtful=state is None)
        state = None if state is None else self._checked(engine, state, batch.shape)
        best = Scan(self.model, settings, batch, record, state, first_run)()
        assert best.trace.state is not None
        trace = best.trace._replace(state=self._handed_back(best.engine, best.trace.state))
        trace = reshape_leading(trace, (len(batch.readings),), batch.shape)
        self._check(trace.status, batch, policy)
        shown = self._deliver(best, self._present(trace._replace(state=None), policy))
        return shown._replace(state=trace.state, times=times)

    def smooth(
        self,
        observations: Readings | Log,
        us: GivenInputs | None = None,
        *,
        lengths: Numbers | None = None,
        on_error: OnError | None = None,
        record: Sequence[str] = RECORD,
    ) -> Trace:
        """The results of `run`, each given the whole log and not only the readings so far.

        Where a run fails, its steps until then are given the readings until then. The trace has no
        `state`. Its passes are led from the host, so it cannot be used in a JAX transformation.
        """
        policy, record = self._policy(on_error), check_record(record)
        batch, times = self.read(observations, us, lengths, policy)
        best = self._smoothed(batch, policy, record)[1]
        trace = best.trace._replace(state=None, **best.hindsight.results)
        trace = reshape_leading(trace, (len(batch.readings),), batch.shape)
        return self._deliver(best, trace)._replace(times=times)

    def explain(
        self,
        observations: Readings | Log,
        us: GivenInputs | None = None,
        *,
        lengths: Numbers | None = None,
        on_error: OnError | None = None,
    ) -> Explanation:
        """When each requirement was first violated and by what, given the whole log."""
        self.model.check_detects()
        policy, accounts = self._policy(on_error), {}
        batch, times = self.read(observations, us, lengths, policy)
        for index, name in enumerate(self.model.names or (None,)):
            smoother, best = self._smoothed(batch, policy, (), index)
            accounts[name] = account_of(smoother, best, batch.active)
        tell = self._storyteller(batch, best.trace.status)
        return Explanation(accounts, batch.shape, times and times.index, tell)

    def read(
        self,
        observations: Readings | Log,
        us: GivenInputs | None,
        lengths: Numbers | None = None,
        policy: OnError | None = None,
        doubtful: bool = True,
    ) -> tuple[Batch, Times | None]:
        """Logs as engines take them, and their times. If `doubtful`, a column is refused."""
        observations, us, times = take_apart(observations, us, self.model.period)
        batch = read_batch(self.model, observations, us, lengths, self._policy(policy) == "raise")
        if lengths is None and doubtful:
            refuse_column(self.model, batch, us)
        return batch, times if times and len(times.index) == batch.readings.shape[1] else None

    def smoothing(
        self, index: int | None = None, restarts: bool = False
    ) -> tuple[Engine[PyTree], Smoother[PyTree]]:
        """The engine and the smoother for a trace, or for the violations of one requirement."""
        if transforming():
            raise ValueError("smoothing is led from the host: call it outside jit, vmap and grad")
        if (index, restarts) not in (known := self._smoothers):
            known[index, restarts] = self._smoothing(index, restarts)
        return known[index, restarts]

    @derived
    def _smoothers(self) -> dict[object, tuple[Engine[PyTree], Smoother[PyTree]]]:
        return {}

    def _smoothing(
        self, index: int | None, restarts: bool
    ) -> tuple[Engine[PyTree], Smoother[PyTree]]:
        raise ValueError(
            f"a {type(self).__name__} cannot look back over a log: for an event plant, use an "
            "EventFilter"
        )

    def found_again(self, known: Results, batch: Batch) -> tuple[int, "Detector | None"]:
        """For a plant that was lost, the step of a log to start again at, and with what."""
        return 0, self

    def _smoothed(
        self, batch: Batch, policy: OnError, record: Sequence[str], index: int | None = None
    ) -> tuple[Smoother[PyTree], Attempt]:
        engine, smoother = self.smoothing(index)
        if not batch.readings.shape[1]:
            raise ValueError("the log is empty, so there is nothing to look back over")
        settings = Settings(engine, np.bool_(policy == "skip"))
        best = Smoothing(self.model, settings, batch, record, smoother=smoother)()
        self._check(best.trace.status.reshape(*batch.shape, -1), batch, policy)
        return smoother, best

    def _storyteller(self, batch: Batch, status: Array) -> Callable[[int], Story] | None:
        """For an event plant, what gives each run's likeliest events."""
        return None

    def _policy(self, on_error: OnError | None) -> OnError:
        return check_on_error(self.on_error if on_error is None else on_error)

    def _check(self, status: Array, batch: Batch, policy: OnError) -> None:
        if policy == "raise":
            raise_first_failure(status, lambda at: self.model.describe(batch.readings[at]))

    def _quickest(self, engine: Engine[PyTree]) -> Engine[PyTree]:
        """The engine for logs that begin at the start."""
        return engine

    def _handed_back(self, engine: Engine[PyTree], state: FilterState) -> FilterState:
        """The live state that users get, from the last one of an engine's runs."""
        return state

    def _deliver(self, attempt: Attempt, results: T) -> T:
        """Results as users get them."""
        return on_device(results)

    def _present(self, trace: Trace, policy: OnError) -> Trace:
        """A last chance to rearrange a trace, while it is still on the host."""
        return trace

    def likelihood(
        self,
        observations: Readings | Log,
        us: GivenInputs | None = None,
        *,
        lengths: Numbers | None = None,
    ) -> tuple[Array, Array]:
        """The log-likelihood of each run, and each step's status.

        No monitor is run unless the dynamics depend on it. Nothing is raised for a failed step:
        its run's log-likelihood is NaN, unless the detector skips such readings.
        """
        observations, us, _ = take_apart(observations, us, self.model.period)
        return on_device(self._likelihood(observations, us, lengths, self.on_error == "skip"))

    def _likelihood(
        self, observations: Readings, us: GivenInputs | None, lengths: Numbers | None, skip: bool
    ) -> tuple[Array, Array]:
        engine = self._engine(monitored=False)
        batch = read_batch(self._unmonitored_model(), observations, us, lengths)
        if lengths is None:
            refuse_column(self.model, batch, us)
        if (
            transforming()
            and not skip
            and (quick := engine.quick_likelihood(in_default_float(batch)))
        ):
            return reshape_leading(quick, (len(batch.readings),), batch.shape)
        trace = Scan(self.model, Settings(engine, np.bool_(skip)), batch)().trace
        results = trace.log_likelihood, trace.status
        return reshape_leading(results, (len(batch.readings),), batch.shape)

    def _unmonitored_model(self) -> Model:
        return self.model

    def forecast(
        self, state: FilterState, us: GivenInputs | None = None, *, steps: int | None = None
    ) -> Trace:
        """Look ahead from a live state, with planned inputs and no readings.

        `p_fault[n]` is the probability of a violation by n + 1 steps from now, one in the past
        included. Inputs with a leading axis of plans give a forecast for each plan. The trace's
        `time_to_fault` gives the remaining life.
        """
        check_state(state)
        if us is None and steps is None:
            raise ValueError("give the planned inputs `us` or, for a plant with none, `steps`")
        lead = (steps or 0,) if us is None else self.model.read_inputs(us)[1]
        if steps is not None and lead[-1:] != (steps,):
            raise ValueError(f"there are planned inputs of shape {lead} for {steps} steps")
        shape = np.broadcast_shapes(state.failure.shape, lead[:-1])
        nothing = np.full((*shape, *lead[-1:], *self.model.reading_shape), np.nan)
        return self.run(nothing, us, state=state)

    def export_state(self, state: FilterState) -> dict[str, np.ndarray]:
        """The live state of one run as named arrays, as `save_state` writes them."""
        if not isinstance(state, FilterState) or state.failure.shape:
            raise ValueError(
                "this is not a live state of this detector. Pass the state that its `init` or "
                "`step` gave, for a single run"
            )
        engine = self._engine().resuming(state.belief)
        state = self._checked(engine, state, ())
        with in_floats(engine.precision):
            belief = engine.export(in_default_float(state.belief))
        return named_leaves(state._replace(belief=belief))

    def restore_state(self, arrays: dict[str, np.ndarray]) -> FilterState:
        """The state from such arrays. It raises a `KeyError` for one that does not fit."""
        own = {
            name.removeprefix("belief_"): a
            for name, a in arrays.items()
            if name.startswith("belief_")
        }
        state = from_named_leaves(self.init()._replace(belief=None), arrays)
        return state._replace(belief=self._engine().restore(own))

    def _checked(self, engine: Engine[PyTree], state: FilterState, shape: Shape) -> FilterState:
        """A user's state, on the host, with one leading axis of runs or with none."""
        state, own = on_host(state), state.failure.shape
        expected = jax.tree.leaves(start(self.model, engine, np.arange(1)))
        if [x.shape[len(own) :] for x in jax.tree.leaves(state)] != [x.shape[1:] for x in expected]:
            raise ValueError("this state is from another detector. Start from init()")
        if own not in ((), shape):
            raise ValueError(f"the state is for runs of shape {own}, not {shape}")
        return reshape_leading(state, own, (math.prod(shape),)) if own else state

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
        return values
