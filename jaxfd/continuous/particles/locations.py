"""Each particle's probability of each monitor location, shared with particles that resemble it.

If a particle only had the location of its own path, sampling noise would move mass between the
locations at every step, and P(fault) would wander for good. Here each new state also takes from a
second parent that could have led to it, so the noise is forgotten as the plant forgets. Taking from
each in proportion to its weight times its transition density leaves the posterior unchanged.
"""

import jax
import jax.numpy as jnp
import numpy as np

from jaxfd.continuous.densities import has_known_density, log_density
from jaxfd.continuous.monitored import MonitoredPlant
from jaxfd.continuous.noise import drawn
from jaxfd.continuous.particles.advance import Children
from jaxfd.core.arrays import default_float
from jaxfd.core.types import Inputs, PyTree
from jaxfd.detect.inputs import StepInputs

MAX_ROWS = 1024
"""With more locations than this, a particle has only that of its own path."""

MAX_MULTIPLIED = 256
"""The most entries in a table that is applied as one matrix for each letter."""


class Locations:
    """What is done to an array of shape (particles, rows).

    Attributes:
        useful: whether particles can share at all. It takes a transition with a density, and a
            monitor that does not change the dynamics.
    """

    def __init__(self, model: MonitoredPlant) -> None:
        self._model, plant = model, model.plant
        self._has_density: list[bool] = []
        watched = any(block.monitor is not None for block in model.blocks)
        if watched and model.rows <= MAX_ROWS and plant.after_fault is None:
            x = np.zeros(plant.state_shape, default_float())
            jax.eval_shape(self._find_densities, x, plant.input_template)
        self.useful = any(self._has_density)

    def _find_densities(self, x: jax.Array, u: Inputs) -> None:
        noises = [transition(x, u) for transition in self._model.plant.transitions]
        self._has_density = [has_known_density(drawn(noise), x) for noise in noises]

    def initial(self) -> np.ndarray:
        """One particle's row before the first step."""
        rows = np.arange(self._model.rows)
        return np.isin(rows, self._model.initial_rows).astype(default_float())

    def restart(self, chances: jax.Array, which: jax.Array) -> jax.Array:
        """Restart some monitors, of shape (runs, requirements), in every particle of each run."""
        owners = [i for i, block in enumerate(self._model.blocks) for _ in block.rows]
        return jnp.where(which[:, None, None, np.array(owners)], self.initial(), chances)

    def carried(self, key: jax.Array, children: Children, inputs: StepInputs) -> jax.Array:
        """The children's chances after each branch, as (islands, candidates, rows)."""

        def island(key: jax.Array, states: jax.Array, *own: jax.Array) -> jax.Array:
            return self._move(
                self._share(key, own, states, inputs.previous), states, inputs.current
            )

        own: PyTree = *children.parents[:2], children.log_weights, children.chances
        return jax.vmap(island)(jax.random.split(key, len(own[0])), children.states, *own)

    def _share(
        self, key: jax.Array, own: tuple[jax.Array, ...], states: jax.Array, u: Inputs
    ) -> jax.Array:
        """The chances at new `states`, from their `own` parents and one other each."""
        shift = jax.random.randint(key, (), 1, len(states))
        other = tuple(jnp.roll(part, shift, 0) for part in own)
        density = jax.vmap(self._log_density, (0, 0, 0, None))
        logs = [density(states, x, branch, u) + weight for x, branch, weight, _ in (own, other)]
        usable = (own[1] == other[1]) & jnp.isfinite(logs[0]) & jnp.isfinite(logs[1])
        taken = jax.nn.sigmoid(jnp.where(usable, logs[1] - logs[0], -jnp.inf))[:, None]
        return own[3] + taken * (other[3] - own[3])

    def _log_density(
        self, state: jax.Array, x: jax.Array, branch: jax.Array, u: Inputs
    ) -> jax.Array:
        plant = self._model.plant
        logs = [
            log_density(drawn(transition(x, u)), state).sum() if known else jnp.nan
            for transition, known in zip(plant.transitions, self._has_density, strict=True)
        ]
        return jnp.array([logs[each.transition] for each in plant.branches])[branch]

    def _move(self, chances: jax.Array, states: jax.Array, u: Inputs) -> jax.Array:
        """Equation (8) for each particle and branch, as (branches × particles, rows)."""
        model = self._model

        def moved(mode: int) -> jax.Array:
            letters = jax.vmap(lambda x: model.letters(x, u, mode)[0])(states)
            each = [
                _followed(
                    block.table[mode] - block.rows.start,
                    own,
                    chances[:, block.rows.start : block.rows.stop],
                )
                for block, own in zip(model.blocks, letters, strict=True)
            ]
            return jnp.concatenate(each, 1)

        modes = [branch.target for branch in model.plant.branches]
        by_mode = {mode: moved(mode) for mode in set(modes)}
        return jnp.concatenate([by_mode[mode] for mode in modes])


def _followed(table: np.ndarray, letters: jax.Array, chances: jax.Array) -> jax.Array:
    """Each particle's chances after its own letter. For a small table, products are quicker."""
    if table.size > MAX_MULTIPLIED or table.shape[1] > MAX_MULTIPLIED**0.5:
        return jax.vmap(lambda own, to: jnp.zeros_like(own).at[to].add(own))(
            chances, jnp.asarray(table.T)[letters]
        )
    moves = np.eye(len(table), dtype=chances.dtype)[table.T]
    return jnp.select(
        [letters[:, None] == i for i in range(len(moves))], [chances @ each for each in moves]
    )
