"""From a swarm to its next states: blindly, and as a reading would have them."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxfd.continuous.monitored import MonitoredPlant
from jaxfd.continuous.noise import drawn, is_gaussian
from jaxfd.continuous.particles.dynamics import Dynamics, Parents
from jaxfd.continuous.particles.guide import Guide, fit_guide
from jaxfd.continuous.particles.moves import Seed
from jaxfd.continuous.particles.proposal import propose
from jaxfd.continuous.particles.swarm import Swarm, taken
from jaxfd.continuous.particles.tempering import Led, Traits, lead
from jaxfd.core.types import PyTree

FITTED = 64
"""The particles of each island that the guide is fitted to."""


class Children(NamedTuple):
    """A next state for each particle.

    Attributes:
        indices: those of their parents in the same island.
        parents: as they stood once they had been renewed.
        chances, log_weights: theirs.
        seeds, states: the draw.
        log_ratios: what the weight must be multiplied by, beside the reading's likelihood.
    """

    indices: jax.Array
    parents: Parents
    chances: jax.Array | None
    log_weights: jax.Array
    seeds: Seed | None
    states: jax.Array
    log_ratios: jax.Array


def draw_blindly(key: jax.Array, dynamics: Dynamics, swarm: Swarm) -> Children:
    """Children that owe nothing to the reading."""
    parents, shape = Parents(swarm.states, swarm.branches, swarm.rows), swarm.branches.shape
    indices = jnp.broadcast_to(np.arange(shape[1], dtype=np.int32), shape)
    seeds = dynamics.seeds(key, swarm.states.shape)
    drawn = dynamics.next_states(parents, seeds)
    return Children(indices, parents, swarm.chances, swarm.log_weights, seeds, *drawn)


def draw_toward(
    key: jax.Array, dynamics: Dynamics, blind: Children, turnover: jax.Array, seeded: bool
) -> tuple[Children, Led]:
    """Children that explain the reading, and their parents as they were led toward it.

    Args:
        key: for all of it.
        dynamics: the step's.
        blind: as `draw_blindly` gave them. Their seeds serve again for the first round.
        turnover: as in `Swarm`.
        seeded: whether to keep the seeds, which only a derivative needs.
    """
    (leading, drawing), guide = jax.random.split(key), _guide(dynamics, blind)
    led = _lead(leading, dynamics, guide, blind, turnover)
    parents = _parents(blind, led.parents, led.states)
    log_weights = led.log_weights - led.power * led.promise
    aimed = guide.aim(dynamics.still(parents))[0] if guide else None

    def one_round(key: jax.Array, count: jax.Array) -> tuple[PyTree, jax.Array, jax.Array]:
        fresh, steered = partial(dynamics.seeds, key, blind.states.shape), jnp.zeros(())
        seeds = jax.lax.cond(count == 0, lambda: blind.seeds, fresh)
        if guide and aimed is not None:
            normals, steered = guide.steer(jax.random.fold_in(key, 1), aimed, seeds.normals)
            seeds = seeds._replace(normals=normals)
        states, ratios = dynamics.next_states(parents, seeds)
        found = dynamics.explain(states, parents.branches)
        kept = seeds if seeded else None, states, found.fit
        return kept, found.fit, jnp.where(found.valid, ratios + steered, -np.inf)

    draws = propose(drawing, one_round, log_weights, led.promise, ~dynamics.missing)
    seeds, states, fit = draws.kept
    ratios = jnp.where(draws.log_sum > -np.inf, draws.log_mean - fit, -np.inf)
    return Children(led.parents, parents, led.chances, log_weights, seeds, states, ratios), led


def _guide(dynamics: Dynamics, blind: Children) -> Guide | None:
    """None unless each transition can be steered, and each reading is a plain value."""
    if not all(dynamics.steerable[1:]) or any(drawn(s) is not s for s in dynamics.sensors):
        return None
    some = jax.tree.map(lambda a: a[:, :: -(-a.shape[1] // FITTED)], blind)
    moved = dynamics.forecast(some.states, some.parents.branches)
    found = dynamics.still(some.parents), moved, some.seeds.normals
    still, moved, normals = jax.tree.map(lambda a: a.reshape(some.indices.size, -1), found)
    usable = jnp.isfinite(dynamics.reading) & (dynamics.steerable[0] | (dynamics.inputs.phase > 0))
    weights = jnp.exp(some.log_weights).ravel() + 0.1 / blind.indices.size
    return fit_guide(jnp.where(usable, dynamics.reading, np.nan), still, moved, normals, weights)


def _lead(
    key: jax.Array, dynamics: Dynamics, guide: Guide | None, blind: Children, turnover: jax.Array
) -> Led:
    model, branches = dynamics.model, dynamics.model.plant.branches
    # An edge with sensors of its own could explain what its mode cannot.
    by_mode = all(b.observation == branches[b.source].observation for b in branches)
    normal, marks = all(map(is_gaussian, dynamics.sensors)), jnp.asarray(_marks(model))

    @jax.jit
    def promise(indices: jax.Array, flat: jax.Array) -> jax.Array:
        if not (guide and by_mode):
            return jnp.zeros(indices.shape)
        return guide.promise(dynamics.still(_parents(blind, indices, flat)), normal)

    def traits(indices: jax.Array, chances: jax.Array | None) -> Traits:
        taken_branches, rows = taken(blind.parents[1:], indices)
        modes = dynamics.mode(taken_branches)
        kinds = modes * len(model.plant.transitions) + model.transition_of(taken_branches, rows)
        own = marks[rows].sum(-2) if chances is None else chances @ marks
        return Traits(2 * modes + dynamics.ended(rows).any(-1), kinds, own.astype(float))

    def label(indices: jax.Array, flat: jax.Array) -> jax.Array:
        return dynamics.label(flat, taken(blind.parents.branches, indices))

    flat = blind.parents.states.reshape(*blind.indices.shape, -1)
    start = Led.unmoved(
        blind.indices, flat, blind.chances, blind.log_weights, promise(blind.indices, flat)
    )
    return lead(
        key, start, turnover, traits, 2 * len(model.plant.mode_probabilities), promise, label
    )


def _parents(blind: Children, indices: jax.Array, flat: jax.Array) -> Parents:
    """Some of the same parents, at other states."""
    return Parents(flat.reshape(blind.states.shape), *taken(blind.parents[1:], indices))


def _marks(model: MonitoredPlant) -> np.ndarray:
    """For each row and each monitor: whether it is the fault, or else how far from the start."""
    columns: list[np.ndarray] = [np.zeros((model.rows, 0))]
    rows = np.arange(model.rows)
    for block in (block for block in model.blocks if block.monitor):
        columns.append(rows == block.fault)
        if (waiting := np.isin(rows, block.rows[1:]) & model.undecided).any():
            columns.append(waiting * np.cumsum(waiting) / waiting.sum())
    return np.column_stack(columns).astype(np.float32)
