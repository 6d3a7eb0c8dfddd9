"""One reading from one sensor or several, with some or all components missing."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from jaxfd.continuous.densities import log_density
from jaxfd.continuous.noise import Noise, Sensors, bare, drawn, is_discrete, is_elementwise
from jaxfd.continuous.outline import humps, typical
from jaxfd.core.arrays import default_float, matmul, total


def parts(sensors: Sensors) -> list[Noise]:
    """The independent sensors whose readings are joined in one vector."""
    return list(sensors) if isinstance(sensors, tuple | list) else [sensors]


def reading_shape(sensors: Sensors) -> tuple[int, ...]:
    """The shape of one reading."""
    shapes = [part.shape() for part in parts(sensors)]
    return (sum(map(math.prod, shapes)),) if isinstance(sensors, tuple | list) else shapes[0]


def _columns(sensors: Sensors) -> list[np.ndarray]:
    """Where each sensor's components lie in the flattened reading."""
    sizes = [math.prod(part.shape()) for part in parts(sensors)]
    pieces = np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])
    return [piece.reshape(part.shape()) for piece, part in zip(pieces, parts(sensors), strict=True)]


def inseparable(sensors: Sensors) -> list[np.ndarray]:
    """The groups of components that must be all present or all missing."""
    return [
        group
        for part, columns in zip(parts(sensors), _columns(sensors), strict=True)
        if not (is_elementwise(part) or isinstance(bare(part), dist.MultivariateNormal))
        for group in columns.reshape(-1, math.prod(bare(part).event_shape))
    ]


def sample_reading(key: jax.Array, sensors: Sensors) -> jax.Array:
    """A flat reading. Each sensor has its own key, so adding one leaves the others' noise alone."""
    if any(drawn(part).shape() != part.shape() for part in parts(sensors)):
        raise ValueError(
            "a reading that is an interval cannot be simulated, since the model does not say how "
            "its ends are chosen: simulate the plant with the uncensored sensor"
        )
    draws = [part.sample(jax.random.fold_in(key, i)) for i, part in enumerate(parts(sensors))]
    return jnp.concatenate([jnp.ravel(draw).astype(default_float()) for draw in draws])


def reading_log_density(sensors: Sensors, reading: jax.Array) -> jax.Array:
    """log h(y | x, u) of a flat reading, over the components that are not NaN."""
    return total(logs.sum() for logs in log_densities(sensors, reading))


def log_densities(sensors: Sensors, reading: jax.Array) -> list[jax.Array]:
    """For each sensor, that of each independent component."""
    return list(map(_observed_log_density, parts(sensors), split(sensors, reading)))


def best_log_densities(sensors: Sensors, reading: jax.Array) -> list[jax.Array]:
    """About the highest that those could be, for a reading that lacks the same components."""
    found = []
    for part, value in zip(parts(sensors), split(sensors, reading), strict=True):
        if drawn(part).shape() != part.shape():  # An interval has a probability.
            found.append(jnp.zeros(drawn(part).shape()))
            continue
        values = jnp.where(
            jnp.isnan(value), jnp.nan, jnp.concatenate([humps(part)[0], typical(part)[None]])
        )
        values = jnp.round(values) if is_discrete(part) else values
        found.append(jax.vmap(partial(_observed_log_density, part))(values).max(0))
    return found


def split(sensors: Sensors, reading: jax.Array) -> list[jax.Array]:
    """Each sensor's part of a flat reading, in its own shape."""
    return [reading[at.flat[0] : at.flat[-1] + 1].reshape(at.shape) for at in _columns(sensors)]


def _observed_log_density(noise: Noise, value: jax.Array) -> jax.Array:
    seen, plain = ~jnp.isnan(value), bare(noise)
    usual = typical(noise)
    if usual.shape != value.shape:  # the two ends of an interval
        usual = usual[..., None]
    value = jnp.where(seen, value, usual)
    if is_elementwise(noise):
        return jnp.where(seen, log_density(noise, value), 0.0)
    if isinstance(plain, dist.MultivariateNormal):
        # Each missing component becomes an independent unit normal, seen at its mean.
        covariance = matmul(plain.scale_tril, jnp.swapaxes(plain.scale_tril, -1, -2))
        both = seen[..., :, None] & seen[..., None, :]
        factor = jnp.linalg.cholesky(jnp.where(both, covariance, jnp.eye(value.shape[-1])))
        marginal = dist.MultivariateNormal(jnp.where(seen, plain.loc, value), scale_tril=factor)
        return log_density(marginal, value) + (~seen).sum(-1) * math.log(2 * math.pi) / 2
    seen = seen.reshape(*value.shape[: value.ndim - len(plain.event_shape)], -1)
    unusable = jnp.where(seen.any(-1), jnp.nan, 0.0)
    return jnp.where(seen.all(-1), log_density(noise, value), unusable)
