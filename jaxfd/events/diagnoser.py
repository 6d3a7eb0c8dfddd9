"""The sequential window diagnoser of Lin, Garcia and Yoo, section III-B."""

from collections.abc import Mapping
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxfd.core.arrays import default_float, digest, is_traced, transforming
from jaxfd.core.devices import chunk_size
from jaxfd.core.status import (
    OnError,
    Status,
    StepError,
    check_on_error,
    raise_first_failure,
    track_failures,
)
from jaxfd.core.stepping import scan_runs
from jaxfd.events import belief as phi
from jaxfd.events.automaton import Automaton, as_floats, as_names
from jaxfd.events.dense import DenseMatrices, dense_matrices
from jaxfd.events.logs import NOTHING, Alphabet
from jaxfd.events.model import model_of
from jaxfd.events.sensor import Platform, Sensors
from jaxfd.events.sparse import sparse_matrices


class CounterState(NamedTuple):
    """All that a diagnoser carries from one symbol to the next."""

    belief: phi.Belief
    count: Any
    streak: Any
    failure: Any


class CounterStep(NamedTuple):
    """What a diagnoser makes of one symbol. See `CounterTrace`."""

    p_fault: Any
    count: Any
    status: Any


class CounterTrace(NamedTuple):
    """What a diagnoser makes of a log, or of a batch of logs.

    Attributes:
        p_fault: the probability that the special event has happened since the count last rose,
            before any reset. Its axes are ([special event,] [tolerance,] [run,] time).
        count: the count after each symbol, with the same axes. It is a float, since it is NaN
            once a run has failed. Past the end of a log it stays as it was.
        status: a `Status` for each ([run,] time).
        log_likelihood: the log-probability of the symbols that were used, for each run.
        state: the state after the last symbol, to go on from.
    """

    p_fault: Any
    count: Any
    status: Any
    log_likelihood: Any
    state: CounterState


