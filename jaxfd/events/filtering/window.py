"""The window diagnoser's steps and scans, in pure JAX, and what they return."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxfd.core.arrays import is_traced, transforming
from jaxfd.core.devices import chunk_size
from jaxfd.core.scan import scan_runs
from jaxfd.core.status import Status, track_failures
from jaxfd.events.filtering import belief as phi
from jaxfd.events.filtering.dense import DenseMatrices
from jaxfd.events.logs import NOTHING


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
        count: the count after each symbol, with the same axes. Past the end of a log it stays as
            it was. These are integers, or floats if traced, under "nan", or once a run is lost.
        status: a `Status` for each ([run,] time).
        log_likelihood: the log-probability of the symbols that were used, for each run.
        state: the state after the last symbol, to go on from.
    """

    p_fault: Any
    count: Any
    status: Any
    log_likelihood: Any
    state: CounterState


def scan(step: Any, shared: Any, state: Any, symbols: Any) -> tuple[Any, Any]:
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


def total(terms: Any) -> Any:
    """The sum over time, in float64 on the host."""
    return terms.sum(-1) if is_traced(terms) else terms.sum(-1, np.float64)


def whole(count: Any) -> Any:
    """Counts as integers, unless they are traced or some are NaN."""
    return count if is_traced(count) or np.isnan(count).any() else count.astype(np.int32)


start = jax.jit(phi.start, static_argnums=1)


@jax.jit
def init(matrices: phi.Matrices, tolerance: jax.Array) -> CounterState:
    """The state before any symbol."""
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
def skipping_step(
    matrices: phi.Matrices, tolerance: jax.Array, state: CounterState, symbol: jax.Array
) -> tuple[CounterState, CounterStep]:
    """One live step, which skips a symbol that the model rules out."""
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


def batch_step(shared: tuple, state: CounterState, _: tuple, symbols: jax.Array) -> tuple:
    """One step of each run. `shared` is the matrices, the tolerances and whether to skip."""
    return _over_runs(partial(_step, *shared), shared[0], state, symbols)


def batch_likelihood(matrices: phi.Matrices, belief: Any, _: tuple, symbols: jax.Array) -> tuple:
    """One step of each run's likelihood, which is -inf for an impossible symbol."""
    return _over_runs(partial(_likelihood_step, matrices), matrices, belief, symbols)


@partial(jax.jit, static_argnums=2)
def sample(matrices: phi.Matrices, key: jax.Array, symbols: int) -> jax.Array:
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
