"""Where a reading falls among those that a belief expected, whichever engine holds that."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtr

from jaxfd.continuous.noise import drawn, is_gaussian
from jaxfd.continuous.outline import centre, spread
from jaxfd.continuous.readings import parts, sample_reading
from jaxfd.continuous.system import Observation, Plant
from jaxfd.core.arrays import total
from jaxfd.core.types import Inputs

RIVALS = 255
"""The readings that are drawn to rank the real one among, where its sensor is not normal."""


class Outlook(NamedTuple):
    """One run's belief before a reading, as weighted points or normal distributions.

    Attributes:
        weights, modes: those of each.
        means: their states, flat.
        roots: those of their covariances, if they have any.
    """

    weights: jax.Array
    modes: jax.Array
    means: jax.Array
    roots: jax.Array | None = None


def tails_of(
    plant: Plant, smooth: bool, u: Inputs, outlook: Outlook, y: jax.Array, time: jax.Array
) -> jax.Array:
    """For each component of a reading, the probabilities of a lower one and of a higher.

    The outlook is `smooth` if a sum over it holds in the far tails too, as one over draws does not.
    """
    numbers, origin = y[:-1] if plant.outputs else y, jnp.zeros(plant.state_shape)
    sensors = [part for each in plant.observations for part in parts(each(origin, u))]
    guards = jax.vmap(lambda x: plant.guards(x.reshape(plant.state_shape), u))(outlook.means).T
    own = np.array([[branch.source] for branch in plant.branches]) == outlook.modes
    weights = jnp.maximum(jnp.nan_to_num(outlook.weights * guards * own), 0.0)
    used = np.array([branch.observation for branch in plant.branches])
    weights = jnp.stack([weights[used == i].sum(0) for i in range(len(plant.observations))])
    weights /= weights.sum()
    if any(drawn(part) is not part for part in sensors) or not _can_draw(plant, u):
        found = jnp.full((len(numbers), 2), np.nan)
    elif smooth and all(map(is_gaussian, sensors)):
        each = zip(plant.observations, weights, strict=True)
        found = total(_normal(plant, h, u, outlook._replace(weights=w), numbers) for h, w in each)
    else:
        bits = jax.lax.bitcast_convert_type(numbers.astype(np.float32), np.uint32).sum()
        key = jax.random.fold_in(jax.random.fold_in(jax.random.key(0), time), bits)
        found = _ranked(plant, key, u, outlook._replace(weights=weights), numbers)
    found = jnp.where(jnp.isnan(numbers)[:, None], np.nan, found)
    return jnp.pad(found, [(0, len(y) - len(numbers)), (0, 0)], constant_values=np.nan)


def _can_draw(plant: Plant, u: Inputs) -> bool:
    """A sensor of the user's own may have only a density."""
    try:
        for observation in plant.observations:
            sample_reading(jax.random.key(0), observation(jnp.zeros(plant.state_shape), u))
    except NotImplementedError:
        return False
    return True


def _normal(
    plant: Plant, sensor: Observation, u: Inputs, outlook: Outlook, y: jax.Array
) -> jax.Array:
    """In closed form. Only an engine for linear sensors gives roots."""

    def shape(flat: jax.Array) -> tuple[jax.Array, ...]:
        own = parts(sensor(flat.reshape(plant.state_shape), u))
        return tuple(jnp.hstack([jnp.ravel(f(part)) for part in own]) for f in (centre, spread))

    middles, widths = jax.vmap(shape)(outlook.means)
    if outlook.roots is not None:
        slope = jax.jacfwd(shape)(outlook.means[0])[0]
        widths = jnp.sqrt(widths**2 + ((slope @ outlook.roots) ** 2).sum(-1))
    z = (y - middles) / widths
    chances = jnp.nan_to_num(ndtr(jnp.stack([z, -z], -1)))
    return (outlook.weights[:, None, None] * chances).sum(0)


def _ranked(plant: Plant, key: jax.Array, u: Inputs, outlook: Outlook, y: jax.Array) -> jax.Array:
    """By the rank among draws, which is exactly uniform. The weights have an axis of sensors."""
    choosing, moving, reading = jax.random.split(key, 3)
    weights = outlook.weights.ravel()
    chosen = jax.random.choice(choosing, len(weights), (RIVALS,), p=weights)
    sensor, which = jnp.divmod(chosen, len(outlook.means))
    states = outlook.means[which]
    if outlook.roots is not None:
        normals = jax.random.normal(moving, (RIVALS, 1, outlook.roots.shape[-1]))
        states += (outlook.roots[which] * normals).sum(-1)

    def draw(key: jax.Array, flat: jax.Array, index: jax.Array) -> jax.Array:
        each = [
            sample_reading(key, h(flat.reshape(plant.state_shape), u)) for h in plant.observations
        ]
        return jax.lax.select_n(index.astype(np.int32), *each)

    rivals = jax.vmap(draw)(jax.random.split(reading, RIVALS), states, sensor)
    return jnp.stack([(rivals < y).sum(0), (rivals > y).sum(0)], -1) / (RIVALS + 1)
