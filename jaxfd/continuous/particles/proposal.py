"""Drawing each particle's next state again and again, until the draws can explain a reading."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxfd.continuous.particles.swarm import select, worth
from jaxfd.core.types import PyTree

MAX_ROUNDS = 256
"""The most draws from each particle in one step."""

WANTED, ENOUGH = 0.4, 1000
"""A step goes on until each island's draws are worth this share of it, or this many."""

_GOLDEN = np.uint32(2654435769)  # 2³² over the golden ratio, whose multiples spread evenly


class Draws(NamedTuple):
    """What is kept of all the rounds so far. None of it has a derivative.

    Attributes:
        rounds: their number.
        kept: one draw of each particle, chosen in proportion to its weight.
        log_sum: the log of the sum of the weights of each particle's draws.
        log_squares: for each island, that of the squared weights of all draws.
        effective: for each island, the effective number of all draws.
    """

    rounds: jax.Array
    kept: PyTree
    log_sum: jax.Array
    log_squares: jax.Array
    effective: jax.Array

    @property
    def log_mean(self) -> jax.Array:
        """The estimate of the reading's log-likelihood for each particle."""
        return self.log_sum - jnp.log(self.rounds)


def propose(
    key: jax.Array,
    draw: Callable[[jax.Array, jax.Array], tuple[PyTree, jax.Array]],
    log_weights: jax.Array,
    promise: jax.Array,
    wanted: jax.Array,
) -> Draws:
    """Draw in rounds, which tends to the optimal proposal and needs no transition density.

    Args:
        key: for all the rounds.
        draw: from a key and the number of the round to one draw for each particle, and its log weight.
        log_weights: those of the particles: (islands, particles of one).
        promise: a guess at each one's `log_mean`. No round can mend how that varies.
        wanted: false if there is no reading to draw for.
    """
    draw, count = jax.jit(draw), log_weights.size
    goal = jnp.minimum(WANTED * worth(log_weights + promise), ENOUGH)
    numbers = jnp.arange(count, dtype="u4").reshape(log_weights.shape)

    def unfinished(so_far: Draws) -> jax.Array:
        in_reach = (so_far.effective.sum() + 3) * MAX_ROUNDS > 4 * len(goal) * so_far.rounds
        return wanted & in_reach & (so_far.effective < goal).any() & (so_far.rounds < MAX_ROUNDS)

    def one_more(so_far: Draws) -> Draws:
        drawing, choosing = jax.random.split(jax.random.fold_in(key, so_far.rounds))
        new, logs = draw(drawing, so_far.rounds)
        log_sum = jnp.logaddexp(so_far.log_sum, logs)
        bits = jax.random.bits(choosing, dtype=jnp.uint32) + _GOLDEN * numbers
        better = (bits >> 8).astype(logs.dtype) < 2**24 * jnp.exp(logs - log_sum)
        squares = jnp.logaddexp(so_far.log_squares, jax.nn.logsumexp(2 * (log_weights + logs), 1))
        effective = jnp.exp(2 * jax.nn.logsumexp(log_weights + log_sum, 1) - squares)
        kept = select(better | (so_far.rounds == 0), new, so_far.kept)
        return Draws(so_far.rounds + 1, kept, log_sum, squares, jnp.nan_to_num(effective))

    empty = jax.tree.map(jnp.zeros_like, jax.eval_shape(draw, key, jnp.int32(0))[0])
    never = jnp.full_like(log_weights, -np.inf)
    start = Draws(jnp.int32(0), empty, never, never[:, 0], jnp.zeros_like(goal))
    return jax.lax.while_loop(unfinished, one_more, start)
