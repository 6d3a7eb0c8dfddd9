"""Draws of the whole path from a particle filter, from its last step to its first.

A path follows a particle to its parent. Left at that, all paths would merge in a few ancestors, so
a path may cross to a particle close by. It is then a little off that particle, as it also is where
a parent was renewed. The swarm's regression of parents on children carries that offset back, which
needs no density, and keeps a constant in the state constant.
"""

from functools import partial
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxfd.continuous.drawn_paths import PathSmoother, resampled
from jaxfd.continuous.particles.step import LAGGING, SHARED
from jaxfd.continuous.particles.swarm import Swarm, taken
from jaxfd.core.arrays import default_float, repeat_leading
from jaxfd.core.keys import as_key
from jaxfd.core.types import PyTree
from jaxfd.detect.inputs import StepInputs
from jaxfd.detect.smoother import Back, Taped

CROSSING = 0.03
"""The share of the paths that crosses at a step. It decides how close is close."""


class Message(NamedTuple):
    """Each path at one step, as (islands, draws, ...): its particle, flat state and weight."""

    particle: jax.Array
    states: jax.Array
    weights: jax.Array


class ParticleSmoother(PathSmoother[PyTree]):
    """There is a path for each particle of the last step, with that particle's weight."""

    shared: ClassVar = SHARED

    def blank(self, engine: PyTree, belief: Swarm) -> Message:
        """Zeros."""
        shape, dtype = (self.islands, self.draws), default_float()
        states = np.zeros((*shape, self.model.plant.dimensions), dtype)
        one = np.zeros(shape, np.int32), states, np.zeros(shape, dtype)
        return Message._make(repeat_leading(one, belief.turnover.shape))

    def _backward(
        self, prepared: StepInputs, step: Taped, message: Message, last: jax.Array
    ) -> Back:
        swarm: Swarm = step.after
        plant, shape = self.model.plant, message.states.shape
        own, origins = swarm.states.reshape(shape), step.notes.origins.reshape(shape)
        first = jnp.broadcast_to(np.arange(self.draws, dtype=np.int32), shape[:2])
        start = Message(first, own, jnp.exp(swarm.log_weights))
        particle, states, weights = jax.tree.map(partial(jnp.where, last), start, message)

        modes = jnp.array([b.target for b in plant.branches], jnp.int32)[swarm.branches]
        each = np.arange(len(plant.mode_probabilities))[:, None, None]
        logs = jnp.where(modes == each, swarm.log_weights, -np.inf)
        whitenings, gains = jax.vmap(partial(_regression, own, origins))(logs)
        modes = taken(modes, particle)
        particle = self._cross(swarm, particle, states, partial(_by_mode, whitenings, modes))

        # Where a fault changes the plant, a path must read what its particles read.
        near, branches, origin = taken((own, swarm.branches, origins), particle)
        read = near if plant.after_fault else states
        results = self._along(read, branches, weights, prepared.current)
        masses = jax.vmap(partial(jax.ops.segment_sum, num_segments=self.draws))(weights, particle)
        scarcity = ((masses / self.islands) ** 2).sum()
        lag = jnp.maximum(jnp.abs(swarm.pull).max() - LAGGING, 0)
        results |= {"doubt": jnp.stack([scarcity, lag]), "effective_sample_size": 1 / scarcity}

        # A variable that is a whole number may have to be one, and none leaves the swarm's range.
        moved = origin + jnp.nan_to_num(_by_mode(gains, modes, states - near))
        alive = (swarm.log_weights > -np.inf)[..., None]
        low, high = (
            origins.min((0, 1), initial=np.inf, where=alive),
            origins.max((0, 1), initial=-np.inf, where=alive),
        )
        earlier = jnp.where(origin == origin.round(), origin, jnp.clip(moved, low, high))
        return Back(Message(taken(step.notes.parents, particle), earlier, weights), results)

    def _cross(
        self, swarm: Swarm, particle: jax.Array, states: jax.Array, whiten: PyTree
    ) -> jax.Array:
        """Each path's particle, or another with a chance that falls with its distance."""
        choosing, deciding = jax.random.split(jax.random.fold_in(as_key(swarm.key), 1))
        other = resampled(choosing, jnp.exp(swarm.log_weights), self.draws)
        kinds = jnp.concatenate([self._flows(swarm.branches)[..., None], swarm.rows], -1)
        there = taken(swarm.states.reshape(states.shape), other)
        alike = (taken(kinds, particle) == taken(kinds, other)).all(-1)
        whole = (there == there.round()) | (states == states.round())
        alike &= (~whole | (there == states)).all(-1)
        sharpness = (CROSSING ** (-2 / states.shape[-1]) - 1) / 4
        chance = jnp.exp(-sharpness * (whiten(states - there) ** 2).sum(-1))
        crosses = alike & (jax.random.uniform(deciding, chance.shape) < chance)
        return jnp.where(crosses, other, particle)


def _regression(
    states: jax.Array, origins: jax.Array, log_weights: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The matrices that take an offset of a state to unit variance, and to that of its origin."""
    weights = jnp.nan_to_num(jax.nn.softmax(log_weights.ravel()))[:, None]

    def centred(values: jax.Array) -> jax.Array:
        values = values.reshape(len(weights), -1)
        values = jnp.where(weights > 0, values - values[weights.argmax()], 0.0)
        return (values - (weights * values).sum(0)) * jnp.sqrt(weights)

    own, before = centred(states), centred(origins)
    sizes = jnp.linalg.norm(own, axis=0)
    inverse = jnp.where(sizes > 0, 1 / sizes, 0.0)
    own *= inverse
    values, vectors = jnp.linalg.eigh(jnp.nan_to_num(own.T @ own))
    wide = values > 100 * np.finfo(values.dtype).eps * len(values)
    whitening = vectors * jnp.where(wide, jax.lax.rsqrt(values), 0.0)
    gain = whitening @ whitening.T @ (own.T @ before)
    return inverse[:, None] * whitening, inverse[:, None] * gain


def _by_mode(matrices: jax.Array, modes: jax.Array, offsets: jax.Array) -> jax.Array:
    return jax.lax.select_n(
        jnp.broadcast_to(modes[..., None], offsets.shape), *(offsets @ each for each in matrices)
    )
