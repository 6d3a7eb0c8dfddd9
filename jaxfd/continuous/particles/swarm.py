"""What a particle filter carries from one step to the next."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxfd.core.types import T


class Swarm(NamedTuple):
    """The particles of one run. The first five have the axes (islands, particles of one, ...).

    Attributes:
        states: each particle's.
        log_weights: normalised within each island.
        branches: the branch that it took last.
        rows: its row under each requirement.
        chances: its probability of each row, or None where `rows` has to serve.
        key: the data of the key for the next step.
        turnover: the share of the particles that copies have replaced since the last renewal.
        unexplained: how far the last readings have been beyond the reach of every particle.
        pull: how far those have dragged each state variable, as `pulled` gives it.
        fading: the share of that pull which a step usually leaves.
    """

    states: jax.Array
    log_weights: jax.Array
    branches: jax.Array
    rows: jax.Array
    chances: jax.Array | None
    key: jax.Array
    turnover: jax.Array
    unexplained: jax.Array
    pull: jax.Array
    fading: jax.Array


def taken(tree: T, chosen: jax.Array) -> T:
    """Some entries of each island, by their indices in it."""
    take = jax.vmap(lambda leaf, own: leaf.at[own].get(mode="promise_in_bounds"))
    return jax.tree.map(lambda leaf: take(leaf, chosen), tree)


def select(which: jax.Array, new: T, old: T) -> T:
    """`new` for the particles where `which` holds, and `old` for the others."""

    def one(a: jax.Array, b: jax.Array) -> jax.Array:
        return jnp.where(jnp.expand_dims(which, range(which.ndim, a.ndim)), a, b)

    return jax.tree.map(one, new, old)


def worth(log_weights: jax.Array) -> jax.Array:
    """The effective number of particles, by their weights alone, along the last axis."""
    weights = jnp.exp(log_weights - log_weights.max(-1, keepdims=True))
    return jnp.nan_to_num(weights.sum(-1) ** 2 / (weights**2).sum(-1))


def moments(weights: jax.Array, states: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The mean and the variance of the states, flat, and each island's own mean less that one."""
    states = jnp.where(weights[..., None] > 0, states.reshape(*weights.shape, -1), 0.0)
    origin = jax.lax.stop_gradient(states[0, jnp.argmax(weights[0])])
    own = (weights[..., None] * (states - origin)).sum(1)
    shift = own.mean(0)
    variance = (weights[..., None] * (states - origin - shift) ** 2).sum(1).mean(0)
    return origin + shift, variance, own - shift
