"""From a swarm to its next states: blindly, and as a reading would have them."""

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
from jaxfd.continuous.particles.guide import BLIND, Forecast, Guide, fit_guide
from jaxfd.continuous.particles.moves import Drawn, Seed, draw, draw_next, is_steerable
from jaxfd.continuous.particles.proposal import propose
from jaxfd.continuous.particles.swarm import Swarm, select, taken
from jaxfd.continuous.particles.tempering import Led, Traits, lead
from jaxfd.continuous.readings import parts, reading_log_density
from jaxfd.core.types import PyTree, T
from jaxfd.detect.inputs import StepInputs

HUGE = 1e15
"""A state of this size has run away."""

FITTED = 64
"""The particles of each island that the guide is fitted to."""


class Children(NamedTuple):
    """A next state for each particle.

    Attributes:
        parents: the particle of the same island that it comes from.
        sources: where that particle stood, once it had been renewed.
        chances, log_weights: those of that source.
        seeds, states: the draw. The seeds are kept only for a derivative.
        log_ratios: what the weight must be multiplied by, beside the reading's likelihood.
    """

    parents: jax.Array
    sources: jax.Array
    chances: jax.Array | None
    log_weights: jax.Array
    seeds: Seed | None
    states: jax.Array
    log_ratios: jax.Array


def each_particle(function: Callable[..., T]) -> Callable[..., T]:
    """A function of one particle, for arguments with the axes (islands, particles of one)."""

    def mapped(*arguments: PyTree) -> T:
        shape = jax.tree.leaves(arguments)[0].shape[:2]
        flat = jax.tree.map(lambda a: a.reshape(-1, *a.shape[2:]), arguments)
        return jax.tree.map(lambda a: a.reshape(*shape, *a.shape[1:]), jax.vmap(function)(*flat))

    return mapped


