"""The Kalman filter's log-likelihood in covariance form, which a sampler gets where it is safe.

It is several times quicker than the square-root form, and measures the digits that it loses.
"""

import math
from functools import partial
from operator import itemgetter

import jax
import jax.numpy as jnp
import numpy as np

from jaxfd.continuous.gaussian.matrices import Affine, affine, start_of
from jaxfd.continuous.rounding import MOST_ROUNDING
from jaxfd.continuous.system import Plant
from jaxfd.core.arrays import full_precision
from jaxfd.core.types import Array, Inputs

MOST_CANCELLED = 1e-4
"""The most that rounding may change a variance by, as a share of it."""

MAX_READINGS = 32
"""The most components in a reading, each of which is written out."""

SMALL = 4
"""Up to this size, a product is written as a sum, which XLA fuses with its neighbours."""

Moments = tuple[jax.Array, jax.Array]


@full_precision
def log_likelihood(
    plant: Plant, varying: bool, readings: Array, seen: Array, inputs: Inputs
) -> tuple[jax.Array, jax.Array]:
    """That of one log, and whether it can be trusted.

    Args:
        plant: one with no modes.
        varying: whether its slopes or its noises depend on the input.
        readings, seen, inputs: for each step. `seen` is false where a component is missing.
    """

    def matrices(u: Inputs) -> list[Affine]:
        found = [affine(plant, each, u) for each in (*plant.observations, *plant.transitions)]
        return [each._replace(root=each.root @ each.root.T) for each in found]

    series, fixed = jax.vmap(matrices)(inputs), matrices(jax.tree.map(itemgetter(0), inputs))
    offsets = jnp.where(seen, readings, 0.0) - series[0].offset, series[1].offset

    def step(prior: Moments, now: tuple[Moments, jax.Array, list[Affine]]) -> tuple[Moments, Array]:
        (reading, push), present, own = now
        sensor, move = own or fixed
        (mean, covariance), found = _weigh(prior, sensor, reading, present)
        covariance = _times(_times(move.slope, covariance), move.slope.T) + move.root
        return (_times(move.slope, mean[:, None])[:, 0] + push, covariance), found

    start = start_of(plant)
    first = start.offset, start.root @ start.root.T
    logs, lost = jax.lax.scan(step, first, (offsets, seen, series if varying else []))[1].T
    total = logs.sum()
    return total, (lost < 1).all() & jnp.isfinite(total)


def _weigh(
    prior: Moments, sensor: Affine, reading: jax.Array, seen: jax.Array
) -> tuple[Moments, jax.Array]:
    """The posterior, and the log-likelihood beside the share of the allowed rounding used."""
    mean, covariance = prior
    covariance = (covariance + covariance.T) / 2
    cross = _times(sensor.slope, covariance)
    rest = jnp.hstack([_times(cross, sensor.slope.T) + sensor.root, cross])
    offsets = reading - _times(sensor.slope, mean[:, None])[:, 0]
    gains, innovations, variances = [], [], []
    for present in seen:
        variance = jnp.where(present, rest[0, 0], 1.0)
        scale = jnp.where(present & (variance > 0), jax.lax.rsqrt(jnp.abs(variance) + 1e-20), 0.0)
        row, innovation = rest[0, 1:] * scale, offsets[0] * scale
        later = row[: len(rest) - 1]
        rest, offsets = rest[1:, 1:] - later[:, None] * row, offsets[1:] - later * innovation
        gains.append(row[len(later) :])
        innovations.append(innovation)
        variances.append(variance)
    gain, innovation, variance = map(jnp.stack, (gains, innovations, variances))
    posterior = mean + (innovation[:, None] * gain).sum(0), covariance - _times(gain.T, gain)
    logs = jnp.log(jnp.abs(variance) + 1e-20) + innovation**2 + seen * math.log(2 * math.pi)

    before, after, slope, middle, variance = jax.lax.stop_gradient(
        (jnp.diag(covariance), jnp.diag(posterior[1]), jnp.abs(sensor.slope), mean, variance)
    )
    sizes = seen * _times(slope, jnp.stack([jnp.sqrt(jnp.abs(before)), jnp.abs(middle)], 1)).T
    eps, floor = np.finfo(mean.dtype).eps, partial(jnp.maximum, 0.0)
    losses = [
        jnp.where(before == 0, 0.0, jnp.abs(before) / floor(after)) / MOST_CANCELLED,
        (sizes[0] ** 2 + 1e-12 / eps * MOST_CANCELLED) / floor(variance) / MOST_CANCELLED,
        sizes[1] * jax.lax.rsqrt(floor(variance)) / MOST_ROUNDING,
    ]
    return posterior, jnp.stack([-logs.sum() / 2, eps * jnp.concatenate(losses).max()])


def _times(a: jax.Array, b: jax.Array) -> jax.Array:
    return (a[:, :, None] * b).sum(1) if len(b) <= SMALL else a @ b
