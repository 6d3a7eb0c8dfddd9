"""The sampling error of a swarm's P(fault), added up along a log."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxfd.continuous.monitored import MonitoredPlant

DEVIATIONS = 3.0
"""The error is this many standard deviations, plus the weight of this many missed draws."""


def carry_variance(
    model: MonitoredPlant,
    variance: jax.Array,
    before: jax.Array,
    weighed: jax.Array,
    after: jax.Array,
    noise: jax.Array,
) -> jax.Array:
    """Each monitor's variance of P(fault), and that of its other rows, which may yet pass to it.

    Args:
        model: the plant with its monitors.
        variance: the same before the step, of shape (monitors, 2).
        before, weighed, after: each row's probability before the step, once the reading has
            reweighted the particles, and once the monitors have moved.
        noise: the variance that this step's draws add to each row.
    """
    found = []
    for block, (settled, pending) in zip(model.blocks, variance, strict=True):
        if block.fault is None:
            found.append(jnp.zeros(2, variance.dtype))
            continue
        old, seen, new = (jnp.clip(rows[block.fault], 0, 1) for rows in (before, weighed, after))
        # A reading scales the odds, and new faults take a share of what was safe.
        growth = _ratio(seen * (1 - new), old * (1 - old))
        waiting = np.array([row for row in block.rows[1:] if row != block.fault], int)
        gained = jnp.maximum(new - seen, 0)
        passed = jnp.minimum(_ratio(gained, weighed[waiting].sum()), 1.0)
        settled = jnp.minimum(growth**2 * settled + passed * pending + noise[block.fault], 0.25)
        kept = jnp.minimum(_ratio(after[waiting].sum(), weighed[waiting].sum()), 1.0)
        kept *= 1 - 1 / len(block.rows)
        found.append(jnp.stack([settled, kept * pending + noise[waiting].sum()]))
    return jax.lax.stop_gradient(jnp.stack(found))


def error_of(model: MonitoredPlant, variance: jax.Array, effective: jax.Array) -> jax.Array:
    """Each monitor's error."""
    watched = np.array([block.fault is not None for block in model.blocks])
    error = DEVIATIONS * (jnp.sqrt(variance[:, 0]) + 1 / jnp.maximum(effective, 1))
    return jnp.minimum(jax.lax.stop_gradient(error), 1.0) * watched


def _ratio(above: jax.Array, below: jax.Array) -> jax.Array:
    return jnp.where(below > 1e-30, above / below, 1.0)
