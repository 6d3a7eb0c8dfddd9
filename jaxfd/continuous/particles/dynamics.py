"""The model at one step, on all particles. Arrays begin with (islands, particles of one)."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxfd.continuous.densities import safe_log
from jaxfd.continuous.monitored import MonitoredPlant
from jaxfd.continuous.noise import drawn, is_elementwise, is_gaussian, support
from jaxfd.continuous.outline import centre, spread
from jaxfd.continuous.particles.guide import Forecast
from jaxfd.continuous.particles.moves import Drawn, Seed, draw, draw_next, is_steerable
from jaxfd.continuous.particles.swarm import select
from jaxfd.continuous.readings import parts, reading_log_density
from jaxfd.continuous.sampling import HUGE
from jaxfd.core.types import PyTree, T
from jaxfd.detect.inputs import StepInputs


class Parents(NamedTuple):
    """All that some particles' next states depend on, as in `Swarm`."""

    states: jax.Array
    branches: jax.Array
    rows: jax.Array


class Explained(NamedTuple):
    """What the model makes of a reading at some states.

    Attributes:
        guards, fits: for each next branch, its log probability and the reading's log density.
        valid: whether the model is valid there.
    """

    guards: jax.Array
    fits: jax.Array
    valid: jax.Array

    @property
    def fit(self) -> jax.Array:
        """The reading's log density, whichever branch is taken."""
        if self.fits.shape[-1] == 1:
            return self.fits[..., 0]
        return jax.nn.logsumexp(self.guards + self.fits, -1)


def each_particle(function: Callable[..., T]) -> Callable[..., T]:
    """A function of one particle, made one of all."""

    def mapped(*arguments: PyTree) -> T:
        shape = jax.tree.leaves(arguments)[0].shape[:2]
        flat = jax.tree.map(lambda a: a.reshape(-1, *a.shape[2:]), arguments)
        return jax.tree.map(lambda a: a.reshape(*shape, *a.shape[1:]), jax.vmap(function)(*flat))

    return mapped


class Dynamics:
    """A model with a step's inputs and its reading `y`.

    Attributes:
        reading: `y` without any symbolic output.
        steerable: for the start and then each transition, whether it is made from unit normals.
        sensors: all that there are, at some state.
    """

    def __init__(self, model: MonitoredPlant, inputs: StepInputs, y: jax.Array) -> None:
        self.model, self.inputs, self.y, plant = model, inputs, y, model.plant
        self.reading, x = y[:-1] if plant.outputs else y, jnp.zeros(plant.state_shape)
        noises = plant.initial, *(each(x, inputs.previous) for each in plant.transitions)
        self.steerable = list(map(is_steerable, noises))
        self.sensors = [s for each in plant.observations for s in parts(each(x, inputs.current))]
        # Each is traced once, for its several uses.
        self.next_states = jax.jit(self._next_states)
        self.explain = jax.jit(each_particle(self._explain))
        self.forecast = jax.jit(each_particle(self._forecast))
        self.label = jax.jit(each_particle(self._label))

    @property
    def missing(self) -> jax.Array:
        """Whether there is no reading."""
        return jnp.isnan(self.y).all()

    def mode(self, branches: jax.Array) -> jax.Array:
        """The mode that each branch ends in."""
        return jnp.array([b.target for b in self.model.plant.branches], jnp.int32)[branches]

    def ended(self, rows: jax.Array) -> jax.Array:
        """Whether each monitor has come to its fault or its broken assumption."""
        return jnp.asarray(~self.model.undecided)[rows]

    def seeds(self, key: jax.Array, shape: tuple[int, ...]) -> Seed:
        """Fresh random numbers for states of this shape."""
        normals = jax.random.normal(key, shape) if any(self.steerable) else None
        keys = jax.random.key_data(jax.random.split(jax.random.fold_in(key, 2), shape[:2]))
        return Seed(normals, None if all(self.steerable) else keys)

    def still(self, parents: Parents) -> Forecast:
        """Each particle's forecast for a step with no noise."""
        keys = jnp.zeros((*parents.branches.shape, 2), jnp.uint32)
        seeds = Seed(jnp.zeros_like(parents.states), None if all(self.steerable) else keys)
        return self.forecast(self.next_states(parents, seeds)[0], parents.branches)

    def _next_states(self, parents: Parents, seeds: Seed) -> Drawn:
        """What has failed stays failed: where it runs away, its state stays as it was."""
        first = each_particle(partial(draw, self.model.plant.initial))
        later = each_particle(partial(draw_next, self.model, self.inputs.previous))
        states, ratios = jax.lax.cond(
            self.inputs.phase == 0, lambda: first(seeds), lambda: later(*parents, seeds)
        )
        if self.model.undecided.all():
            return states, ratios
        flat = states.reshape(*ratios.shape, -1)
        gone = ((jnp.abs(flat) > HUGE) | jnp.isnan(flat) & self.missing).any(-1)
        held = gone & self.ended(parents.rows).all(-1)
        return select(held, (parents.states, jnp.zeros_like(ratios)), (states, ratios))

    def _explain(self, x: jax.Array, branch: jax.Array) -> Explained:
        plant, u, y = self.model.plant, self.inputs.current, self.y
        sources = np.array([b.source for b in plant.branches])
        guards = jnp.where(self.mode(branch) == sources, plant.guards(x, u), 0)
        by_sensor = [reading_log_density(h(x, u), self.reading) for h in plant.observations]
        logs = jnp.stack([by_sensor[b.observation] for b in plant.branches])
        logs = jnp.where(jnp.isinf(y).any(), -jnp.inf, logs)
        if plant.outputs:
            matches = jnp.isnan(y[-1]) | (y[-1] == np.array([b.output for b in plant.branches]))
            logs = jnp.where(matches, logs, -jnp.inf)
        valid = (guards == 0) | (~jnp.isnan(logs + guards) & jnp.isfinite(x).all())
        logs = jnp.where(valid & (guards > 0), logs, 0.0)
        return Explained(safe_log(jnp.nan_to_num(guards)), logs, valid.all())

    def _forecast(self, x: jax.Array, branch: jax.Array) -> Forecast:
        """One particle's reading, by the sensors of its mode."""
        plant, found = self.model.plant, []
        for observation in plant.observations:
            own = parts(observation(x, self.inputs.current))
            found.append([jnp.hstack([jnp.ravel(f(s)) for s in own]) for f in (centre, spread)])
        which = jnp.array([b.observation for b in plant.branches], jnp.int32)[self.mode(branch)]
        return Forecast(*(jax.lax.select_n(which, *each) for each in zip(*found, strict=True)))

    def _label(self, flat: jax.Array, branch: jax.Array) -> jax.Array:
        """A hash of what the monitors read at a parent, and of the edges and points of a belief."""
        plant, u = self.model.plant, self.inputs.previous
        x = flat.reshape(plant.state_shape)
        letters, defined = self.model.letters(x, u, self.mode(branch))
        moves = [drawn(each(x, u)) for each in plant.transitions]
        valid = [jnp.isfinite(centre(move)).all() & (spread(move) >= 0).all() for move in moves]
        flags = [defined, *valid, *(flat == jnp.round(flat))]
        if is_elementwise(plant.initial) and not is_gaussian(plant.initial):
            flags += [*jnp.ravel(support(drawn(plant.initial))(x))]
        hashed = jnp.zeros((), jnp.uint32)
        for value in (*flags, *letters):
            hashed = hashed * np.uint32(1_000_003) + jnp.asarray(value, jnp.uint32)
        return hashed
