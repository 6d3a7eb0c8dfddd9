"""What the grid and the particle filter share: logs, live steps, failures and the alarm's reset."""

import copy
import math
import weakref
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxfd.continuous import logs
from jaxfd.continuous.fingerprint import fingerprint
from jaxfd.continuous.logs import reshape_leading
from jaxfd.continuous.monitored import MonitoredPlant, Requirement
from jaxfd.continuous.system import Plant
from jaxfd.core.arrays import default_float, full_precision, is_traced, on_device, transforming
from jaxfd.core.devices import chunk_size
from jaxfd.core.packing import packed
from jaxfd.core.scan import scan_runs
from jaxfd.core.status import OnError, check_on_error, raise_first_failure
from jaxfd.detect.inputs import StepInputs, cues
from jaxfd.detect.results import FilterState, Trace, Update
from jaxfd.detect.step import RECORD, Step


class Filter(ABC):
    """The exact recursion behind equations (5)-(10), whatever holds the belief.

    Each step moves the state by the last input, weights it by the reading, normalises over
    locations and states together, and moves the monitor.
    """

    def __init__(self, system: Plant, requirement: Requirement, on_error: OnError) -> None:
        check_on_error(on_error)
        self.system, self.requirement, self.on_error = system, requirement, on_error
        self._monitored, self._float = MonitoredPlant(system, requirement), default_float()

    def _check_precision(self) -> None:
        if default_float() != self._float:
            raise ValueError(
                f"this filter was built in {self._float}: build one for {default_float()}"
            )

    @abstractmethod
    def _start(self, runs: np.ndarray) -> Any:
        """The belief before the first step, for the runs with these numbers."""

    @abstractmethod
    def _update(self, table: Any, belief: Any, readings: jax.Array, differentiable: bool) -> Update:
        """One step for runs that share their inputs."""

    @abstractmethod
    def _restart(self, belief: Any, which: jax.Array) -> Any:
        """Send some monitors, of shape (runs, requirements), back to their initial location."""

    @abstractmethod
    def _bytes_per_run(self, shared_inputs: bool) -> float:
        """The working memory of one run in a chunk."""

    @abstractmethod
    def _settings(self) -> Any:
        """What a live state depends on, beside the model and the requirement."""

    def _table(self, cue: StepInputs) -> Any:
        """Whatever a step needs that does not depend on the readings."""
        return cue

    def _tabulate(self, cue: StepInputs) -> tuple[Any, np.ndarray] | None:
        """The tables of the distinct cues and each step's index among them, if that saves work."""
        return None

    def _kept_table(self, cue: StepInputs) -> Any:
        """The table of a cue that is not traced, if keeping it saves work."""
        return None

    def _abandon(self, belief: Any, failed: jax.Array) -> Any:
        """The belief, changed for the runs that have failed if that saves work on them."""
        return belief

    def _map_runs(self, function: Any, *batched: Any) -> Any:
        return jax.vmap(function)(*batched)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the model's behaviour, the requirement and the filter's settings."""
        return fingerprint(self._monitored, self._settings())

    def init(self) -> FilterState:
        """The live state before the first reading."""
        return on_device(reshape_leading(self._initial(np.arange(1)), (1,), ()))

    def _initial(self, runs: np.ndarray) -> FilterState:
        self._check_precision()
        counts: list[Any] = [np.zeros(len(runs), np.int32)] * 3
        return FilterState(self._start(runs), logs.no_inputs(self.system, runs.shape), *counts)

    def step(self, state: FilterState, y: Any, u: Any = None) -> tuple[FilterState, Trace]:
        """Take one reading `y` and its input `u`.

        A reading that cannot be used is skipped, and `status` says why. Nothing is raised for it.
        """
        self._check_precision()
        reading, lead = logs.as_readings(self.system, y)
        if u is None:
            self._monitored.check_no_inputs()
        u, given = (self.system.input_template, ()) if u is None else logs.as_inputs(self.system, u)
        if lead or given or state.time.shape:
            raise ValueError("step takes one state, one reading and one input: for more, use `run`")
        if transforming():
            return self._step(None, state, reading, u, True)
        table = self._kept_table(StepInputs(state.input, u, np.int32(min(int(state.time), 2))))
        if table is None:
            return self._compiled_step(None, state, reading, u)
        return self._packed_step(table, (state, reading, u))

    @full_precision
    def _step(
        self, table: Any, state: FilterState, reading: Any, u: Any, differentiable: bool = False
    ) -> Any:
        if table is None:
            table = self._table(StepInputs(state.input, u, jnp.minimum(state.time, 2)))
        state, reading = jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], (state, reading))
        result = Step(weakref.ref(self), RECORD, differentiable).advance(
            table, True, None, state, reading, u
        )
        return jax.tree.map(lambda leaf: leaf[0], result)

    @cached_property
    def _compiled_step(self) -> Any:
        return jax.jit(self._step)

    @cached_property
    def _packed_step(self) -> Any:
        u, (reading, _) = (
            self.system.input_template,
            logs.as_readings(self.system, np.zeros(self.system.reading_shape)),
        )
        table = self._kept_table(StepInputs(u, u, np.int32(0)))
        return packed(
            lambda table, rest: self._step(table, *rest), table, (self.init(), reading, u)
        )

    @cached_property
    def _compiled_restart(self) -> Any:
        return jax.jit(self._restart)

    def reset(
        self, state: FilterState, requirements: Sequence[str] | str | None = None
    ) -> FilterState:
        """Restart the monitor, or only some named ones, and keep the belief about the plant.

        A run that has failed stays failed: start it again from `init`.
        """
        names = self._monitored.names or ("",)
        chosen = [requirements] if isinstance(requirements, str) else requirements
        if unknown := set(chosen or ()) - set(names):
            raise ValueError(f"{sorted(unknown)} is not among the named requirements")
        batch = state.time.shape
        which = np.tile([chosen is None or name in chosen for name in names], (math.prod(batch), 1))
        belief = self._compiled_restart(
            reshape_leading(_on_host(state.belief), batch, (len(which),)), which
        )
        return state._replace(belief=reshape_leading(_on_host(belief), (len(which),), batch))

    def run(
        self,
        observations: Any,
        us: Any = None,
        *,
        lengths: Any = None,
        on_error: OnError | None = None,
        rearm: Any = None,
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
            on_error: the policy for this call, in place of the filter's own.
            rearm: a threshold, or one for each named requirement. A monitor is reset after each
                step at which its P(fault) is above it.
            record: which of "p_location", "p_mode", "mean" and "std" to keep.
            state: the live state to go on from.
            first_run: the number of the first run, which picks a particle filter's random numbers.
        """
        on_error = self.on_error if on_error is None else on_error
        check_on_error(on_error)
        if unknown := set(record) - set(RECORD):
            raise ValueError(f"`record` takes some of {RECORD}, not {sorted(unknown)}")
        log = self._read(observations, us, lengths)
        return self._run(log, on_error, record, rearm, state, first_run)

    def _read(self, observations: Any, us: Any, lengths: Any) -> logs.Batch:
        self._check_precision()
        if us is None:
            self._monitored.check_no_inputs()
        return logs.read_log(self.system, observations, us, lengths)

    def _run(
        self,
        log: logs.Batch,
        on_error: OnError,
        record: Sequence[str],
        rearm: Any = None,
        state: FilterState | None = None,
        first_run: int = 0,
    ) -> Trace:
        runs = len(log.readings)
        if state is None:
            start = self._initial(first_run + np.arange(runs))
        else:
            start = _batched(state, log.batch)
        distinct = runs if state is not None and state.time.shape else 1
        before = jax.tree.map(lambda leaf: leaf[:distinct], (start.input, start.time))
        cue = cues(log.inputs, *before)
        tables, index = self._tabulate(cue) or (None, None)

        series, shared_inputs = (cue, index), len(cue.phase) == 1
        end, trace = scan_runs(
            Step(
                weakref.ref(self), tuple(name for name in RECORD if name in record), transforming()
            ),
            (tables, np.bool_(on_error == "skip"), self._thresholds(rearm)),
            start,
            jax.tree.map(lambda leaf: leaf[0], series) if shared_inputs else None,
            (log.readings, log.active, None if shared_inputs else series),
            chunk=chunk_size(runs, self._bytes_per_run(shared_inputs)),
        )
        trace = _finish(trace, log.active)._replace(state=end)
        trace = on_device(reshape_leading(trace, (runs,), log.batch))
        if on_error == "raise" and not transforming():
            status = np.asarray(trace.status)
            raise_first_failure(status.reshape(runs, -1) if log.batch and status.size else status)
        return trace

    def _thresholds(self, rearm: Any) -> Any:
        if rearm is None:
            return None
        names = self._monitored.names or ("",)
        if isinstance(rearm, Mapping) and set(rearm) != set(names):
            raise ValueError(f"`rearm` must be one threshold, or one for each of {names}")
        values = [rearm[name] if isinstance(rearm, Mapping) else rearm for name in names]
        if not is_traced(values) and not all(np.ndim(v) == 0 and 0 < v < 1 for v in values):
            raise ValueError(f"`rearm` is the alarm's threshold, between 0 and 1, not {rearm}")
        return logs.library(values).asarray(values, default_float())

    def likelihood(
        self, observations: Any, us: Any = None, *, lengths: Any = None
    ) -> tuple[jax.Array, jax.Array]:
        """The log-likelihood of each run, and each step's status.

        No monitor is run unless the dynamics depend on it. Nothing is raised for a failed step:
        its run's log-likelihood is NaN, unless the filter skips such readings.
        """
        plain = self._unmonitored
        log = plain._read(observations, us, lengths)
        if transforming() and (quick := plain._likelihood(log)):
            return reshape_leading(quick, (len(log.readings),), log.batch)
        trace = plain._run(log, "skip" if self.on_error == "skip" else "nan", record=())
        return trace.log_likelihood, trace.status

    def _likelihood(self, log: logs.Batch) -> tuple[jax.Array, jax.Array] | None:
        """The same under a transformation, where there is a quicker way to it."""
        return None

    @cached_property
    def _unmonitored(self) -> Self:
        if self.system.after_fault is not None:
            return self
        plain = copy.copy(self)
        for name in list(vars(plain)):
            if isinstance(getattr(type(self), name, None), cached_property):
                delattr(plain, name)
        plain._monitored = MonitoredPlant(self.system, None, faults=False)
        return plain

    def forecast(self, state: FilterState, us: Any = None, *, steps: int | None = None) -> Trace:
        """Look ahead from a live state, with planned inputs and no readings.

        `p_fault[n]` is the probability of a violation by n + 1 steps from now, one in the past
        included. Inputs with a leading axis of plans give a forecast for each plan.
        """
        if us is None and steps is None:
            raise ValueError("give the planned inputs `us` or, for a plant with none, `steps`")
        lead = (steps,) if us is None else logs.as_inputs(self.system, us)[1]
        if steps is not None and lead[-1:] != (steps,):
            raise ValueError(f"there are planned inputs of shape {lead} for {steps} steps")
        batch = np.broadcast_shapes(state.time.shape, lead[:-1])  # type: ignore[arg-type]
        nothing = np.full((*batch, *lead[-1:], *self.system.reading_shape), np.nan)
        return self.run(nothing, us, state=state)


def _on_host(tree: Any) -> Any:
    return tree if is_traced(tree) else jax.tree.map(np.asarray, tree)


def _batched(state: FilterState, batch: tuple[int, ...]) -> FilterState:
    """A state with one leading axis of runs."""
    state, runs = _on_host(state), math.prod(batch)
    if state.time.shape == ():
        return jax.tree.map(lambda x: logs.library(x).broadcast_to(x, (runs, *x.shape)), state)
    if state.time.shape != batch:
        raise ValueError(f"the state is for runs of shape {state.time.shape}, not {batch}")
    return reshape_leading(state, batch, (runs,))


def _finish(trace: Trace, active: Any) -> Trace:
    """Sum the log-likelihood, and hold each log's last results past its end."""
    xp, terms = logs.library(trace, active), trace.log_likelihood
    if active is not None:
        terms = xp.where(active, terms, 0)
        last = xp.maximum(xp.cumsum(active, 1) - 1, 0)
        held = jax.tree.map(lambda leaf: leaf[np.arange(len(last))[:, None], last], trace)
        trace = held._replace(status=xp.where(active, trace.status, 0))
    return trace._replace(log_likelihood=terms.sum(1, dtype=float).astype(terms.dtype))
