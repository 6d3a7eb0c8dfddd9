"""One step of the Kalman filter in square-root form.

A normal belief is mean + root @ w, where w is unit normal. The reading and the next state are both
linear in w and in fresh noise. Making those rows orthogonal, the reading's first, gives the gain
and the next root at once. No covariance is formed, so float32 keeps twice the digits.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular

from jaxfd.continuous.factors import orthogonalise, safe_sqrt
from jaxfd.continuous.gaussian.matrices import Affine


class Normal(NamedTuple):
    """A belief about the state.

    Attributes:
        mean, root: the state is mean + root @ w.
        drift: how far the mean could have gone astray if it were always rounded the same way.
    """

    mean: jax.Array
    root: jax.Array
    drift: jax.Array

    @property
    def std(self) -> jax.Array:
        """That of each state variable."""
        return safe_sqrt((self.root**2).sum(-1))


class Weighed(NamedTuple):
    """A belief after a reading, and how it came about.

    Attributes:
        log_likelihood: that of the reading.
        innovation: the reading's surprise, as independent unit normals. It is 0 where missing.
        rotation: takes the last w, the state's noise and the sensors' to the innovation and new w.
        rounding: the most that one rounding moves a state or a reading, in standard deviations.
    """

    belief: Normal
    log_likelihood: jax.Array
    innovation: jax.Array
    rotation: jax.Array
    rounding: jax.Array


def predict(belief: Normal, move: Affine) -> Normal:
    """The belief one step on. Its root has a column for each old w and each new noise."""
    mean = move.slope @ belief.mean + move.offset
    drift = move.slope @ belief.drift + np.finfo(mean.dtype).eps / 2 * mean
    return Normal(mean, jnp.hstack([move.slope @ belief.root, move.root]), drift)


def surprise(prior: Normal, sensor: Affine, reading: jax.Array) -> jax.Array:
    """How many standard deviations the furthest component of a reading is from its forecast."""
    width = jnp.linalg.norm(jnp.hstack([sensor.slope @ prior.root, sensor.root]), axis=1)
    off = jnp.abs(reading - sensor.slope @ prior.mean - sensor.offset)
    return jnp.where(jnp.isnan(reading) | (off <= _slack(prior, sensor)), 0.0, off / width).max()


def weigh(prior: Normal, sensor: Affine, reading: jax.Array, order: jax.Array) -> Weighed:
    """Condition on the components of a reading that are not NaN.

    The state variables are made orthogonal in the given `order`, so that the first of them depend
    only on the first components of the new w.
    """
    seen, m = ~jnp.isnan(reading), len(reading)
    heard = jnp.where(seen[:, None], jnp.hstack([sensor.slope @ prior.root, sensor.root]), 0.0)
    rows = jnp.vstack([heard, jnp.pad(prior.root[order], [(0, 0), (0, m)])])
    triangle, rotation = orthogonalise(rows)
    factor, state = triangle[:m, :m], triangle[m:][jnp.argsort(order)]
    gain, root = state[:, :m], state[:, m:]

    # A component with no width of its own is missing, or follows exactly from what is known.
    expected, told = sensor.slope @ prior.mean + sensor.offset, jnp.diag(factor) != 0
    offsets = jnp.stack([jnp.where(seen, reading, 0.0) - expected, -sensor.slope @ prior.drift], 1)
    factor += jnp.diag(~told)
    whitened = solve_triangular(factor, jnp.where(seen[:, None], offsets, 0.0), lower=True)
    contradicts = ~told & seen & (jnp.abs(whitened[:, 0]) > _slack(prior, sensor))
    innovation, astray = jnp.where(told[:, None], whitened, 0.0).T
    logs = jnp.log(jnp.diag(factor)) + (innovation**2 + told * math.log(2 * math.pi)) / 2
    drift = jax.lax.stop_gradient(prior.drift + gain @ astray)
    belief = Normal(prior.mean + gain @ innovation, root, drift)

    sizes = jnp.abs(sensor.slope) @ jnp.abs(prior.mean) + jnp.abs(sensor.offset)
    losses = [
        _ratio(sizes, told * jnp.diag(factor)),
        _ratio(jnp.linalg.norm(heard, axis=1), jnp.linalg.norm(sensor.root, axis=1)),
        _ratio(jnp.abs(belief.mean), belief.std * (belief.std > 1e-5 * prior.std)),
    ]
    rounding = np.finfo(root.dtype).eps * jax.lax.stop_gradient(jnp.concatenate(losses)).max()
    total = jnp.where(contradicts.any(), -np.inf, -logs.sum())
    return Weighed(belief, total, innovation, rotation, rounding)


def _slack(prior: Normal, sensor: Affine) -> jax.Array:
    """How far rounding alone may put a reading from its forecast."""
    size = jnp.abs(sensor.slope) @ (jnp.abs(prior.mean) + prior.std) + jnp.abs(sensor.offset)
    return 64 * np.finfo(size.dtype).eps * size + jnp.abs(sensor.slope @ prior.drift)


def _ratio(sizes: jax.Array, widths: jax.Array) -> jax.Array:
    return jnp.where(widths > 0, sizes / widths, 0.0)
