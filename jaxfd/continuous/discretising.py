"""The exact step of dx = (A x + v) dt + noise over one period, with v held."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxfd.core.arrays import full_precision

MAX_DOUBLINGS, TERMS = 32, 24


class Period(NamedTuple):
    """What one period does.

    Attributes:
        flow: the matrix that moves the state.
        hold: the matrix that turns a steady rate v into a change of the state.
        covariance: that of the noise gathered.
    """

    flow: jax.Array
    hold: jax.Array
    covariance: jax.Array


@jax.jit
@full_precision
def discretise(rates: jax.Array, intensity: jax.Array, period: jax.Array) -> Period:
    """By Van Loan's exponential over a short time, doubled until it spans the period.

    That exponential also runs the plant backwards, which over a whole period would overflow for a
    stiff one.

    Args:
        rates: the matrix A.
        intensity: the covariance that the noise adds in a unit of time.
        period: in that unit.
    """
    size = jax.lax.stop_gradient(jnp.abs(rates).sum(0).max() * period)
    doublings = jnp.ceil(jnp.log2(jnp.maximum(size, 1.0)))
    short, n = period / 2**doublings, len(rates)
    scale = jax.lax.stop_gradient(jnp.abs(intensity).max()) + 1e-30
    zero, a = jnp.zeros_like(rates), rates * short
    blocks = [[a, intensity / scale, jnp.eye(n)], [zero, -a.T, zero], [zero, zero, zero]]
    flow, gathered, hold = jnp.split(_exponential(jnp.block(blocks))[:n], 3, 1)

    def double(now: Period, count: jax.Array) -> tuple[Period, None]:
        twice = Period(
            now.flow @ now.flow,
            now.hold + now.flow @ now.hold,
            now.covariance + now.flow @ now.covariance @ now.flow.T,
        )
        return jax.tree.map(lambda a, b: jnp.where(count < doublings, a, b), twice, now), None

    first = Period(flow, hold * short, gathered @ flow.T * (scale * short))
    whole = jax.lax.scan(double, first, jnp.arange(MAX_DOUBLINGS))[0]
    whole = whole._replace(covariance=(whole.covariance + whole.covariance.T) / 2)
    valid = (period >= 0) & (doublings <= MAX_DOUBLINGS)
    return jax.tree.map(lambda matrix: jnp.where(valid, matrix, jnp.nan), whole)


def _exponential(small: jax.Array) -> jax.Array:
    """By its series. `expm` solves a system, which fills the zeros of a constant with rounding."""
    one, orders = jnp.eye(len(small)), jnp.arange(TERMS, 0.0, -1)
    return jax.lax.scan(lambda rest, k: (one + small @ rest / k, None), one, orders)[0]