class WindowDiagnoser:
    """Counts the occurrences of special events from what unreliable sensors report.

    Each symbol y updates the belief φ to φ Φ(y), normalised. When the probability that the event
    has happened passes 1 - tolerance, the count rises by one and that probability returns to 0.
    So at most that share of the counts is false, on average.

    Args:
        plant: the automaton. Its probabilities and those of the sensors may be traced.
        sensors: the sensors in use. An event without one is silent.
        special: the event to count, or a list of events to count separately. With None, the
            diagnoser only gives likelihoods and samples.
        tolerance: α, between 0 and 1: one, a list, or `{special event: α}`.
        on_error: what a symbol that the model rules out does to `run`: "raise", "nan" or "skip".

    Example:
        >>> pump = fd.Automaton([
        ...     ("sound", "hum", "sound", 0.9), ("sound", "leak", "wet", 0.1),
        ...     ("wet", "drip", "sound", 1.0),
        ... ])
        >>> ear = fd.Sensor("ear", ["hum", "drip"], miss=0.05, confuse=0.01)
        >>> counter = fd.WindowDiagnoser(pump, [ear], special="leak", tolerance=0.25)
        >>> counter.run(["hum", "drip", "hum"]).count.tolist()
        [0.0, 1.0, 1.0]

    Reference:
        Lin, Garcia and Yoo (2011), equations (7)-(13).
    """

    def __init__(
        self,
        plant: Automaton,
        sensors: Sensors,
        special: Any = None,
        tolerance: Any = 0.25,
        on_error: OnError = "raise",
    ):
        check_on_error(on_error)
        self.platform = Platform(plant, sensors)
        self.plant, self.sensors, self.on_error = plant, self.platform.sensors, on_error
        self.symbols = self.platform.symbols
        self._alphabet = Alphabet(self.symbols, plant.events)
        self._names = () if special is None else as_names(special)
        if special is not None and not self._names:
            raise ValueError("the list of special events is empty. Name the events to count")
        listed = np.iterable(special) and not isinstance(special, str)
        self.special = self._names if listed else next(iter(self._names), None)
        self.tolerance = tolerance
        self._tolerance = jax.device_put(_tolerances(tolerance, self._names, listed))
        indices = plant.event_indices(self._names, "the special event")
        model = model_of(plant, self.platform, indices if self._names else np.array([-1]))
        self.matrices: phi.Matrices = dense_matrices(model) or sparse_matrices(model)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the plant, the sensors, the special events and the tolerances."""
        names = repr((self.plant.fingerprint, self.symbols, self._names)).encode()
        return digest(names, self.platform.table, self._tolerance)

    def encode(self, logs: Any) -> jax.Array:
        """Names as indices of `symbols`. No report is -1, which also pads shorter logs."""
        return jax.device_put(self._alphabet.encode(logs))

    def init(self) -> CounterState:
        """The state before any symbol."""
        return _init(self.matrices, self._tolerance)

    def step(self, state: CounterState, symbol: Any) -> tuple[CounterState, CounterStep]:
        """Take one symbol, live. One that the model rules out is skipped, and `status` says so."""
        return _live_step(self.matrices, self._tolerance, state, self._alphabet.encode_one(symbol))

    def reset(self, state: CounterState) -> CounterState:
        """Count from 0 again, and keep the belief about the plant."""
        mass = jnp.asarray(state.belief.mass).at[..., 1:].set(0)
        return state._replace(belief=state.belief._replace(mass=mass), count=state.count * 0)

    def run(
        self,
        logs: Any,
        *,
        lengths: Any = None,
        on_error: OnError | None = None,
        state: CounterState | None = None,
    ) -> CounterTrace:
        """Count along a log, or along each of a batch of logs.

        Args:
            logs: symbols, by name or as indices of `symbols`, or a list of such logs of any
                lengths. None, NaN, "" and -1 stand for no report.
            lengths: where each log ends, if not at its last entry.
            on_error: overrides the diagnoser's policy.
            state: where to start, from `init`, `step` or an earlier trace.
        """
        check_on_error(policy := on_error or self.on_error)
        if self.special is None:
            raise ValueError("nothing to count: give the diagnoser a special event")
        symbols = self._alphabet.encode(logs, lengths)
        shared = self.matrices, self._tolerance, np.bool_(policy == "skip")
        first = self.init() if state is None else self._own(state, symbols)
        state, (steps, log_likelihood) = _scan(_batch_step, shared, first, symbols)
        if policy == "raise":
            self._raise_first_failure(steps.status, symbols)
        axes = list(range(symbols.ndim))
        p_fault, count = (
            values.transpose(*range(len(axes), values.ndim), *axes) for values in steps[:2]
        )
        return CounterTrace(p_fault, count, steps.status, _total(log_likelihood), state)

    def likelihood(self, logs: Any, *, lengths: Any = None) -> tuple[Any, Any]:
        """The log-probability that the sensors' first reports are the log, and a status.

        It is differentiable, and never raises for a log of known symbols: it is -inf where the
        model rules the log out, and NaN where traced numbers are not probabilities.
        """
        symbols = self._alphabet.encode(logs, lengths)
        _, terms = _scan(_batch_likelihood, self.matrices, _start(self.matrices, 0), symbols)
        total, valid = _total(terms), self.matrices.valid
        xp = jnp if is_traced(total, valid) else np
        status = xp.where(total == -np.inf, int(Status.IMPOSSIBLE_READING), 0)
        return xp.where(valid, total, np.nan), xp.where(valid, status, int(Status.INVALID_MODEL))

    def sample(self, key: jax.Array, symbols: int) -> jax.Array:
        """Draw a log of so many symbols, as indices, with -1 once the plant is silent for good."""
        return _sample(self.matrices, key, symbols)

    def _own(self, state: CounterState, symbols: Any) -> CounterState:
        batch = np.shape(state.failure)
        shapes = [np.shape(leaf)[len(batch) :] for leaf in jax.tree.leaves(state)]
        expected = [leaf.shape for leaf in jax.tree.leaves(self.init())]
        if shapes != expected or batch not in ((), symbols.shape[:-1]):
            raise ValueError("this state is from another diagnoser or batch. Start from init()")
        return state

    def _raise_first_failure(self, status: Any, symbols: Any) -> None:
        try:
            raise_first_failure(status)
        except StepError as error:
            index = np.atleast_2d(symbols)[error.run or 0, error.step]
            details = [*map(repr, self.symbols), "an event that no sensor in use reports", ""]
            raise StepError(error.status, error.step, error.run, details[index]) from None


def _tolerances(tolerance: Any, special: tuple[str, ...], listed: bool) -> Any:
    """The tolerances in the shape of one step's result: ([special event,] [tolerance])."""
    by_event = isinstance(tolerance, Mapping)
    if by_event and set(tolerance) != set(special):
        raise ValueError(f"give a tolerance for each special event and no other: {special}")
    try:
        rows = [tolerance[name] for name in special] if by_event else [tolerance] * len(special)
        values = as_floats(rows or [tolerance])
    except (TypeError, ValueError):
        values = np.array([])
    usable = is_traced(values) or ((values > 0) & (values < 1)).all()
    if not (usable and values.size and values.ndim <= 2):
        raise ValueError(f"a tolerance is a number between 0 and 1, or a list, not {tolerance!r}")
    return (values if listed else values[0]).astype(default_float())


