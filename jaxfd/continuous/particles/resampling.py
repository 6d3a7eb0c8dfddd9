"""Resampling that keeps rare strata alive, and what a swarm is worth after many rounds of it."""

import jax
import jax.numpy as jnp
import numpy as np

EVEN_SHARE = 0.25
"""The share of the particles that is dealt evenly to the occupied modes and locations."""

TAIL_SHARE, TAIL_REACH = 0.25, 4.5
"""The share that is spread evenly over this many standard deviations each way from the mean."""

FAMILIES, MIXED = 100, 16
"""Families are drawn up afresh when they are fewer than this, and the swarm is worth this many
times more, which shows that the plant has forgotten them. A small swarm cannot wait so long."""


def totals(values: jax.Array, groups: jax.Array, count: int) -> jax.Array:
    """The sum in each group. Summing in blocks keeps float32 accurate for millions of values."""
    blocks = -(-len(values) // 1024) if count <= 1024 else 1
    block = np.arange(len(values), dtype=np.int32) * np.int64(blocks) // len(values)
    return (
        jax.ops.segment_sum(values, groups + (block * count).astype(np.int32), blocks * count)
        .reshape(blocks, -1)
        .sum(0)
    )


def effective_size(
    weights: jax.Array, states: jax.Array, families: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """How many independent draws the particles are worth, and whether to renew their families.

    Even weights prove nothing if the particles are near copies of a few ancestors. So the chance
    of lying above the mean, in each state variable, is estimated again without each family in
    turn, and the spread of those estimates is set against that of independent draws.

    Args:
        weights: normalised.
        states: of shape (particles, ...).
        families: each particle's ancestor at the time when the families were last drawn up.
    """
    states, column = states.reshape(len(weights), -1), weights[:, None]
    mean = (column * states).sum(0)
    above = states - mean > 64 * jnp.finfo(mean.dtype).eps * jnp.abs(mean)
    offsets = column * (above - (column * above).sum(0))
    sums = jax.ops.segment_sum(jnp.concatenate([column, offsets], 1), families, len(weights))
    shares = sums[:, :1]
    variance = ((sums[:, 1:] / jnp.maximum(1 - shares, 1e-3)) ** 2).sum(0).max()
    size = 1 / jnp.maximum(4 * variance, (weights**2).sum())
    mixed = min(MIXED, len(weights) / FAMILIES)
    return size, 1 / (shares**2).sum() < jnp.minimum(FAMILIES, size / mixed)


def resample(
    key: jax.Array, log_weights: jax.Array, strata: jax.Array, count: int, deviations: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Systematic resampling that favours light strata and the tails, and weights that undo that.

    Args:
        key: for the one random offset.
        log_weights: those of the candidates, normalised.
        strata: each candidate's stratum under each requirement: (candidates, requirements).
        count: the number of strata.
        deviations: each particle's state in standard deviations from the mean: (particles,
            variables). The candidates are the particles once for each branch.
    """
    fixed, even = jax.lax.stop_gradient(log_weights), jnp.zeros_like(log_weights)
    for column in strata.T:
        # In logs, so that a stratum survives however small its mass is.
        top = jax.ops.segment_max(fixed, column, count)
        occupied = jnp.isfinite(top)
        within = jnp.exp(fixed - jnp.where(occupied, top, 0.0)[column])
        masses = jnp.where(occupied, totals(within, column, count), 1.0)
        even = even + within / masses[column] / occupied.sum()
    size, weights = len(deviations), jnp.exp(fixed)
    rarity = jnp.exp(jnp.minimum(jax.lax.stop_gradient(deviations) ** 2, TAIL_REACH**2) / 2).sum(1)
    tails = (weights.reshape(-1, size) * rarity).ravel()
    chances = (1 - EVEN_SHARE - TAIL_SHARE) * weights + EVEN_SHARE * even / strata.shape[1]
    chances += TAIL_SHARE * tails / tails.sum()

    # Whole and fractional copies are counted apart, since a float32 sum cannot place millions.
    copies = chances / chances.sum() * size
    whole = jnp.floor(copies)
    ticks = ((copies - whole) * 2**24).astype(jnp.uint32)
    passed = jnp.cumsum(ticks) + jax.random.bits(key, dtype=jnp.uint32)
    ends = jnp.cumsum(whole.astype(jnp.int32) + ((passed & (2**24 - 1)) < ticks))
    chosen = jnp.cumsum(jnp.zeros(size, jnp.int32).at[ends].add(1, mode="drop"))
    chosen = jnp.where(chosen < len(chances), chosen, jnp.argmax(chances)).astype(jnp.int32)
    return chosen, jax.nn.log_softmax(log_weights[chosen] - jnp.log(chances[chosen]))
