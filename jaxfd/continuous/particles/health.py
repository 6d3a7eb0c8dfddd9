"""Whether a swarm still stands for the belief. Islands cannot show a failing that they share."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxfd.continuous.noise import is_gaussian
from jaxfd.continuous.particles.advance import Advance, Children
from jaxfd.continuous.particles.swarm import Swarm, moments, taken, worth
from jaxfd.continuous.readings import best_log_densities, log_densities, parts
from jaxfd.continuous.system import Plant
from jaxfd.core.status import Status, first_of
from jaxfd.core.types import Inputs

MIN_EFFECTIVE = 20
"""A collapse is an effective sample size under this, or under a twentieth of the particles."""

USUAL, WORST, UNEXPLAINED = 4.0, 12.0, 16.0
"""A reading counts as unexplained by as much as its best log density falls short of a perfect fit,
less the first of these and up to the second. The third, summed over steps, is a collapse."""

MOST_PULL, MOST_AT_ONCE = 4.5, 3.0
"""The standard deviations that readings may drag the swarm, and the most that one counts as."""

PRESSED = 2.0
"""The pull from which a swarm may be running out of tail."""


class Health(NamedTuple):
    """A swarm's, once it has taken a reading.

    Attributes:
        unusable: the reading's status.
        effective: what the particles are worth.
        unexplained, pull: as in `Swarm`.
    """

    unusable: jax.Array
    effective: jax.Array
    unexplained: jax.Array
    pull: jax.Array


def examine(advance: Advance, unseeing: Children, seeing: Children, astray: jax.Array) -> Health:
    """That of the children that were drawn for a reading, which may have been led `astray`."""
    swarm, y = advance.swarm, advance.y
    guards, logs, _ = advance.explain(seeing.states, taken(swarm.branches, seeing.parents))
    fits = jax.nn.logsumexp(guards + logs, -1)
    joint = seeing.log_weights + seeing.log_ratios + fits
    weights = jax.nn.softmax(joint, 1)
    # Fresh noise would hide that the parents are copies of a few.
    effective = jnp.minimum(
        *(effective_size(joint, weights, x) for x in (seeing.states, seeing.sources))
    )
    best = jnp.where(joint > -np.inf, fits, -np.inf).argmax()
    best = seeing.states.reshape(joint.size, *seeing.states.shape[2:])[best]
    more = jnp.minimum(_shortfall(advance.model.plant, best, advance.inputs.current, y), WORST)
    unexplained = jnp.clip(swarm.unexplained + more - USUAL, 0, UNEXPLAINED + USUAL / 2)
    pull = pulled(swarm, unseeing.states, weights, seeing.sources)

    missing, lost = jnp.isnan(y).all(), ~(effective >= min(MIN_EFFECTIVE, joint.size / 20))
    lost |= astray | (unexplained > UNEXPLAINED) | (jnp.abs(pull) > MOST_PULL).any()
    unusable = first_of(
        (missing, Status.OK),
        ((joint == -np.inf).all(), Status.IMPOSSIBLE_READING),
        (lost, Status.PARTICLES_COLLAPSED),
    )
    return Health(
        unusable,
        jnp.nan_to_num(effective),
        jnp.where(missing, swarm.unexplained, unexplained),
        jnp.where(missing | (unusable != 0), swarm.pull, pull),
    )


def effective_size(log_weights: jax.Array, weights: jax.Array, states: jax.Array) -> jax.Array:
    """How many independent draws the particles are worth.

    Even weights prove nothing if the particles are near copies of a few. The islands' means then
    differ by more than those of so many draws would.
    """
    mean, variance, own = moments(weights, states)
    floor = (64 * np.finfo(mean.dtype).eps * mean) ** 2 + 1e-30
    ratios = (variance + floor * states.shape[1]) / (own.var(0, ddof=1) + floor)
    by_weights = len(own) / (1 / worth(log_weights)).sum()
    return jax.lax.stop_gradient(len(own) * jnp.minimum(ratios.min(), by_weights))


def pulled(swarm: Swarm, moved: jax.Array, weights: jax.Array, sources: jax.Array) -> jax.Array:
    """How far the belief now lies out in the tail of an earlier swarm, which had few there.

    Each reading's shift of the parents is added, in their standard deviations. The sum fades as
    readings narrow the belief and as the plant forgets, so on the model's own data it stays near 1.

    Args:
        swarm: the parents before the reading.
        moved: their next states, drawn blindly.
        weights, sources: the parents after it.
    """
    old = jnp.exp(swarm.log_weights)
    (before, wide, _), (after, narrow, _) = moments(old, swarm.states), moments(weights, sources)
    ahead, later, _ = moments(old, moved)
    products = (swarm.states.reshape(*old.shape, -1) - before) * (
        moved.reshape(*old.shape, -1) - ahead
    )
    kept = jnp.nan_to_num(jnp.nansum(old[..., None] * products, 1).mean(0) / jnp.sqrt(wide * later))
    shift = jnp.clip((after - before) * jax.lax.rsqrt(wide), -MOST_AT_ONCE, MOST_AT_ONCE)
    # A swarm that is pressed against its own edge narrows too, without having learned anything.
    pressed = (jnp.abs(swarm.pull) > PRESSED) & (shift * swarm.pull > 0)
    fading = jnp.where(pressed, 1.0, jnp.sqrt(jnp.minimum(narrow / wide, 1)))
    pull = jnp.clip(kept, -1, 1) * (fading * swarm.pull + shift)
    return jnp.where(
        wide > (64 * np.finfo(wide.dtype).eps * before) ** 2, jnp.nan_to_num(pull), 0.0
    )


def _shortfall(plant: Plant, x: jax.Array, u: Inputs, y: jax.Array) -> jax.Array:
    """How badly a state explains a sensor with heavy tails, which would leave the weights even."""
    reading, found = y[:-1] if plant.outputs else y, []
    for sensors in (each(x, u) for each in plant.observations):
        logs = (f(sensors, reading) for f in (best_log_densities, log_densities))
        gaps = [
            (best - own).max() - math.prod(part.event_shape) // 2
            for part, best, own in zip(parts(sensors), *logs, strict=True)
            if not is_gaussian(part)
        ]
        found.append(jnp.max(jnp.array([0.0, *gaps])))
    return jnp.nan_to_num(jnp.stack(found).min())
