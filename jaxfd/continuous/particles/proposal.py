"""Drawing each particle's next state again and again, until the draws can explain a reading."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxfd.core.types import PyTree, T

MAX_ROUNDS = 256
"""The most draws from each particle in one step."""

_GOLDEN = np.uint32(2654435769)  # 2³² over the golden ratio, whose multiples spread evenly


class Draws(NamedTuple):
    """What is kept of all the rounds so far. None of it has a derivative.

    Attributes:
        rounds: their number.
        first: each particle's first draw, which owes nothing to the reading.
        kept: one draw of each particle, chosen in proportion to its likelihood.
        log_kept: the log of that likelihood.
        log_sum: the log of the sum of each particle's likelihoods.
        log_squares: the log of the sum of the squared weights of all draws.
        effective: the effective number of all draws.
        valid: whether the model was valid at all of them.
    """

    rounds: jax.Array
    first: PyTree
    kept: PyTree
    log_kept: jax.Array
    log_sum: jax.Array
    log_squares: jax.Array
    effective: jax.Array
    valid: jax.Array

    @property
    def log_correction(self) -> jax.Array:
        """What makes up, in a particle's weight, for having favoured its likelier draws."""
        correction = self.log_sum - jnp.log(self.rounds) - self.log_kept
        return jnp.where(jnp.isfinite(self.log_kept), correction, 0.0)


def propose(
    key: jax.Array,
    draw: Callable[[jax.Array], tuple[PyTree, jax.Array, jax.Array]],
    log_weights: jax.Array,
    least: float,
    wanted: float,
) -> Draws:
    """Draw in rounds, which tends to the optimal proposal and needs no transition density.

    Args:
        key: for all the rounds.
        draw: from a key to one draw for each particle, its log-likelihood, and their validity.
        log_weights: those of the particles.
        least: the effective number of draws that must stay within reach, or it gives up.
        wanted: the effective number of draws at which it stops.
    """
    draw, count = jax.jit(draw), len(log_weights)

    def unfinished(so_far: Draws) -> jax.Array:
        in_reach = (so_far.effective + 3) * MAX_ROUNDS > least * so_far.rounds
        return in_reach & (so_far.effective < wanted) & (so_far.rounds < MAX_ROUNDS)

    def one_more(so_far: Draws) -> Draws:
        drawing, choosing = jax.random.split(jax.random.fold_in(key, so_far.rounds))
        new, logs, valid = draw(drawing)
        log_sum = jnp.logaddexp(so_far.log_sum, logs)
        bits = jax.random.bits(choosing, dtype=jnp.uint32) + _GOLDEN * jnp.arange(count, dtype="u4")
        opening = so_far.rounds == 0
        better = opening | ((bits >> 8).astype(logs.dtype) < 2**24 * jnp.exp(logs - log_sum))
        squares = jnp.logaddexp(so_far.log_squares, jax.nn.logsumexp(2 * (log_weights + logs)))
        effective = jnp.exp(2 * jax.nn.logsumexp(log_weights + log_sum) - squares)
        return jax.lax.stop_gradient(
            Draws(
                so_far.rounds + 1,
                select(opening, new, so_far.first),
                select(better, new, so_far.kept),
                jnp.where(better, logs, so_far.log_kept),
                log_sum,
                squares,
                jnp.nan_to_num(effective),
                so_far.valid & valid,
            )
        )

    empty = jax.tree.map(jnp.zeros_like, jax.eval_shape(draw, key)[0])
    never, zero = jnp.full(count, -jnp.inf, log_weights.dtype), jnp.zeros((), log_weights.dtype)
    start = Draws(jnp.int32(0), empty, empty, never, never, never[0], zero, jnp.array(True))
    return jax.lax.while_loop(unfinished, one_more, start)


def select(which: jax.Array, new: T, old: T) -> T:
    """`new` for the particles where `which` holds, and `old` for the others."""
    return jax.tree.map(
        lambda a, b: jnp.where(jnp.reshape(which, (-1, *[1] * (a.ndim - 1))), a, b), new, old
    )
