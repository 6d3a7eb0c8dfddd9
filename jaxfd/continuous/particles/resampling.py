"""Resampling that keeps rare strata and the tails alive, and leaves most particles alone."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from jaxfd.continuous.particles.swarm import moments

EVEN_SHARE = {False: 0.2, True: 0.5}
"""The share of the particles that is dealt evenly to the occupied strata, by whether the plant has
modes. A rare mode needs many, since it must hold every time at which it may have begun."""

TAIL_SHARE, TAIL_REACH = 0.1, 4.5
"""The share that is spread evenly over this many standard deviations each way from the mean."""

SLACK = 2.0
"""A particle is kept as it is while it is due between one over this and this many copies."""


def totals(values: jax.Array, groups: jax.Array, count: int) -> jax.Array:
    """The sum in each group. Summing in blocks keeps float32 accurate for millions of values."""
    if count <= 4:
        return (values * (groups == np.arange(count)[:, None])).sum(1)
    blocks = -(-len(values) // 1024) if count <= 1024 else 1
    block = np.arange(len(values), dtype=np.int32) * np.int64(blocks) // len(values)
    return (
        jax.ops.segment_sum(values, groups + (block * count).astype(np.int32), blocks * count)
        .reshape(blocks, -1)
        .sum(0)
    )


def resample_islands(
    key: jax.Array, log_weights: jax.Array, strata: jax.Array, count: int, states: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The candidates that each island keeps, their log weights, and the share that are new copies.

    The weights keep their sum, and undo the favour that light strata and the tails are shown.

    Args:
        key: for the random offsets.
        log_weights: those of the candidates, which are the particles once for each branch.
        strata: each candidate's stratum.
        count: the number of strata.
        states: each particle's.
    """
    islands, size = states.shape[:2]
    weights = jax.nn.softmax(log_weights, 1).reshape(islands, -1, size).sum(1)
    mean, variance, _ = moments(weights, states)
    deviations = jnp.nan_to_num(
        (states.reshape(islands, size, -1) - mean) * jax.lax.rsqrt(variance)
    )
    each = jax.random.split(key, islands), log_weights, strata, deviations
    chosen, kept, turnover = jax.vmap(partial(_resample, count))(*each)
    return chosen, kept, turnover.mean()


def _resample(
    count: int, key: jax.Array, log_weights: jax.Array, strata: jax.Array, deviations: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    size, total = len(deviations), jax.nn.logsumexp(log_weights)
    fixed, deviations = jax.lax.stop_gradient((log_weights - total, deviations))
    rarity = jnp.exp(jnp.minimum(deviations**2, TAIL_REACH**2) / 2).sum(1)
    tails = ((weights := jnp.exp(fixed)).reshape(-1, size) * rarity).ravel()
    even = EVEN_SHARE[count > 2]
    due = (1 - even - TAIL_SHARE) * weights + TAIL_SHARE * tails / tails.sum()
    copies = _copies(size * (due + even * _evenly(fixed, strata, count)), size)

    # Whole and fractional copies are counted apart, since a float32 sum cannot place millions.
    whole = jnp.floor(copies)
    ticks = ((copies - whole) * 2**24).astype(jnp.uint32)
    passed = jnp.cumsum(ticks) + jax.random.bits(key, dtype=jnp.uint32)
    counts = whole.astype(jnp.int32) + ((passed & (2**24 - 1)) < ticks)
    chosen = jnp.cumsum(jnp.zeros(size, jnp.int32).at[jnp.cumsum(counts)].add(1, mode="drop"))
    chosen = jnp.where(chosen < len(copies), chosen, jnp.argmax(copies)).astype(jnp.int32)
    kept = jax.nn.log_softmax((log_weights - jnp.log(copies))[chosen])
    return chosen, kept + total, 1 - (counts > 0).sum().astype(kept.dtype) / size


def _evenly(log_weights: jax.Array, strata: jax.Array, count: int) -> jax.Array:
    """Shares that give each occupied stratum the same. In logs, so that none is too light."""
    own = jnp.where(strata == np.arange(count)[:, None], log_weights, -np.inf)
    top = own.max(1)
    occupied = top > -np.inf
    within = jnp.exp(log_weights - jnp.where(occupied, top, 0.0)[strata])
    return within / jnp.where(occupied, totals(within, strata, count), 1.0)[strata] / occupied.sum()


def _copies(due: jax.Array, size: int) -> jax.Array:
    """Mean numbers of copies that add up to `size`. Each that is not 1 adds noise."""

    def at(scale: jax.Array) -> jax.Array:
        return jnp.clip(1.0, scale * due / SLACK, scale * due * SLACK)

    def halve(count: jax.Array, scale: jax.Array) -> jax.Array:
        higher = scale + (SLACK * 0.5 ** (count + 1)).astype(scale.dtype)
        return jnp.where(at(higher).sum() <= size, higher, scale)

    copies = at(jax.lax.fori_loop(0, 10, halve, jnp.zeros((), due.dtype)))
    return copies * (size / copies.sum())
