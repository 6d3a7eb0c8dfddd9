"""The belief about one level, as a sum of ten normal distributions.

Given where its spikes and jumps were, a level has a Kalman filter. Histories that are alike are
merged by their moments, into *kinds*: a jump of each size that no reading has shown yet, a last
reading that was a spike, and six ages of the last jump. Arrays have the axes (kinds, runs).
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtr

from jaxfd.continuous.levels.system import SIZES, Level, bursts
from jaxfd.core.arrays import default_float, matmul
from jaxfd.core.types import Array, Scalar

UNSEEN = len(SIZES)
"""The first kinds are the jumps that no reading has shown. The next is the spike."""

AGEING = (1.0, 1.0, 1 / 2, 1 / 4, 1 / 8, 0.0)
"""The share of each age that a good reading moves on to the next."""

KINDS = UNSEEN + 1 + len(AGEING)


class Normals(NamedTuple):
    """Weighted normal beliefs about a level and its slope: their means and their covariance."""

    weight: jax.Array
    level: jax.Array
    slope: jax.Array
    level_variance: jax.Array
    covariance: jax.Array
    slope_variance: jax.Array


def first(mean: Scalar, spread: Scalar, slope: Scalar, slope_spread: Scalar, runs: int) -> Normals:
    """The belief before the first reading, which counts as one with no recent jump."""
    weight = np.where(np.arange(KINDS) == KINDS - 1, 1.0, _floor())[:, None]
    fields = weight, mean, slope, spread**2, 0.0, slope_spread**2
    return Normals._make(jnp.broadcast_to(jnp.asarray(x, float), (KINDS, runs)) for x in fields)


def moved(belief: Normals, level: Level, push: Scalar) -> Normals:
    """Each kind one step on, with no jump."""
    kept, lasting = 1 - level.pull, 1 - level.fade
    tied = kept * belief.covariance + belief.slope_variance
    return Normals(
        belief.weight,
        kept * belief.level + belief.slope + push,
        lasting * belief.slope,
        kept * (kept * belief.level_variance + belief.covariance) + tied + level.step**2,
        lasting * tied,
        lasting**2 * belief.slope_variance + level.turn**2,
    )


def predict(belief: Normals, level: Level, push: Scalar) -> Normals:
    """The belief one step on. What jumps joins the kind of its largest unseen jump."""
    calm, (chances, added) = moved(belief, level, push), bursts(level.jump_rate, level.jump_size)
    unseen = np.where(np.arange(KINDS) < UNSEEN, np.arange(KINDS) + 1, 0)
    largest = np.maximum(unseen[:, None], np.arange(len(chances)))
    routes = (largest == np.arange(1, UNSEEN + 1)[:, None, None]) * (chances + _floor())
    shares = routes.sum(-1, keepdims=True)
    wider = (routes * added).sum(-1, keepdims=True) / jnp.where(shares > 0, shares, 1.0)
    jumped = calm._replace(weight=calm.weight * shares, level_variance=calm.level_variance + wider)
    stayed = Normals._make(field[UNSEEN:] for field in calm)
    return _joined(merged(jumped), stayed._replace(weight=stayed.weight * chances[0]))


def weigh(prior: Normals, level: Level, reading: Array) -> tuple[Normals, jax.Array]:
    """The belief after each run's reading, and the log-likelihood of that. NaN changes nothing."""
    seen, (chances, noises) = ~jnp.isnan(reading), sensor(level)
    offset = jnp.where(seen, reading - prior.level, 0.0)
    scale = jax.lax.rsqrt(prior.level_variance + noises)
    squares = (offset * scale) ** 2
    least = jax.lax.stop_gradient(squares.min((0, 1)))
    weight = (prior.weight * chances + _floor()) * scale * jnp.exp((least - squares) / 2)
    evidence = weight.sum((0, 1))
    gain, slope_gain = prior.level_variance * scale**2, prior.covariance * scale**2
    each = Normals(
        weight / evidence + _floor(),
        prior.level + gain * offset,
        prior.slope + slope_gain * offset,
        gain * noises,
        slope_gain * noises,
        prior.slope_variance - slope_gain * prior.covariance,
    )
    after = jax.tree.map(lambda new, old: jnp.where(seen, new, old), _sorted(each), prior)
    return after, jnp.where(seen, jnp.log(evidence) - (least + math.log(2 * math.pi)) / 2, 0.0)


def tails(prior: Normals, level: Level, reading: jax.Array) -> jax.Array:
    """The probabilities of a lower reading and of a higher one, as (runs, 2)."""
    chances, noises = sensor(level)
    z = (reading - prior.level) * jax.lax.rsqrt(prior.level_variance + noises)
    return jnp.stack([(prior.weight * chances * ndtr(way * z)).sum((0, 1)) for way in (1, -1)], -1)


def merged(parts: Normals) -> Normals:
    """The normal with the moments of some parts, which lie along the axis before the runs."""
    weight = parts.weight.sum(-2)
    shares = parts.weight / weight[..., None, :]
    level, slope = ((shares * each).sum(-2) for each in parts[1:3])
    up, on = parts.level - level[..., None, :], parts.slope - slope[..., None, :]
    moments = zip(parts[3:], (up * up, up * on, on * on), strict=True)
    return Normals(weight, level, slope, *((shares * (a + b)).sum(-2) for a, b in moments))


def choose(key: jax.Array, logs: jax.Array) -> jax.Array:
    """An option for each draw, by log weights of shape (options, draws)."""
    weights = jnp.exp((logs - logs.max(0)).astype(np.float32))
    passed = matmul(np.tri(len(logs), dtype=np.float32), weights)
    dice = jax.random.uniform(key, logs.shape[1:], np.float32, 1e-7)
    return (passed[:-1] < dice * passed[-1]).sum(0, dtype=np.int32)


def sensor(level: Level) -> tuple[jax.Array, jax.Array]:
    """The chance and the variance of no spike and of each size of one, on a first axis."""
    chances, added = bursts(level.spike_rate, level.spike_size)
    return chances[:, None, None], level.noise**2 + added[:, None, None]


def _floor() -> float:
    """The weight that every part keeps, so that it has moments."""
    return float(np.finfo(default_float()).tiny) ** (1 / 3)


def _sorted(each: Normals) -> Normals:
    """From every spike and kind to the kinds. A good reading shows a jump, and ages the rest."""
    good = Normals._make(field[0] for field in each)
    unseen = Normals._make(jnp.swapaxes(field[1:, :UNSEEN], 0, 1) for field in each)
    spiked = Normals._make(field[1:, UNSEEN:].reshape(1, -1, field.shape[-1]) for field in each)
    aged = good._replace(weight=good.weight * _ages()[..., None])
    return _joined(merged(unseen), merged(spiked), merged(aged))


def _ages() -> np.ndarray:
    """The share of each kind that a good reading sends to each age."""
    shares = np.zeros((len(AGEING), KINDS))
    shares[0, :UNSEEN] = shares[-1, UNSEEN] = 1
    shares[:, UNSEEN + 1 :] = np.diag(np.subtract(1, AGEING)) + np.diag(AGEING[:-1], -1)
    return shares


def _joined(*parts: Normals) -> Normals:
    return jax.tree.map(lambda *fields: jnp.concatenate(fields), *parts)
