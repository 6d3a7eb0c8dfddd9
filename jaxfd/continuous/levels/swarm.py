"""Draws of the present levels that carry the monitors' locations, going forward.

While no location is tied to the state, each step draws the levels afresh from the filter's belief,
which adds no noise to P(fault). Near a limit the draws are particles: each is weighed by the
reading and drawn given it, both in closed form. Arrays have the draws on their last axis.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxfd.continuous.drawn_paths import resampled
from jaxfd.continuous.levels import mixture
from jaxfd.continuous.levels.mixture import Normals
from jaxfd.continuous.levels.system import Level, bursts
from jaxfd.core.types import Scalar

FORGOTTEN = 1e-3
"""A step is forgotten once knowing its state would take under this share off the variances."""

UNEVEN, TEMPER = 2.5, 0.7
"""An island is resampled once its weights are worth one draw in so many, and then by this power of
them, which keeps a light hypothesis for the next reading to bear out."""


class Draws(NamedTuple):
    """One level's. A slope is not drawn, but is normal given the level's path."""

    level: jax.Array
    slope: jax.Array
    slope_variance: jax.Array


def afresh(key: jax.Array, belief: Normals, count: int) -> Draws:
    """From one run's belief."""
    choosing, drawing = jax.random.split(key)
    logs = jnp.broadcast_to(jnp.log(belief.weight)[:, None], (len(belief.weight), count))
    chosen, slant = mixture.choose(choosing, logs), belief.covariance / belief.level_variance
    offset = jnp.sqrt(belief.level_variance)[chosen] * _normals(drawing, count)
    left = jnp.maximum(belief.slope_variance - slant * belief.covariance, 0.0)
    slope = belief.slope[chosen] + slant[chosen] * offset
    return Draws(belief.level[chosen] + offset, slope, left[chosen])


def explain(draws: Draws, level: Level, push: Scalar, reading: jax.Array) -> jax.Array:
    """The log weight of each spike and jump, as (options, draws), but for a constant."""
    (jumps, added), (spikes, noises) = (
        bursts(level.jump_rate, level.jump_size),
        mixture.sensor(level),
    )
    seen = ~jnp.isnan(reading)
    offset = jnp.where(seen, reading - _expected(draws, level, push), 0.0) / level.noise
    others = (noises + added[:, None] + level.step**2) / level.noise**2
    parts = offset, others, draws.slope_variance / level.noise**2
    offset, others, own = (part.astype(np.float32) for part in parts)  # in units of the noise
    variance = others + own
    fits = -(jnp.log(variance) + offset**2 / variance) / 2
    return (jnp.log(spikes * jumps[:, None]).astype(np.float32) + seen * fits).reshape(
        -1, len(offset)
    )


def advance(key: jax.Array, draws: Draws, level: Level, push: Scalar, reading: jax.Array) -> Draws:
    """Each draw one step on, given the reading."""
    choosing, drawing = jax.random.split(key)
    added, noises = bursts(level.jump_rate, level.jump_size)[1], mixture.sensor(level)[1].ravel()
    chosen = mixture.choose(choosing, explain(draws, level, push, reading))
    spike, jump = jnp.divmod(chosen, len(added))
    expected, own = _expected(draws, level, push), level.step**2 + added[jump]
    variance, seen = draws.slope_variance + own, ~jnp.isnan(reading)
    left = jnp.where(seen, noises[spike] / (variance + noises[spike]), 1.0)
    change = jnp.where(seen, (1 - left) * (reading - expected), 0.0)
    change += jnp.sqrt(variance * left) * _normals(drawing, len(chosen))
    share, lasting = draws.slope_variance / variance, 1 - level.fade
    slope = lasting * (draws.slope + share * change)
    return Draws(expected + change, slope, lasting**2 * share * own + level.turn**2)


def thinned(key: jax.Array, weights: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The flat indices of the draws that go on in each island, and their weights."""
    islands, size = weights.shape
    uneven = (weights**2).sum(1, keepdims=True) * size > UNEVEN
    chosen = jnp.where(uneven, resampled(key, weights**TEMPER, size), np.arange(size))
    left = jnp.take_along_axis(weights, chosen, 1) ** (1 - TEMPER)
    weights = jnp.where(uneven, left / left.sum(1, keepdims=True), weights)
    return (chosen + size * np.arange(islands)[:, None]).ravel(), weights


def _expected(draws: Draws, level: Level, push: Scalar) -> jax.Array:
    return (1 - level.pull) * draws.level + draws.slope + push


def _normals(key: jax.Array, count: int) -> jax.Array:
    return jax.random.normal(key, (count,), np.float32)


def remembering(belief: Normals) -> Normals:
    """A *memory* of this step: the covariance of the likeliest kind, and one of a known state."""
    best = belief.weight.argmax()
    return Normals._make(jnp.stack([field[best], 0.0]) for field in belief)


def faded(memory: Normals, level: Level, reading: jax.Array) -> Normals:
    """Both covariances after a step with no spike and no jump."""
    prior = mixture.moved(memory, level, 0.0)
    heard = ~jnp.isnan(reading) / (prior.level_variance + level.noise**2)
    return memory._replace(
        level_variance=prior.level_variance * (1 - heard * prior.level_variance),
        covariance=prior.covariance * (1 - heard * prior.level_variance),
        slope_variance=prior.slope_variance - heard * prior.covariance**2,
    )


def is_forgotten(memory: Normals) -> jax.Array:
    """Whether the two have all but met."""
    plain, known = jnp.stack([memory.level_variance, memory.slope_variance], 1)
    return (known >= (1 - FORGOTTEN) * plain).all()
