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

TWICE = 0.15
"""The share of that which they must be worth if the reading came twice."""

_GOLDEN = np.uint32(2654435769)  # 2³² over the golden ratio, whose multiples spread evenly


class Draws(NamedTuple):
    """What is kept of all the rounds so far. None of it has a derivative.

    Attributes:
        rounds: their number.
        kept: one draw of each particle, chosen in proportion to its weight.
        log_sum: the log of the sum of the weights of each particle's draws.
        log_moments: for each island, the logs of the sums of all weights and of their squares,
            with the reading taken once and then twice: (2, 2, islands).
    """

    rounds: jax.Array
    kept: PyTree
    log_sum: jax.Array
    log_moments: jax.Array

    @property
    def log_mean(self) -> jax.Array:
        """The estimate of the reading's log-likelihood for each particle."""
        return self.log_sum - jnp.log(self.rounds)

    @property
    def effective(self) -> jax.Array:
        """The effective number of each island's draws, with the reading taken once and twice."""
        return jnp.nan_to_num(jnp.exp(2 * self.log_moments[0] - self.log_moments[1]))


def propose(
    key: jax.Array,
    draw: Callable[[jax.Array, jax.Array], tuple[PyTree, jax.Array, jax.Array]],
    log_weights: jax.Array,
    promise: jax.Array,
    wanted: jax.Array,
) -> Draws:
    """Draw in rounds, which tends to the optimal proposal and needs no transition density.

    A rare jump that explains the reading may still weigh little, until the next reading bears it
    out. So there must also be enough draws for the case that this reading comes twice.

    Args:
        key: for all the rounds.
        draw: from a key and the round's number to one draw for each particle, the reading's
            log-likelihood there, and the rest of its log weight.
        log_weights: those of the particles: (islands, particles of one).
        promise: a guess at each one's `log_mean`. No round can mend how that varies.
        wanted: false if there is no reading to draw for.
    """
    draw, count = jax.jit(draw), log_weights.size
    goals = jnp.minimum(WANTED * worth(log_weights + promise), ENOUGH) * jnp.array([[1], [TWICE]])
    numbers = jnp.arange(count, dtype="u4").reshape(log_weights.shape)

    def unfinished(so_far: Draws) -> jax.Array:
        found = so_far.effective
        in_reach = (found[0].sum() + 3) * MAX_ROUNDS > 4 * len(log_weights) * so_far.rounds
        return wanted & in_reach & (found < goals).any() & (so_far.rounds < MAX_ROUNDS)

    def one_more(so_far: Draws) -> Draws:
        drawing, choosing = jax.random.split(jax.random.fold_in(key, so_far.rounds))
        new, fits, ratios = draw(drawing, so_far.rounds)
        log_sum = jnp.logaddexp(so_far.log_sum, logs := fits + ratios)
        bits = jax.random.bits(choosing, dtype=jnp.uint32) + _GOLDEN * numbers
        better = (bits >> 8).astype(logs.dtype) < 2**24 * jnp.exp(logs - log_sum)
        whole = log_weights + jnp.stack([logs, logs + fits])
        moments = jnp.logaddexp(
            so_far.log_moments, jax.nn.logsumexp(jnp.stack([whole, 2 * whole]), -1)
        )
        kept = select(better | (so_far.rounds == 0), new, so_far.kept)
        return Draws(so_far.rounds + 1, kept, log_sum, moments)

    empty = jax.tree.map(jnp.zeros_like, jax.eval_shape(draw, key, jnp.int32(0))[0])
    never = jnp.full_like(log_weights, -np.inf)
    start = Draws(jnp.int32(0), empty, never, jnp.tile(never[:, 0], (2, 2, 1)))
    return jax.lax.while_loop(unfinished, one_more, start)
