"""Exact draws of the recent path of a linear plant, kept exact by Matheron's rule.

A draw is the posterior mean plus a deviation. At each reading the deviation gets an innovation of
its own, from fresh noise, and gives it up by the gains that move the mean. No draw has a weight, so
none is ever resampled.
"""

from functools import cache
from operator import itemgetter
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import ndtri

from jaxfd.continuous.gaussian.kalman import Weighed
from jaxfd.core.arrays import total
from jaxfd.core.types import T

POOL = 2**17
"""The unit normals that all noise is taken from."""

FUSED = 8
"""For a reading of up to this many components, a sum is quicker than a matrix product."""


class Path(NamedTuple):
    """The draws at one past step under one history of modes or, with a first axis, at several.

    Attributes:
        means: those of the features.
        deviations: each draw's from them: (features, draws).
        loadings: the covariance of the features with the present w of `Normal`.
        mode: that of the step.
    """

    means: jax.Array
    deviations: jax.Array
    loadings: jax.Array
    mode: jax.Array


def empty_path(steps: int, features: int, states: int, draws: int, dtype: np.dtype) -> Path:
    """That before the first step."""
    shapes = (steps, features), (steps, features, draws), (steps, features, states)
    return Path._make([*(np.zeros(shape, dtype) for shape in shapes), np.zeros(steps, np.int32)])


def extend(
    path: Path,
    whitened: jax.Array,
    noise: jax.Array,
    step: Weighed,
    mode: jax.Array,
    features: jax.Array,
) -> tuple[Path, Path, jax.Array]:
    """Given one more reading: the oldest step, the later ones with the new, and the new w.

    Args:
        path: the past steps, oldest first.
        whitened: each draw's last state, as the w of `Normal`: (states, draws).
        noise: its fresh unit normals, for the state and then for the sensors.
        step, mode: the Kalman filter's new step, and its mode.
        features: as in `Watch`.
    """
    m, n = len(step.innovation), len(whitened)
    innovations, whitened = jnp.split(step.rotation @ jnp.vstack([whitened, noise]), [m])

    def smoothed(old: Path) -> Path:
        gains, loadings = jnp.split(old.loadings @ step.rotation[:, :n].T, [m], -1)
        terms = (gains[..., i, None] * innovations[i] for i in range(m))
        given_up = total(terms) if m <= FUSED else gains @ innovations
        return Path(
            old.means + gains @ step.innovation, old.deviations - given_up, loadings, old.mode
        )

    own = features @ step.belief.root
    oldest, later = map(smoothed, parted(path))
    return (
        oldest,
        joined(later, Path(features @ step.belief.mean, own @ whitened, own, mode)),
        whitened,
    )


def parted(series: T) -> tuple[T, T]:
    """The first entry of each leaf, and the rest."""
    return jax.tree.map(itemgetter(0), series), jax.tree.map(itemgetter(slice(1, None)), series)


def joined(series: T, last: T) -> T:
    """Each leaf with one more entry."""
    return jax.tree.map(
        lambda a, b: jnp.concatenate([a, jnp.asarray(b, a.dtype)[None]]), series, last
    )


def unit_normals(key: jax.Array, count: int, draws: int) -> jax.Array:
    """Rows of noise, each a stretch of one shuffled pool that starts at a random place.

    Each draw's own numbers are independent, and nothing need be worked out to get them.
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