class Advance:
    """One step of one swarm, up to its weights."""

    def __init__(
        self, model: MonitoredPlant, inputs: StepInputs, swarm: Swarm, y: jax.Array, seeded: bool
    ) -> None:
        self.model, self.inputs, self.swarm, self.y = model, inputs, swarm, y
        self._seeded = seeded
        plant, x = model.plant, swarm.states[0, 0]
        self._reading = y[:-1] if plant.outputs else y
        self._start = is_steerable(plant.initial)
        self._moves = [is_steerable(each(x, inputs.previous)) for each in plant.transitions]
        sensors = [part for each in plant.observations for part in parts(each(x, inputs.current))]
        self._normal = all(map(is_gaussian, sensors))
        self._guided = all(self._moves) and all(drawn(part) is part for part in sensors)

    def blind(self, key: jax.Array) -> tuple[Children, Seed]:
        """Children that owe nothing to the reading, and their seeds."""
        swarm, seeds = self.swarm, self._seeds(key)
        states, ratios = self.next_states(swarm.states, swarm.branches, swarm.rows, seeds)
        parents = jnp.broadcast_to(np.arange(ratios.shape[1], dtype=np.int32), ratios.shape)
        kept = seeds if self._seeded else None
        return Children(
            parents, swarm.states, swarm.chances, swarm.log_weights, kept, states, ratios
        ), seeds

    def seeing(self, key: jax.Array, blind: Children, first: Seed) -> tuple[Children, Led]:
        """Children that explain the reading, and their parents as they were led toward it."""
        swarm, (leading, drawing) = self.swarm, jax.random.split(key)
        guide = self._guide(blind, first) if self._guided else None
        flat = swarm.states.reshape(*blind.parents.shape, -1)
        promise = jax.jit(partial(self._promise, guide))
        start = Led(
            jnp.int32(0),
            jnp.zeros((), flat.dtype),
            blind.parents,
            flat,
            swarm.chances,
            swarm.log_weights,
            promise(blind.parents, flat),
            jnp.array(False),
        )
        strata = 2 * len(self.model.plant.mode_probabilities)
        led = lead(
            leading, start, swarm.turnover, self._traits, strata, promise, jax.jit(self._label)
        )
        sources, log_weights = (
            led.states.reshape(swarm.states.shape),
            led.log_weights - led.power * led.promise,
        )
        at = sources, *taken((swarm.branches, swarm.rows), led.parents)
        aimed = guide and guide.aim(self._still(*at))[0]

        def one_round(key: jax.Array, count: jax.Array) -> tuple[PyTree, jax.Array, jax.Array]:
            seeds, steered = (
                jax.lax.cond(count == 0, lambda: first, lambda: self._seeds(key)),
                jnp.zeros(()),
            )
            if guide and aimed is not None and seeds.normals is not None:
                place = np.arange(log_weights.shape[1]) * 0.618034 % 1
                ignored = (place + jax.random.uniform(jax.random.fold_in(key, 1))) % 1 < BLIND
                normals, steered = guide.steer(aimed, seeds.normals.reshape(aimed.shape), ignored)
                seeds = seeds._replace(normals=normals.reshape(sources.shape))
            states, ratios = self.next_states(*at, seeds)
            guards, logs, valid = self.explain(states, at[1])
            logs = logs[..., 0] if logs.shape[-1] == 1 else jax.nn.logsumexp(guards + logs, -1)
            kept = seeds if self._seeded else None, states, logs
            return kept, logs, jnp.where(valid, ratios + steered, -np.inf)

        draws = propose(drawing, one_round, log_weights, led.promise, ~jnp.isnan(self.y).all())
        kept, states, logs = draws.kept
        ratios = jnp.where(draws.log_sum > -np.inf, draws.log_mean - logs, -np.inf)
        return Children(led.parents, sources, led.chances, log_weights, kept, states, ratios), led

    def next_states(self, x: jax.Array, branches: jax.Array, rows: jax.Array, seeds: Seed) -> Drawn:
        """What has failed stays failed: where it runs away, its state stays as it was."""
        model, inputs = self.model, self.inputs
        states, ratios = jax.lax.cond(
            inputs.phase == 0,
            lambda: each_particle(lambda _, seed: draw(model.plant.initial, seed))(branches, seeds),
            lambda: each_particle(partial(draw_next, model, inputs.previous))(
                x, branches, rows, seeds
            ),
        )
        if model.undecided.all():
            return states, ratios
        flat = states.reshape(*branches.shape, -1)
        gone = ((jnp.abs(flat) > HUGE) | jnp.isnan(flat) & jnp.isnan(self.y).all()).any(-1)
        return select(gone & self.decided(rows), (x, jnp.zeros_like(ratios)), (states, ratios))

    def decided(self, rows: jax.Array) -> jax.Array:
        """Whether all of each particle's monitors have ended."""
        return ~jnp.asarray(self.model.undecided)[rows].any(-1)

    def explain(
        self, states: jax.Array, branches: jax.Array
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """For each next branch, its log probability and the reading's log density; and validity."""
        return each_particle(self._explain)(states, branches)

    def _explain(self, x: jax.Array, branch: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        plant, u, y = self.model.plant, self.inputs.current, self.y
        sources = np.array([b.source for b in plant.branches])
        guards = jnp.where(self._mode(branch) == sources, plant.guards(x, u), 0)
        by_sensor = [reading_log_density(h(x, u), self._reading) for h in plant.observations]
        logs = jnp.stack([by_sensor[b.observation] for b in plant.branches])
        logs = jnp.where(jnp.isinf(y).any(), -jnp.inf, logs)
        if plant.outputs:
            matches = jnp.isnan(y[-1]) | (y[-1] == np.array([b.output for b in plant.branches]))
            logs = jnp.where(matches, logs, -jnp.inf)
        valid = (guards == 0) | (~jnp.isnan(logs + guards) & jnp.isfinite(x).all())
        return (
            safe_log(jnp.nan_to_num(guards)),
            jnp.where(valid & (guards > 0), logs, 0.0),
            valid.all(),
        )

    def _mode(self, branch: jax.Array) -> jax.Array:
        return jnp.array([b.target for b in self.model.plant.branches], jnp.int32)[branch]

    def _seeds(self, key: jax.Array) -> Seed:
        states, kinds = self.swarm.states, [self._start, *self._moves]
        normals = jax.random.normal(key, states.shape) if any(kinds) else None
        keys = jax.random.split(jax.random.fold_in(key, 2), states.shape[:2])
        return Seed(normals, None if all(kinds) else jax.random.key_data(keys))

    def _forecast(self, x: jax.Array, branch: jax.Array) -> Forecast:
        """One particle's reading, by the sensors of its mode."""
        plant, found = self.model.plant, []
        for observation in plant.observations:
            own = parts(observation(x, self.inputs.current))
            found.append(
                [jnp.concatenate([jnp.ravel(f(s)) for s in own]) for f in (centre, spread)]
            )
        which = jnp.array([b.observation for b in plant.branches], jnp.int32)[self._mode(branch)]
        return Forecast(*(jax.lax.select_n(which, *each) for each in zip(*found, strict=True)))

    def _still(self, x: jax.Array, branches: jax.Array, rows: jax.Array) -> Forecast:
        """Each particle's forecast for a step with no noise."""
        keys = None if self._start else jnp.zeros((*branches.shape, 2), jnp.uint32)
        states, _ = self.next_states(x, branches, rows, Seed(jnp.zeros_like(x), keys))
        return each_particle(self._forecast)(states, branches)

    def _guide(self, blind: Children, seeds: Seed) -> Guide:
        swarm, some = self.swarm, slice(None, None, -(-blind.parents.shape[1] // FITTED))
        x, branches, rows, states, normals, logs = (
            each[:, some]
            for each in (
                swarm.states,
                swarm.branches,
                swarm.rows,
                blind.states,
                seeds.normals,
                swarm.log_weights,
            )  # type: ignore[index]
        )
        found = (
            self._still(x, branches, rows),
            each_particle(self._forecast)(states, branches),
            normals,
        )
        still, moved, normals = jax.tree.map(lambda a: a.reshape(branches.size, -1), found)
        reading = jnp.where(jnp.isinf(self._reading), np.nan, self._reading)
        reading = jnp.where(self._start | (self.inputs.phase > 0), reading, np.nan)
        return fit_guide(
            reading, still, moved, normals, jnp.exp(logs).ravel() + 0.1 / swarm.log_weights.size
        )

    def _promise(self, guide: Guide | None, parents: jax.Array, flat: jax.Array) -> jax.Array:
        swarm, branches = self.swarm, self.model.plant.branches
        # An edge with sensors of its own could explain what its mode cannot.
        if guide is None or any(b.observation != branches[b.source].observation for b in branches):
            return jnp.zeros(parents.shape)
        at = flat.reshape(swarm.states.shape), *taken((swarm.branches, swarm.rows), parents)
        return guide.promise(self._still(*at), self._normal)

    def _traits(self, parents: jax.Array, chances: jax.Array | None) -> Traits:
        model, (branches, rows) = (
            self.model,
            taken((self.swarm.branches, self.swarm.rows), parents),
        )
        modes, table = self._mode(branches), jnp.asarray(_marks(model), float)
        strata = 2 * modes + jnp.asarray(~model.undecided)[rows].any(-1)
        kinds = modes * len(model.plant.transitions) + model.transition_of(branches, rows)
        return Traits(strata, kinds, table[rows].sum(-2) if chances is None else chances @ table)

    def _label(self, parents: jax.Array, flat: jax.Array) -> jax.Array:
        """A hash of what the monitors read, and of the edges and points that a belief may have."""
        model, plant, u = self.model, self.model.plant, self.inputs.previous

        def one(flat: jax.Array, branch: jax.Array) -> jax.Array:
            x = flat.reshape(plant.state_shape)
            letters, defined = model.letters(x, u, self._mode(branch))
            moves = [drawn(each(x, u)) for each in plant.transitions]
            valid = [jnp.isfinite(centre(move)).all() & (spread(move) >= 0).all() for move in moves]
            flags = [defined, *valid, *(flat == jnp.round(flat))]
            if is_elementwise(plant.initial) and not is_gaussian(plant.initial):
                flags += [*jnp.ravel(support(drawn(plant.initial))(x))]
            hashed = jnp.zeros((), jnp.uint32)
            for value in (*flags, *letters):
                hashed = hashed * np.uint32(1_000_003) + jnp.asarray(value, jnp.uint32)
            return hashed

        return each_particle(one)(flat, taken(self.swarm.branches, parents))


def _marks(model: MonitoredPlant) -> np.ndarray:
    """For each row and each monitor: whether it is the fault, or else how far from the start."""
    columns, rows = [np.zeros((model.rows, 0))], np.arange(model.rows)
    for block in (block for block in model.blocks if block.monitor):
        waiting = np.isin(rows, block.rows[1:]) & model.undecided
        columns += [rows == block.fault] + [
            waiting * np.cumsum(waiting) / max(waiting.sum(), 1)
        ] * bool(waiting.any())
    return np.column_stack(columns).astype(np.float32)
