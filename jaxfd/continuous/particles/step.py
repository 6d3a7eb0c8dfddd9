"""One step of one run's swarm: its weights, its results and their error, and who goes on."""

import math
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxfd.continuous.factors import safe_sqrt
from jaxfd.continuous.monitored import MonitoredPlant
from jaxfd.continuous.outlook import Outlook
from jaxfd.continuous.particles.advance import Children, draw_blindly, draw_toward
from jaxfd.continuous.particles.dynamics import Dynamics, each_particle
from jaxfd.continuous.particles.health import Health, effective_size, examine, fatal_status
from jaxfd.continuous.particles.locations import Locations
from jaxfd.continuous.particles.resampling import resample_islands, totals
from jaxfd.continuous.particles.swarm import Swarm, moments, select, taken
from jaxfd.continuous.sampling import error_of_draws, error_of_islands, no_derivative
from jaxfd.core.keys import as_key
from jaxfd.core.types import PyTree
from jaxfd.detect.engine import Update
from jaxfd.detect.inputs import StepInputs

SHARED = 1.4
"""The islands are renewed by one fit, so their spread shows only part of their noise."""

LAGGING = 3.0
"""Past this pull, all islands may lag behind the belief by about as much as it is exceeded."""


class Candidates(NamedTuple):
    """Each child with each branch that it could take next, as (islands, candidates, ...).

    They come branch by branch. In the other order, resampling would beat with the pattern.

    Attributes:
        log_weights: normalised within each island.
        rows, chances: as in `Swarm`.
    """

    log_weights: jax.Array
    rows: jax.Array
    chances: jax.Array | None


class Notes(NamedTuple):
    """What smoothing needs of a step: each particle's parent, and its state once it was renewed."""

    parents: jax.Array
    origins: jax.Array


