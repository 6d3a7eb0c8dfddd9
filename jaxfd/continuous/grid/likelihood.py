"""The log-likelihood as a sampler wants it: a loop that holds the recursion and nothing else.

A step of one run is so small that its time goes on the number of operations. Here the sensors
are evaluated before the loop and the checks are made after it, for all steps at once.
"""

import jax
import jax.numpy as jnp

from jaxfd.continuous.grid.checks import doubt, first_of, judge
from jaxfd.continuous.grid.engine import GridStep, product
from jaxfd.continuous.grid.tables import Table
from jaxfd.continuous.logs import Batch
from jaxfd.core.arrays import full_precision
from jaxfd.core.status import Status


@full_precision
def log_likelihood(
    step: GridStep, tables: Table, index: jax.Array, log: Batch
) -> tuple[jax.Array, jax.Array]:
    """Each run's log-likelihood and statuses, for one mode, normal process noise and whole kernels.

    Args:
        step: that of a filter with no monitor.
        tables: those of the distinct cues.
        index: each step's table, the same for all runs.
        log: the readings.
    """
    floor, readings = step.layout.floor, jnp.swapaxes(log.readings, 0, 1)
    (kernels,), marks = tables.dynamics, tables.marks[index]
    each = jax.tree.map(lambda leaf: leaf[index], tables._replace(dynamics=None))
    (likelihoods,), peaks, _ = jax.vmap(step.likelihoods)(each, readings)

    @jax.checkpoint  # or `grad` would keep a kernel for each step
    def move(mass: jax.Array, at: jax.Array) -> jax.Array:
        return product(mass, kernels[at])

    def advance(carry: tuple, now: tuple) -> tuple[tuple, tuple]:
        (mass, doubtful), (at, likelihood) = carry, now
        prior = move(mass, at)
        doubtful = doubt(prior, jax.lax.stop_gradient(move(doubtful, at)), floor)
        evidence = (prior * likelihood).sum(-1, keepdims=True)
        weight = likelihood / jnp.where(evidence > floor, evidence, 1.0)
        return (prior * weight, doubtful * jax.lax.stop_gradient(weight)), (prior, doubtful)

    nothing = jnp.zeros(likelihoods.shape[1:], likelihoods.dtype)
    start = nothing.at[:, 0].set(1), nothing
    _, (priors, doubts) = jax.lax.scan(advance, start, (index, likelihoods))
    unusable, fatal, blind, norm = jax.vmap(judge, (0, 0, 0, 0, 0, None))(
        marks, [priors], [doubts], [likelihoods], readings, floor
    )
    status = first_of(
        (fatal == Status.INVALID_MODEL, fatal), (unusable != 0, unusable), (True, fatal)
    ).T
    active = True if log.active is None else log.active
    status = jnp.where(active, status, 0)
    failure = jnp.take_along_axis(status, jnp.argmax(status != 0, 1)[:, None], 1)
    total = jnp.where(blind, 0.0, jnp.log(norm) + peaks).sum(0)
    ended = active & (jnp.cumsum(status, 1) > 0)
    return jnp.where(failure[:, 0], jnp.nan, total), jnp.where(ended, failure, 0)