def _scan(step: Any, shared: Any, state: Any, symbols: Any) -> tuple[Any, Any]:
    """Scan one log or a batch, from one state or one for each log."""
    xp = jnp if transforming() else np
    batch = xp.atleast_2d(symbols)
    belief = state.belief if isinstance(state, CounterState) else state
    if not np.ndim(belief.last):
        state = jax.tree.map(lambda x: xp.broadcast_to(x, (len(batch), *np.shape(x))), state)
    special, slots, columns = belief.mass.shape[-3:]
    chunk = chunk_size(len(batch), 16 * special * slots * (slots + columns))
    block = int(np.clip(2**16 // len(batch), 256, 4096)).bit_length() - 1
    result = scan_runs(step, shared, state, (), batch, chunk=chunk, block=2**block)
    return result if symbols.ndim == 2 else jax.tree.map(lambda leaf: leaf[0], result)


def _total(terms: Any) -> Any:
    return terms.sum(-1) if is_traced(terms) else terms.sum(-1, np.float64)


_start = jax.jit(phi.start, static_argnums=1)


@jax.jit
def _init(matrices: phi.Matrices, tolerance: jax.Array) -> CounterState:
    special = len(matrices.initial()[0])
    belief = phi.start(matrices, tolerance.size // special)
    return CounterState(belief, jnp.zeros(tolerance.shape, jnp.int32), jnp.int32(0), jnp.int32(0))


def _step(
    matrices: phi.Matrices, tolerance: jax.Array, skip: Any, state: CounterState, symbol: jax.Array
) -> tuple[CounterState, tuple[CounterStep, jax.Array]]:
    """Equations (10)-(13) for one symbol, under the failure policy."""
    belief, log_likelihood, possible = phi.update(matrices, state.belief, symbol)
    p_fault = phi.p_fault(belief)
    counted = phi.is_counted(belief, tolerance.reshape(p_fault.shape))
    count = state.count + counted.reshape(tolerance.shape)

    valid = matrices.valid & ((tolerance >= 0) & (tolerance <= 1)).all()
    ended = jnp.where(valid, state.failure, int(Status.INVALID_MODEL))
    status = jnp.where(possible, jnp.int32(0), int(Status.IMPOSSIBLE_READING))
    status, streak, failure = track_failures(status, symbol < 0, state.streak, ended, skip)
    p_fault, shown, log_likelihood = (
        jnp.where(failure != 0, jnp.nan, values.astype(p_fault.dtype))
        for values in (p_fault.reshape(tolerance.shape), count, log_likelihood)
    )
    state = CounterState(phi.reset(belief, counted), count, streak, failure)
    return state, (CounterStep(p_fault, shown, status), log_likelihood)


@jax.jit
def _live_step(
    matrices: phi.Matrices, tolerance: jax.Array, state: CounterState, symbol: jax.Array
) -> tuple[CounterState, CounterStep]:
    state, (step, _) = _step(matrices, tolerance, True, state, symbol)
    return state, step


def _likelihood_step(matrices: phi.Matrices, belief: phi.Belief, symbol: jax.Array) -> tuple:
    belief, log_likelihood, possible = phi.update(matrices, belief, symbol)
    return belief, jnp.where(possible, log_likelihood, -jnp.inf)


def _over_runs(step: Any, matrices: phi.Matrices, state: Any, symbols: jax.Array) -> tuple:
    """Step each run. A gradient keeps only the beliefs, and works the rest out again."""
    step = jax.checkpoint(step, prevent_cse=False)
    if len(symbols) > 1 and isinstance(matrices, DenseMatrices):
        return jax.vmap(step)(state, symbols)
    return lax.map(lambda run: step(*run), (state, symbols))


def _batch_step(shared: tuple, state: CounterState, _: tuple, symbols: jax.Array) -> tuple:
    return _over_runs(partial(_step, *shared), shared[0], state, symbols)


def _batch_likelihood(matrices: phi.Matrices, belief: Any, _: tuple, symbols: jax.Array) -> tuple:
    return _over_runs(partial(_likelihood_step, matrices), matrices, belief, symbols)


@partial(jax.jit, static_argnums=2)
def _sample(matrices: phi.Matrices, key: jax.Array, symbols: int) -> jax.Array:
    """Draw each symbol given those before, so that a long silence takes no longer than a short."""

    def draw(carry: tuple, key: jax.Array) -> tuple:
        belief, ended = carry
        chances = matrices.forecast(phi.slot_probabilities(belief), belief.last)
        never = 1 - chances.sum()
        never = jnp.where(never > 100 * jnp.finfo(never.dtype).eps, never, 0)  # Or it is rounding.
        symbol = jax.random.categorical(key, jnp.log(jnp.append(chances, never)))
        ended = ended | (symbol == len(chances)) | ~matrices.valid
        symbol = jnp.where(ended, NOTHING, symbol).astype(jnp.int32)
        return (phi.update(matrices, belief, symbol)[0], ended), symbol

    first = phi.start(matrices, 0), jnp.bool_(False)
    return lax.scan(draw, first, jax.random.split(key, symbols))[1]