class ParticleStep(NamedTuple):
    """The step of one model.

    Attributes:
        differentiable: whether `grad` may be at work.
    """

    model: MonitoredPlant
    locations: Locations
    inputs: StepInputs
    differentiable: bool

    def __call__(self, swarm: Swarm, y: jax.Array) -> Update[Swarm]:
        """Equations (5)-(10) of Chen and Kumar."""
        key, first, second, pairing, choosing = jax.random.split(as_key(swarm.key), 5)
        fixed, given = jax.lax.stop_gradient((swarm, (self.model, self.inputs, y)))
        dynamics = frozen = Dynamics(*given)
        unseeing = draw_blindly(first, frozen, fixed)
        seeing, led = draw_toward(second, frozen, unseeing, fixed.turnover, self.differentiable)
        health = examine(frozen, fixed, unseeing, seeing, led.astray)

        # A reading that is unusable must leave the same particles as a missing one.
        blind = frozen.missing | (health.unusable != 0)
        children = select(blind, unseeing._replace(seeds=seeing.seeds and unseeing.seeds), seeing)
        if self.differentiable:
            dynamics = Dynamics(self.model, self.inputs, y)
            children = _with_derivatives(dynamics, swarm, children)
        candidates, evidence, valid = self._weigh(pairing, dynamics, children, blind)

        islands, size = valid.shape
        weights = jnp.exp(candidates.log_weights).reshape(islands, -1, size).sum(1)
        mean, variance, _ = moments(weights, children.states)
        own = effective_size(candidates.log_weights, weights, children.states)
        effective = jnp.where(frozen.missing, own, health.effective)
        results = self._results(
            candidates, health._replace(effective=jnp.where(blind, own, effective))
        )
        shape = self.model.plant.state_shape
        results |= {"mean": mean.reshape(shape), "std": safe_sqrt(variance).reshape(shape)}
        results["effective_sample_size"] = effective

        modes = np.repeat([b.target for b in self.model.plant.branches], size).astype(np.int32)
        strata = frozen.ended(candidates.rows).any(-1) + 2 * modes
        count = 2 * len(self.model.plant.mode_probabilities)
        chosen, log_weights, turnover = resample_islands(
            choosing, candidates.log_weights, strata, count, children.states
        )
        branches, kept = jnp.divmod(chosen, size)
        turnover += jnp.where((led.stages > 0) & ~blind, 0.0, swarm.turnover)
        particles = (
            taken(children.states, kept),
            log_weights,
            branches,
            *taken(candidates[1:], chosen),
        )
        notes = (
            jax.random.key_data(key),
            turnover,
            health.unexplained,
            health.pull,
            health.fading,
        )
        return Update(
            Swarm._make([*particles, *notes]),
            jnp.where(blind, 0.0, jax.nn.logsumexp(evidence) - math.log(islands)),
            results,
            health.unusable,
            fatal_status(
                frozen, unseeing, *jax.lax.stop_gradient((children, valid, weights, results["std"]))
            ),
            Notes(*taken((children.indices, children.parents.states), kept)),
            _outlook(frozen, unseeing),
        )

    def _weigh(
        self, key: jax.Array, dynamics: Dynamics, children: Children, blind: jax.Array
    ) -> tuple[Candidates, jax.Array, jax.Array]:
        """The candidates, each island's log evidence, and the children at which all is defined."""

        def by_branch(values: jax.Array) -> jax.Array:
            return jnp.swapaxes(values, 1, 2).reshape(len(values), -1, *values.shape[3:])

        guards, fits, valid = dynamics.explain(children.states, children.parents.branches)
        rows, defined = each_particle(self._move)(children.states, children.parents.rows)
        valid &= (defined | (guards == -np.inf)).all(-1)
        own = jnp.where(valid, children.log_weights + children.log_ratios, -np.inf)
        joint = by_branch(own[..., None] + guards + jnp.where(blind, 0.0, fits))
        evidence, chances = jax.nn.logsumexp(joint, 1), None
        if self.locations.useful:
            chances = self.locations.carried(key, children, self.inputs)
        return Candidates(joint - evidence[:, None], by_branch(rows), chances), evidence, valid

    def _move(self, x: jax.Array, rows: jax.Array) -> tuple[jax.Array, jax.Array]:
        """For each branch, the monitors' next rows and whether their signals are defined."""
        model, u = self.model, self.inputs.current
        moves = [model.move(rows, x, u, b.target) for b in model.plant.branches]
        signals = model.plant.signals_at(x, u)
        no_derivative([b.monitor.margins(signals) for b in model.blocks if b.monitor])
        moved, defined = map(jnp.stack, zip(*moves, strict=True))
        return moved, defined | ~jnp.asarray(model.undecided)[rows].any()

    def _results(self, candidates: Candidates, health: Health) -> dict[str, PyTree]:
        """Equation (10) of Chen and Kumar, and the error that the islands show."""
        model, plant = self.model, self.model.plant
        weights, rows = jnp.exp(candidates.log_weights), candidates.rows
        if candidates.chances is None:
            each = jnp.repeat(weights, rows.shape[-1], 1), rows.reshape(len(rows), -1)
            by_island = jax.vmap(partial(totals, count=model.rows))(*each)
        else:
            by_island = (weights[:, None] @ candidates.chances)[:, 0]
        faults = jax.lax.stop_gradient(model.faults(by_island))
        p, lag = faults.mean(0), jnp.maximum(jnp.abs(health.pull).max() - LAGGING, 0)
        missed = error_of_draws(jnp.zeros(()), jnp.maximum(health.effective, 1))
        error = SHARED * error_of_islands(faults) + missed + lag * jnp.sqrt(jnp.abs(p * (1 - p)))
        watched = np.array([block.fault is not None for block in model.blocks])
        results = model.results(by_island.mean(0), jnp.minimum(error, 1.0) * watched)
        if plant.mode_names:
            by_branch = weights.reshape(len(weights), len(plant.branches), -1).sum(2).mean(0)
            into = np.eye(len(plant.mode_names), dtype=bool)[[b.target for b in plant.branches]]
            results["p_mode"] = jnp.minimum((by_branch[:, None] * into).sum(0), 1.0)
        return results


def _outlook(dynamics: Dynamics, unseeing: Children) -> Outlook:
    weights = jax.nn.softmax(unseeing.log_weights + unseeing.log_ratios, 1).ravel()
    modes = dynamics.mode(unseeing.parents.branches).ravel()
    return Outlook(weights, modes, unseeing.states.reshape(len(weights), -1))


def _with_derivatives(dynamics: Dynamics, swarm: Swarm, children: Children) -> Children:
    """The same values, following their parents and the model along the same random numbers."""

    def following(value: jax.Array, other: jax.Array) -> jax.Array:
        other = jnp.where(jnp.isfinite(other), other, 0.0)
        return value + (other - jax.lax.stop_gradient(other))

    before = taken((swarm.states, swarm.chances, swarm.log_weights), children.indices)
    values = children.parents.states, children.chances, children.log_weights
    sources, chances, log_weights = jax.tree.map(following, values, before)
    parents = children.parents._replace(states=sources)
    states = following(children.states, dynamics.next_states(parents, children.seeds)[0])
    return children._replace(
        parents=parents, chances=chances, log_weights=log_weights, states=states
    )
