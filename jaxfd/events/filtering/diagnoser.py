"""The sequential window diagnoser of Lin, Garcia and Yoo, section III-B."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxfd.core.arrays import as_numbers, default_float, digest, is_traced, on_device, transforming
from jaxfd.core.names import as_names
from jaxfd.core.status import (
    OnError,
    Status,
    StepError,
    check_on_error,
    raise_first_failure,
)
from jaxfd.events.automaton import Automaton
from jaxfd.events.filtering import window
from jaxfd.events.filtering.belief import Matrices
from jaxfd.events.filtering.dense import DenseMatrices, dense_matrices
from jaxfd.events.filtering.live import LiveStep
from jaxfd.events.filtering.model import Model, model_of
from jaxfd.events.filtering.precision import needs_float64
from jaxfd.events.filtering.sparse import differentiable, sparse_matrices
from jaxfd.events.filtering.window import CounterState, CounterStep, CounterTrace
from jaxfd.events.logs import Alphabet
from jaxfd.events.sensor import Platform, Sensors


class WindowDiagnoser:
    """Counts the occurrences of special events from what unreliable sensors report.

    Each symbol y updates the belief φ to φ Φ(y), normalised. When the probability that the event
    has happened passes 1 - tolerance, the count rises by one and that probability returns to 0.
    So at most that share of the counts is false, on average.

    Args:
        plant: the automaton. Its probabilities and those of the sensors may be traced.
        sensors: the sensors in use. An event without one is silent. Of a dict, such as a table
            that serves several plants, those on no event of this plant are left out.
        special: the event to count, or a list of events to count separately. With None, the
            diagnoser only gives likelihoods and samples.
        tolerance: α, between 0 and 1: one, a list, or `{special event: α}`.
        on_error: what a symbol that the model rules out does to `run`: "raise", "nan" or "skip".
            An unknown name is refused under "raise", and is otherwise such a symbol.

    Example:
        >>> pump = fd.Automaton([
        ...     ("sound", "hum", "sound", 0.9), ("sound", "leak", "wet", 0.1),
        ...     ("wet", "drip", "sound", 1.0),
        ... ])
        >>> ear = fd.Sensor("ear", ["hum", "drip"], miss=0.05, confuse=0.01)
        >>> counter = fd.WindowDiagnoser(pump, [ear], special="leak", tolerance=0.25)
        >>> counter.run(["hum", "drip", "hum"]).count.tolist()
        [0, 1, 1]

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
        self._tolerance = _tolerances(tolerance, self._names, listed)
        model = self._model(self._names)
        matrices, known = _matrices(model), not is_traced(model, self._tolerance)
        self.matrices = _on_device(differentiable(matrices))
        self._plain = None if self._names else self.matrices
        self._direct: Matrices | None = None
        self._live: LiveStep | None = None
        if self._names and known:
            self._x64 = default_float() == np.float64 or needs_float64(model, matrices)
            with jax.enable_x64(self._x64):
                self._direct = _on_device(matrices)
            if isinstance(self._direct, DenseMatrices) and self._x64:
                self._live = LiveStep(self._direct, self._tolerance)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the plant, the sensors, the special events and the tolerances."""
        names = repr((self.plant.fingerprint, self.symbols, self._names)).encode()
        return digest(names, self.platform.table, self._tolerance, str(default_float()))

    def encode(self, logs: Any) -> jax.Array:
        """Names as indices of `symbols`. No report is -1, which also pads shorter logs."""
        return jax.device_put(self._alphabet.encode(logs))

    def init(self) -> CounterState:
        """The state before any symbol."""
        with self._counting() as shared:
            state = window.init(*shared)
        return state if is_traced(state) else jax.device_get(state)

    def step(self, state: CounterState, symbol: Any) -> tuple[CounterState, CounterStep]:
        """Take one symbol, live. One that the model rules out is skipped, and `status` says so."""
        index = self._alphabet.encode_one(symbol, strict=self.on_error == "raise")
        result = self._live and self._live(state, index)
        if not result:
            self._need_special()
            with self._counting() as shared:
                result = window.skipping_step(*shared, _in_default_float(state), jnp.int32(index))
            result = result if is_traced(result) else jax.device_get(result)
            result = result[0], result[1]._replace(count=window.whole(result[1].count))
        return result

    def reset(self, state: CounterState) -> CounterState:
        """Count from 0 again, and keep the belief about the plant."""
        mass = state.belief.mass * (np.arange(state.belief.mass.shape[-1]) == 0)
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
        self._need_special()
        symbols = self._alphabet.encode(logs, lengths, strict=policy == "raise")
        first = self.init() if state is None else self._own(state, symbols)
        with self._counting() as shared:
            state, (steps, log_likelihood) = window.scan(
                window.batch_step,
                (*shared, np.bool_(policy == "skip")),
                _in_default_float(first),
                symbols,
            )
        if policy == "raise":
            self._raise_first_failure(steps.status, symbols)
        axes = list(range(symbols.ndim))
        p_fault, count = (
            values.transpose(*range(len(axes), values.ndim), *axes) for values in steps[:2]
        )
        count = count if policy == "nan" else window.whole(count)
        results = on_device((p_fault, count, steps.status, window.total(log_likelihood)))
        return CounterTrace(*results, state)  # type: ignore[call-arg]

    def likelihood(self, logs: Any, *, lengths: Any = None) -> tuple[Any, Any]:
        """The log-probability that the sensors' first reports are the log, and a status.

        It is differentiable, and never raises for a log of known symbols: it is -inf where the
        model rules the log out, and NaN where traced numbers are not probabilities.
        """
        symbols = self._alphabet.encode(logs, lengths)
        matrices = self._plain_matrices()
        _, terms = window.scan(
            window.batch_likelihood, matrices, window.start(matrices, 0), symbols
        )
        total, valid = window.total(terms), matrices.valid
        xp = jnp if is_traced(total, valid) else np
        status = xp.where(total == -np.inf, int(Status.IMPOSSIBLE_READING), 0)
        return xp.where(valid, total, np.nan), xp.where(valid, status, int(Status.INVALID_MODEL))

    def sample(self, key: jax.Array, symbols: int) -> jax.Array:
        """Draw a log of so many symbols, as indices, with -1 once the plant is silent for good."""
        return window.sample(self._plain_matrices(), key, symbols)

    def _model(self, special: tuple[str, ...]) -> Model:
        indices = self.plant.event_indices(special, "the special event")
        return model_of(self.plant, self.platform, indices)

    @contextmanager
    def _counting(self) -> Iterator[tuple[Matrices, Any]]:
        """The matrices and tolerances to count with, and JAX set to their float width."""
        direct = None if transforming() else self._direct
        with jax.enable_x64(self._x64) if direct else nullcontext():
            yield direct or self.matrices, self._tolerance.astype(default_float())

    def _plain_matrices(self) -> Matrices:
        """The matrices with no special event, which are all that a likelihood pays for."""
        matrices = self._plain or _on_device(_matrices(self._model(())))
        if not is_traced(matrices):
            self._plain = matrices
        return matrices

    def _need_special(self) -> None:
        if self.special is None:
            raise ValueError("nothing to count: give the diagnoser a special event")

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


def _matrices(model: Model) -> Matrices:
    return dense_matrices(model) or sparse_matrices(model)


def _on_device(matrices: Matrices) -> Matrices:
    """Known numbers are put there once, and not at each call of a function being traced."""
    with nullcontext() if is_traced(matrices) else jax.core.eval_context():
        return jax.device_put(matrices)


def _in_default_float(state: CounterState) -> CounterState:
    """A state may pass between plain calls and transformed ones, whose floats can differ."""
    mass: Any = state.belief.mass
    mass = mass if is_traced(mass) else np.asarray(mass)
    return state._replace(belief=state.belief._replace(mass=mass.astype(default_float())))


def _tolerances(tolerance: Any, special: tuple[str, ...], listed: bool) -> Any:
    """The tolerances in the shape of one step's result: ([special event,] [tolerance])."""
    by_event = isinstance(tolerance, Mapping)
    if by_event and set(tolerance) != set(special):
        raise ValueError(f"give a tolerance for each special event and no other: {special}")
    try:
        rows = [tolerance[name] for name in special] if by_event else [tolerance] * len(special)
        values = as_numbers(rows or [tolerance]).astype(float)
    except (TypeError, ValueError):
        values = np.array([])
    usable = is_traced(values) or ((values > 0) & (values < 1)).all()
    if not (usable and values.size and values.ndim <= 2):
        raise ValueError(f"a tolerance is a number between 0 and 1, or a list, not {tolerance!r}")
    return values if listed else values[0, ...]
