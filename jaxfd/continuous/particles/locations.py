"""Each particle's probability of each monitor location, shared with particles that resemble it.

If a particle only had the location of its own path, sampling noise would move mass between the
locations at every step, and P(fault) would wander for good. Here each new state also takes from a
second parent that could have led to it, so the noise is forgotten as the plant forgets. Taking from
each in proportion to its weight times its transition density leaves the posterior unchanged.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxfd.continuous.densities import has_known_density, log_density
from jaxfd.continuous.monitored import MonitoredPlant
from jaxfd.continuous.noise import drawn
from jaxfd.core.arrays import default_float
from jaxfd.core.types import Inputs

MAX_ROWS = 1024
"""With more locations than this, a particle has only that of its own path."""


class Swarm(NamedTuple):
    """The particles of one run.

    Attributes:
        states, log_weights: each particle's.
        branches: the branch that it took last.
        rows: its row under each requirement.
        families: its ancestor at the time when the families were last drawn up.
        chances: its probability of each row, or None where `rows` has to serve.
        key: the data of the key for the next step.
        variance: as `carry_variance` gives it.
    """

    states: jax.Array
    log_weights: jax.Array
    branches: jax.Array
    rows: jax.Array
    families: jax.Array
    chances: jax.Array | None
    key: jax.Array
    variance: jax.Array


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
        """Restart some monitors, of shape (runs, requirements), in (runs, particles, rows)."""
        owners = [i for i, block in enumerate(self._model.blocks) for _ in block.rows]
        return jnp.where(which[:, None, np.array(owners)], self.initial(), chances)

    def share(self, key: jax.Array, parents: Swarm, states: jax.Array, u: Inputs) -> jax.Array:
        """The chances at new `states`, from their own `parents` in a swarm and one other each."""
        assert parents.chances is not None
        own = parents.states, parents.branches, parents.log_weights, parents.chances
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

    def move(self, chances: jax.Array, states: jax.Array, u: Inputs) -> jax.Array:
        """Equation (8) for each particle and branch, as (branches × particles, rows)."""
        model = self._model

        def one(chances: jax.Array, x: jax.Array, mode: int) -> jax.Array:
            letters = zip(model.blocks, model.letters(x, u, mode)[0], strict=True)
            targets = [jnp.asarray(block.table[mode].T)[letter] for block, letter in letters]
            return jnp.zeros_like(chances).at[jnp.concatenate(targets)].add(chances)

        modes = [branch.target for branch in model.plant.branches]
        moved = {m: jax.vmap(one, (0, 0, None))(chances, states, m) for m in set(modes)}
        return jnp.concatenate([moved[mode] for mode in modes])
