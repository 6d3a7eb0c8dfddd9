"""Whether a swarm still stands for the belief. Islands cannot show a failing that they share."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxfd.continuous.noise import is_gaussian
from jaxfd.continuous.particles.advance import Children
from jaxfd.continuous.particles.dynamics import Dynamics, Parents
from jaxfd.continuous.particles.swarm import Swarm, moments, select, worth
from jaxfd.continuous.readings import best_log_densities, log_densities, parts
from jaxfd.continuous.rounding import MOST_ROUNDING, rounding
from jaxfd.core.status import Status, first_of

MIN_EFFECTIVE = 20
"""A collapse is an effective sample size under this, or under a twentieth of the particles."""

USUAL, WORST, UNEXPLAINED = 4.0, 12.0, 16.0
"""A reading counts as unexplained by as much as its best log density falls short of a perfect fit,
less the first of these and up to the second. The third, summed over steps, is a collapse."""

MOST_PULL, MOST_AT_ONCE = 4.5, 3.0
"""The standard deviations that readings may drag the swarm, and the most that one counts as."""

INVALID = 0.01
"""The weight, in particles, that may lie where the model is not valid. It is dropped."""

PRESSED = 2.0
"""The pull from which a swarm may be running out of tail."""


class Health(NamedTuple):
    """A swarm's, once it has taken a reading.

    Attributes:
        unusable: the reading's status.
        effective: what the particles are worth.
        unexplained, pull, fading: as in `Swarm`.
    """

    unusable: jax.Array
    effective: jax.Array
    unexplained: jax.Array
    pull: jax.Array
    fading: jax.Array


def examine(
    dynamics: Dynamics, swarm: Swarm, unseeing: Children, seeing: Children, astray: jax.Array
) -> Health:
    """That of the children that were drawn for a reading, which may have been led `astray`."""
    fits = dynamics.explain(seeing.states, seeing.parents.branches).fit
    joint = seeing.log_weights + seeing.log_ratios + fits
    weights = jax.nn.softmax(joint, 1)
    # Fresh noise would hide that the parents are copies of a few.
    effective = jnp.minimum(
        *(effective_size(joint, weights, x) for x in (seeing.states, seeing.parents.states))
    )
    best = jnp.where(joint > -np.inf, fits, -np.inf).argmax()
    best = seeing.states.reshape(joint.size, *seeing.states.shape[2:])[best]
    more = jnp.minimum(_shortfall(dynamics, best), WORST)
    unexplained = jnp.clip(swarm.unexplained + more - USUAL, 0, UNEXPLAINED + USUAL / 2)
    pull, fading = pulled(dynamics, swarm, unseeing.states, weights, seeing.parents)

    missing, lost = dynamics.missing, ~(effective >= min(MIN_EFFECTIVE, joint.size / 20))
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
        *select(missing | (unusable != 0), (swarm.pull, swarm.fading), (pull, fading)),
    )


def fatal_status(
    dynamics: Dynamics,
    unseeing: Children,
    children: Children,
    valid: jax.Array,
    weights: jax.Array,
    std: jax.Array,
) -> jax.Array:
    """The status of what would have failed with no reading too.

    Args:
        dynamics, unseeing: the step's, and its blind children.
        children, valid, weights, std: those that go on, where all is defined, and their belief.
    """

    def share(which: jax.Array, own: Children) -> jax.Array:
        return (jax.nn.softmax(own.log_weights + own.log_ratios, 1) * which).sum()

    could = dynamics.explain(unseeing.states, unseeing.parents.branches).valid
    invalid = share(~could, unseeing) + share(~valid, children)
    # In a forecast, what has failed may grow past all precision.
    counts = jnp.where(dynamics.missing & dynamics.ended(children.parents.rows).all(-1), 0, weights)
    likeliest = children.states.reshape(weights.size, *std.shape)[counts.argmax()]
    lost = rounding(dynamics.model, likeliest, dynamics.inputs.current, std) * (counts.max() > 0)
    return first_of(
        (lost > MOST_ROUNDING, Status.IMPRECISE),
        (~(invalid <= INVALID / weights.shape[1]), Status.INVALID_MODEL),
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


def pulled(
    dynamics: Dynamics, swarm: Swarm, moved: jax.Array, weights: jax.Array, parents: Parents
) -> tuple[jax.Array, jax.Array]:
    """How far the belief now lies in the tail of an earlier swarm, and the new `Swarm.fading`.

    Each reading's shift of the parents is added, in their standard deviations. The sum fades as
    readings narrow the belief and as the plant forgets, so on the model's own data it stays near 1.

    Args:
        dynamics: the step's.
        swarm: the parents before the reading.
        moved: their next states, drawn blindly.
        weights, parents: the parents after it.
    """
    old, overlap = jnp.exp(swarm.log_weights), jnp.ones(())
    if names := dynamics.model.plant.mode_names:
        # Each mode has particles of its own, so a shift from one to another is no pull.
        modes = dynamics.mode(swarm.branches), dynamics.mode(parents.branches)
        was, now = (
            (own[..., None] * (mode[..., None] == np.arange(len(names)))).sum(1)
            for own, mode in zip((old, weights), modes, strict=True)
        )
        old *= jnp.take_along_axis(jnp.where(was > 0, now / was, 0.0), modes[0], 1)
        overlap = jnp.minimum(was, now).sum(1).mean()
    (before, wide, _), (after, narrow, _) = (
        moments(old, swarm.states),
        moments(weights, parents.states),
    )
    ahead, later, _ = moments(old, moved)
    products = (swarm.states.reshape(*old.shape, -1) - before) * (
        moved.reshape(*old.shape, -1) - ahead
    )
    kept = jnp.nan_to_num(jnp.nansum(old[..., None] * products, 1).mean(0) / jnp.sqrt(wide * later))
    shift = jnp.clip((after - before) * jax.lax.rsqrt(wide), -MOST_AT_ONCE, MOST_AT_ONCE)
    # A swarm that is pressed against its own edge narrows too, without having learned anything.
    fading = jnp.nan_to_num(jnp.minimum(jnp.abs(kept) * jnp.sqrt(narrow / wide), 1))
    pressed = jnp.abs(swarm.pull) > PRESSED
    least = jnp.where(pressed, jnp.maximum(fading, swarm.fading), fading)
    pull = jnp.sign(kept) * overlap * least * swarm.pull + kept * shift
    pull = jnp.where(wide > (64 * np.finfo(wide.dtype).eps * before) ** 2, jnp.nan_to_num(pull), 0)
    return pull, jnp.where(pressed, swarm.fading, (swarm.fading + fading) / 2)


def _shortfall(dynamics: Dynamics, x: jax.Array) -> jax.Array:
    """How badly a state explains a sensor with heavy tails, which would leave the weights even."""
    reading, u, found = dynamics.reading, dynamics.inputs.current, []
    for sensors in (each(x, u) for each in dynamics.model.plant.observations):
        logs = (f(sensors, reading) for f in (best_log_densities, log_densities))
        gaps = [
            (best - own).max() - math.prod(part.event_shape) // 2
            for part, best, own in zip(parts(sensors), *logs, strict=True)
            if not is_gaussian(part)
        ]
        found.append(jnp.max(jnp.array([0.0, *gaps])))
    return jnp.nan_to_num(jnp.stack(found).min())
