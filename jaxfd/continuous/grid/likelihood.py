"""The log-likelihood as a sampler wants it: a loop that holds the recursion and nothing else.

A step of one run is so small that its time goes on the number of operations. Here the sensors
are evaluated before the loop and the checks are made after it, for all steps at once.
"""

from functools import partial

import jax
import jax.numpy as jnp

from jaxfd.continuous.grid.checks import blended, judge, underflow
from jaxfd.continuous.grid.kernels import product
from jaxfd.continuous.grid.step import GridStep
from jaxfd.continuous.grid.tables import StepTable
from jaxfd.core.arrays import full_precision
from jaxfd.core.status import leading_status

MAX_MASSES = 2**21
"""The most runs × steps × nodes that are taken at once."""

Pair = tuple[jax.Array, jax.Array]


@full_precision
def log_likelihood(
    step: GridStep, tables: StepTable, index: jax.Array, logs: jax.Array, active: jax.Array | None
) -> Pair:
    """Each run's log-likelihood and statuses, for one mode, normal noise and a small regular grid.

    Args:
        step: that of an engine with no monitor.
        tables: those of the distinct inputs.
        index: each step's table, the same for all runs, of shape (1, time).
        logs, active: the readings and where they have not ended, as in a `Batch`.
    """
    layout, readings, index = step.layout, jnp.swapaxes(logs, 0, 1), index[0]
    (kernels,), floor = tables.dynamics, layout.floor
    each = jax.tree.map(lambda leaf: leaf[index], tables._replace(dynamics=None))
    (likelihoods,), peaks, _ = jax.vmap(step.likelihoods)(each, readings)

    @jax.checkpoint  # or `grad` would keep a kernel for each step
    def move(mass: jax.Array, at: jax.Array) -> jax.Array:
        return product(kernels[at], mass[:, None])[:, 0]

    def advance(carry: Pair, now: Pair) -> tuple[Pair, Pair]:
        (mass, tiny), (at, likelihood) = carry, now
        prior = move(mass, at)
        tiny = underflow(prior, jax.lax.stop_gradient(move(tiny, at)), floor)
        evidence = (prior * likelihood).sum(1, keepdims=True)
        weight = likelihood / jnp.where(evidence > floor, evidence, 1.0)
        return (prior * weight, tiny * jax.lax.stop_gradient(weight)), (prior, tiny)

    nothing = jnp.zeros(likelihoods.shape[1:], likelihoods.dtype)
    start: Pair = nothing.at[:, 0].set(1), nothing
    priors: jax.Array
    underflows: jax.Array
    _, (priors, underflows) = jax.lax.scan(advance, start, (index, likelihoods))
    verdict = jax.vmap(partial(judge, layout))(
        each.flags, [priors], [underflows], [likelihoods], readings
    )
    status = leading_status(verdict.unusable, verdict.fatal).T
    active = jnp.array(True) if active is None else active
    status = jnp.where(active, status, 0)
    failure = jnp.take_along_axis(status, jnp.argmax(status != 0, 1)[:, None], 1)
    total = jnp.where(
        verdict.blind, 0.0, blended(layout, jnp.log(verdict.norm).swapaxes(0, 1)) + peaks
    ).sum(0)
    ended = active & (jnp.cumsum(status, 1) > 0)
    return jnp.where(failure[:, 0], jnp.nan, total), jnp.where(ended, failure, 0)
