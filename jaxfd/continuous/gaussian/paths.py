"""Exact draws of the recent path of a linear plant, kept exact by Matheron's rule.

A draw is the posterior mean plus a deviation. At each reading the deviation gets an innovation of
its own, from fresh noise, and gives it up by the gains that move the mean. No draw has a weight, so
none is ever resampled.
"""

from functools import cache
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import ndtri

from jaxfd.continuous.gaussian.kalman import Weighed

POOL = 2**17
"""The unit normals that all noise is taken from."""


class Paths(NamedTuple):
    """The draws under one history of modes. Past steps come oldest first, and draws last.

    Attributes:
        whitened: each draw's present state, as the w of `Normal`: (states, draws).
        means: those of the features at each past step: (steps, features).
        deviations: each draw's from them: (steps, features, draws).
        loadings: the covariance of the features with w: (steps, features, states).
        modes: the mode of each past step.
    """

    whitened: jax.Array
    means: jax.Array
    deviations: jax.Array
    loadings: jax.Array
    modes: jax.Array


def empty_paths(steps: int, features: int, states: int, draws: int, dtype: np.dtype) -> Paths:
    """Those before the first step."""
    shapes = (states, draws), (steps, features), (steps, features, draws), (steps, features, states)
    return Paths._make([*(np.zeros(shape, dtype) for shape in shapes), np.zeros(steps, np.int32)])


def lengthen(
    paths: Paths, step: Weighed, noise: jax.Array, features: jax.Array, mode: jax.Array
) -> Paths:
    """The paths given one more reading, with its step added at their end.

    Args:
        paths: those before it.
        step: the Kalman filter's.
        noise: each draw's fresh unit normals, for the state and then for the sensors.
        features: as in `Watch`.
        mode: that of the new step.
    """
    m, n = len(step.innovation), len(paths.whitened)
    innovations, whitened = jnp.split(step.rotation @ jnp.vstack([paths.whitened, noise]), [m])
    gains, loadings = jnp.split(paths.loadings @ step.rotation[:, :n].T, [m], -1)
    given_up = (
        sum(gains[..., i, None] * innovations[i] for i in range(m))
        if m <= 8
        else gains @ innovations
    )
    own = features @ step.belief.root
    before = (
        paths.means + gains @ step.innovation,
        paths.deviations - given_up,
        loadings,
        paths.modes,
    )
    now = features @ step.belief.mean, own @ whitened, own, mode
    return Paths(
        whitened, *(jnp.concatenate([a, b[None]]) for a, b in zip(before, now, strict=True))
    )


def shorten(paths: Paths) -> Paths:
    """The same without the oldest step."""
    return Paths(paths.whitened, *(each[1:] for each in paths[1:]))


def unit_normals(key: jax.Array, count: int, draws: int) -> jax.Array:
    """Rows of noise, each a stretch of one shuffled pool that starts at a random place.

    Each draw's own numbers are independent. This takes a tenth of the time of making new ones.
    """
    if draws > POOL // 16:
        return jax.random.normal(key, (count, draws))
    pool = jnp.asarray(_pool(), float)
    starts = jax.random.bits(key, (count,), jnp.uint32) % POOL
    return jax.vmap(lambda start: jax.lax.dynamic_slice(pool, (start,), (draws,)))(starts)


@cache
def _pool() -> np.ndarray:
    shuffled = np.random.RandomState(0).permutation(ndtri(np.arange(0.5, POOL) / POOL))
    return np.concatenate([shuffled, shuffled[: POOL // 16]]).astype(np.float32)
