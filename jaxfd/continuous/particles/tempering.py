"""Leading the particles toward a reading by stages, before they move, and renewing them at each.

Taken at once, a sharp or surprising reading would leave a few copies of a few particles.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxfd.continuous.particles.renewal import renew
from jaxfd.continuous.particles.resampling import resample_islands
from jaxfd.continuous.particles.swarm import moments, taken, worth
from jaxfd.core.types import PyTree

MAX_STAGES = 40

KEPT = 0.5
"""The share of the particles' worth that one stage leaves, and that a step may leave unstaged."""

STALE = 0.3
"""The turnover from which the particles are renewed even so."""

FURTHEST = 6.0
"""The standard deviations that they may be led. Past those, the normal fit is a mere guess."""


class Traits(NamedTuple):
    """What the stages need to know of some particles.

    Attributes:
        strata: as for `resample_islands`.
        kinds: those of one kind move alike, and only one kind is renewed at a time.
        marks: as for `renew`.
    """

    strata: jax.Array
    kinds: jax.Array
    marks: jax.Array


class Led(NamedTuple):
    """The particles after some stages. They stand for the same belief as before.

    Attributes:
        stages: their number.
        power: the share of the `promise` that has been taken in.
        parents: the particle of the same island that each comes from.
        states: flat.
        chances: as in `Swarm`.
        log_weights: with that share of the promise in them.
        promise: as the function of that name gives it.
        astray: whether they have been led past `FURTHEST`.
    """

    stages: jax.Array
    power: jax.Array
    parents: jax.Array
    states: jax.Array
    chances: jax.Array | None
    log_weights: jax.Array
    promise: jax.Array
    astray: jax.Array

    @classmethod
    def unmoved(cls, *fields: PyTree) -> "Led":
        """Those before the first stage, from the fields between `power` and `astray`."""
        return cls._make([jnp.int32(0), jnp.zeros((), float), *fields, jnp.array(False)])


def lead(
    key: jax.Array,
    start: Led,
    turnover: jax.Array,
    traits: Callable[[jax.Array, jax.Array | None], Traits],
    strata: int,
    promise: Callable[[jax.Array, jax.Array], jax.Array],
    label: Callable[[jax.Array, jax.Array], jax.Array],
) -> Led:
    """As many stages as are needed, which is often none.

    Args:
        key: for all of them.
        start: the particles as they are.
        turnover: as in `Swarm`.
        traits, strata: from parents and chances to those, and the number of strata.
        promise: from parents and flat states to a guess at the reading's log-likelihood.
        label: from the same to what `renew` may not change.
    """
    origin, variance, _ = moments(jnp.exp(start.log_weights), start.states)

    def left(now: Led, power: jax.Array) -> jax.Array:
        return (worth(now.log_weights + power * now.promise) / worth(now.log_weights)).mean()

    def unfinished(now: Led) -> jax.Array:
        stale = (now.stages == 0) & (turnover > STALE)
        return stale | (left(now, 1 - now.power) < KEPT) & (now.stages < MAX_STAGES) & ~now.astray

    def stage(now: Led) -> Led:
        choosing, picking, moving = jax.random.split(jax.random.fold_in(key, now.stages), 3)
        power = jax.lax.while_loop(
            lambda power: (left(now, power) < KEPT) & (power > 1e-12),
            lambda power: power / 2,
            1 - now.power,
        )
        logs, own = now.log_weights + power * now.promise, traits(now.parents, now.chances).strata
        chosen, logs, _ = resample_islands(choosing, logs, own, strata, now.states)
        parents, states, chances = taken((now.parents, now.states, now.chances), chosen)
        (_, kinds, marks), weights = traits(parents, chances), jax.nn.softmax(logs, 1)
        kind = kinds[0, jax.random.choice(picking, kinds.shape[1], p=weights[0])]
        states, chances = renew(
            moving, states, weights * (kinds == kind), chances, marks, lambda x: label(parents, x)
        )
        mean = moments(weights, states)[0]
        astray = ((mean - origin) ** 2 > FURTHEST**2 * variance + (1e-5 * origin) ** 2).any()
        found = parents, states, chances, logs, promise(parents, states)
        return Led(now.stages + 1, now.power + power, *found, astray)

    return jax.lax.while_loop(unfinished, stage, start)
