"""One step of one run's swarm: its weights, its results and their error, and who goes on."""

import math
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxfd.continuous.factors import safe_sqrt
from jaxfd.continuous.monitored import MonitoredPlant
from jaxfd.continuous.particles.advance import Advance, Children, each_particle
from jaxfd.continuous.particles.health import effective_size, examine
from jaxfd.continuous.particles.locations import Locations
from jaxfd.continuous.particles.resampling import resample, totals
from jaxfd.continuous.particles.swarm import Swarm, moments, select, taken
from jaxfd.continuous.rounding import MOST_ROUNDING, rounding
from jaxfd.continuous.sampling import error_of_draws, error_of_islands, no_derivative
from jaxfd.core.keys import as_key
from jaxfd.core.status import Status, first_of
from jaxfd.detect.engine import Update
from jaxfd.detect.inputs import StepInputs

LAGGING = 3.0
"""Past this pull, all islands may lag behind the belief by about as much as it is exceeded."""

INVALID = 0.01
"""The weight, in particles, that may lie where the model is not valid. It is dropped."""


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
        model, missing = self.model, jnp.isnan(y).all()
        key, first, second, pairing, choosing = jax.random.split(as_key(swarm.key), 5)
        frozen = Advance(
            *jax.lax.stop_gradient((model, self.inputs, swarm, y)), self.differentiable
        )
        unseeing, seeds = frozen.blind(first)
        seeing, led = frozen.seeing(second, unseeing, seeds)
        unusable, effective, unexplained, pull = examine(frozen, unseeing, seeing, led.astray)

        # A reading that is unusable must leave the same particles as a missing one.
        blind = missing | (unusable != 0)
        children = select(blind, unseeing, seeing)
        advance, parents = Advance(model, self.inputs, swarm, y, False), swarm.of(children.parents)
        if self.differentiable:
            children = _with_derivatives(advance, parents, children)
        states = children.states
        guards, logs, valid = advance.explain(states, parents.branches)
        rows, defined = each_particle(self._move)(states, parents.rows)
        valid &= (defined | (guards == -np.inf)).all(-1)
        own = jnp.where(valid, children.log_weights + children.log_ratios, -np.inf)
        joint = _candidates(own[..., None] + guards + jnp.where(blind, 0.0, logs))
        evidence = jax.nn.logsumexp(joint, 1)
        joint, rows = joint - evidence[:, None], _candidates(rows)

        weights, chances = jnp.exp(joint), None
        by_particle = weights.reshape(len(own), -1, own.shape[1]).sum(1)
        flat = jnp.where(valid[..., None], states.reshape(*own.shape, -1), 0.0)
        mean, variance, _ = moments(by_particle, flat)
        if self.locations.useful:
            sources = parents._replace(
                states=children.sources, chances=children.chances, log_weights=children.log_weights
            )
            chances = self.locations.carried(pairing, sources, states, self.inputs)
        effective = jnp.where(missing, effective_size(joint, by_particle, flat), effective)
        results = self._results(
            weights, rows, chances, jnp.where(unusable != 0, own.size, effective), pull
        )
        shape = model.plant.state_shape
        results |= {"mean": mean.reshape(shape), "std": safe_sqrt(variance).reshape(shape)}
        results["effective_sample_size"] = effective

        modes = np.repeat([b.target for b in model.plant.branches], own.shape[1]).astype(np.int32)
        strata = 2 * modes + jnp.asarray(~model.undecided)[rows].any(-1)
        deviations = jnp.nan_to_num((flat - mean) * jax.lax.rsqrt(variance))
        chosen, log_weights, turnover = jax.vmap(resample, (0, 0, 0, None, 0))(
            jax.random.split(choosing, len(own)),
            joint,
            strata,
            2 * len(model.plant.mode_probabilities),
            deviations,
        )
        branches, kept = jnp.divmod(chosen, own.shape[1])
        turnover = jnp.where((led.stages > 0) & ~blind, 0.0, swarm.turnover) + turnover.mean()
        new = taken(states, kept), log_weights, branches, *taken((rows, chances), chosen)
        return Update(
            Swarm._make([*new, jax.random.key_data(key), turnover, unexplained, pull]),
            jnp.where(blind, 0.0, jax.nn.logsumexp(evidence) - math.log(len(evidence))),
            results,
            unusable,
            self._fatal(
                frozen, swarm, unseeing, children, valid, by_particle, results["std"], missing
            ),
        )

    def _move(self, x: jax.Array, rows: jax.Array) -> tuple[jax.Array, jax.Array]:
        """For each branch, the monitors' next rows and whether their signals are defined."""
        model, u = self.model, self.inputs.current
        moves = [model.move(rows, x, u, b.target) for b in model.plant.branches]
        signals = model.plant.signals_at(x, u)
        no_derivative([b.monitor.margins(signals) for b in model.blocks if b.monitor])
        moved, defined = map(jnp.stack, zip(*moves, strict=True))
        return moved, defined | ~jnp.asarray(model.undecided)[rows].any()

    def _results(
        self,
        weights: jax.Array,
        rows: jax.Array,
        chances: jax.Array | None,
        effective: jax.Array,
        pull: jax.Array,
    ) -> dict[str, jax.Array]:
        """Equation (10) of Chen and Kumar, and the error that the islands show."""
        model, plant = self.model, self.model.plant
        if chances is None:
            each = jnp.repeat(weights, rows.shape[-1], 1), rows.reshape(len(rows), -1)
            by_island = jax.vmap(partial(totals, count=model.rows))(*each)
        else:
            by_island = (weights[:, None] @ chances)[:, 0]
        error = error_of_islands(model.faults(by_island)) + error_of_draws(
            jnp.zeros(()), jnp.maximum(effective, 1)
        )
        p, lag = model.faults(by_island.mean(0)), jnp.maximum(jnp.abs(pull).max() - LAGGING, 0)
        error += lag * jnp.sqrt(jnp.abs(p * (1 - p)))
        watched = np.array([block.fault is not None for block in model.blocks])
        results = model.results(
            by_island.mean(0), jax.lax.stop_gradient(watched * jnp.minimum(error, 1.0))
        )
        if plant.mode_names:
            by_branch = weights.reshape(len(weights), len(plant.branches), -1).sum(2).mean(0)
            into = np.array([b.target for b in plant.branches])[:, None] == np.arange(
                len(plant.mode_names)
            )
            results["p_mode"] = jnp.minimum((by_branch[:, None] * into).sum(0), 1.0)
        return results  # type: ignore[return-value]

    def _fatal(
        self,
        advance: Advance,
        swarm: Swarm,
        unseeing: Children,
        children: Children,
        valid: jax.Array,
        weights: jax.Array,
        std: jax.Array,
        missing: jax.Array,
    ) -> jax.Array:
        """The status of what would have failed with no reading too."""
        could = advance.explain(unseeing.states, swarm.branches)[2]
        before = jax.nn.softmax(unseeing.log_weights + unseeing.log_ratios, 1)
        after = jnp.where(valid, 0.0, jax.nn.softmax(children.log_weights, 1)) * (
            children.log_ratios > -np.inf
        )
        invalid = (
            jnp.where(could, 0.0, before).sum()
            + (after * jnp.minimum(jnp.exp(children.log_ratios), 1)).sum()
        )
        # In a forecast, what has failed may grow past all precision.
        counts = jnp.where(
            missing & advance.decided(taken(swarm.rows, children.parents)), 0.0, weights
        )
        likeliest = children.states.reshape(weights.size, *std.shape)[counts.argmax()]
        lost = rounding(self.model, likeliest, self.inputs.current, std) * (counts.max() > 0)
        return first_of(
            (lost > MOST_ROUNDING, Status.IMPRECISE),
            (~(invalid <= INVALID / weights.shape[1]), Status.INVALID_MODEL),
        )


def _candidates(values: jax.Array) -> jax.Array:
    """From (islands, particles, branches, ...) to (islands, candidates, ...), branch by branch.

    In the other order, systematic resampling would beat with the pattern.
    """
    return jnp.swapaxes(values, 1, 2).reshape(len(values), -1, *values.shape[3:])


def _with_derivatives(advance: Advance, parents: Swarm, children: Children) -> Children:
    """The same values, following their parents and the model along the same random numbers."""

    def following(value: jax.Array, other: jax.Array) -> jax.Array:
        other = jnp.where(jnp.isfinite(other), other, 0.0)
        return value + (other - jax.lax.stop_gradient(other))

    assert children.seeds is not None
    sources = following(children.sources, parents.states)
    states, _ = advance.next_states(sources, parents.branches, parents.rows, children.seeds)
    return children._replace(
        sources=sources,
        chances=jax.tree.map(following, children.chances, parents.chances),
        states=following(children.states, states),
        log_weights=following(children.log_weights, parents.log_weights),
    )
