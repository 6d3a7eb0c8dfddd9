"""The filter of Chen and Kumar by sequential Monte Carlo, for plants that a grid cannot hold."""

from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxfd.continuous.grid.checks import first_of
from jaxfd.continuous.monitored import Requirement
from jaxfd.continuous.particles.locations import Locations
from jaxfd.continuous.particles.proposal import propose, select
from jaxfd.continuous.particles.resampling import effective_size, resample, totals
from jaxfd.continuous.readings import reading_log_density
from jaxfd.continuous.system import Plant
from jaxfd.core.arrays import default_float, is_traced
from jaxfd.core.keys import key_data, run_keys
from jaxfd.core.status import OnError, Status
from jaxfd.detect.driver import Filter
from jaxfd.detect.inputs import StepInputs
from jaxfd.detect.results import Update

MIN_EFFECTIVE = 100
"""A collapse is an effective sample size under this, √particles and a twentieth of them."""

WANTED_EFFECTIVE = 2000
"""A step goes on drawing until its draws are worth this many, or a third of a smaller swarm."""

MAX_BYTES = 2**32
"""The most working memory that one run may need, and the most for the particles of a batch."""


class Swarm(NamedTuple):
    """Weighted particles, each with its last branch, its monitors' rows and its family.

    `chances` is as in `Locations`, or None where the rows have to serve.
    """

    states: jax.Array
    log_weights: jax.Array
    branches: jax.Array
    rows: jax.Array
    families: jax.Array
    chances: Any
    key: jax.Array


@jax.tree_util.register_static
class ParticleFilter(Filter):
    """The same filter as `GridFilter`, for any dimension, no bounds, and noise with no density.

    Each particle takes every edge out of its mode, with that edge's probability as a weight.
    Resampling keeps particles in every occupied mode and location, with weights to match, so a
    small P(fault) does not die out. For a surprising reading or a sharp sensor, each particle's
    next state is picked from many draws. The error falls as 1 / sqrt(`particles`).

    Args:
        system: a `System` or a `HybridSystem`. Only its readings need a density.
        requirement: a `Monitor`, a dict of them by name, or None for a plain filter.
        particles: how many.
        key: the source of its random numbers. Run i of a batch always gets the same ones.
        on_error: what a step that cannot be computed does: "raise", "nan" or "skip".

    Example:
        >>> walk = fd.System(0.0, lambda x, u: dist.Normal(x), lambda x, u: dist.Normal(x, 0.5))
        >>> under_two = fd.Monitor([("ok", "x < 2", "ok")])
        >>> detector = fd.ParticleFilter(walk, under_two, particles=50_000, key=jax.random.key(0))
        >>> print(np.round(detector.run([0.0, 0.8, 2.1, 1.0]).p_fault, 1))
        [0.  0.  0.4 0.3]
    """

    def __init__(
        self,
        system: Plant,
        requirement: Requirement,
        particles: int = 10_000,
        *,
        key: jax.Array,
        on_error: OnError = "raise",
    ) -> None:
        super().__init__(system, requirement, on_error)
        if not isinstance(particles, int | np.integer) or particles < 16:
            raise ValueError(f"`particles` must be a whole number from 16 up, not {particles}")
        self.particles, self._key = int(particles), key_data(key)
        if self._bytes_per_run(True) > MAX_BYTES:
            raise ValueError(
                f"{particles:,} particles pass the limit of {MAX_BYTES >> 30} GiB: use fewer"
            )

    @cached_property
    def _locations(self) -> Locations:
        return Locations(self._monitored)

    def _settings(self) -> Any:
        return "particles", self.particles, np.asarray(self._key).tolist()

    def _bytes_per_run(self, shared_inputs: bool) -> float:
        branches, monitored = len(self.system.branches), self._monitored
        numbers = 3 * self.system.dimensions + 6 * branches * len(monitored.blocks)
        numbers += (2 + branches) * monitored.rows * self._locations.useful
        return self.particles * numbers * default_float().itemsize

    def _start(self, runs: np.ndarray) -> Swarm:
        """Particles that stay in each mode. The first step draws their states."""
        count, chances = self.particles, self.system.mode_probabilities
        xp: Any = jnp if is_traced(chances) else np
        modes = (np.arange(count) * len(chances) // count).astype(np.int32)
        weights = xp.asarray(chances, default_float())[modes] / np.bincount(modes)[modes]
        log_weights = xp.where(weights > 0, xp.log(xp.where(weights > 0, weights, 1)), -np.inf)
        one = (
            np.zeros((count, *self.system.state_shape), default_float()),
            log_weights.astype(default_float()),
            modes,
            np.tile(self._monitored.initial_rows, (count, 1)),
            np.arange(count, dtype=np.int32),
            np.tile(self._locations.initial(), (count, 1)) if self._locations.useful else None,
        )
        if len(runs) * sum(leaf.nbytes for leaf in jax.tree.leaves(one)) > MAX_BYTES:
            raise ValueError(
                f"the particles of {len(runs):,} runs pass the limit of {MAX_BYTES >> 30} GiB: "
                "take fewer runs at a time, numbering them with `first_run`"
            )
        many = jax.tree.map(lambda leaf: xp.broadcast_to(leaf, (len(runs), *leaf.shape)), one)
        return Swarm(*many, run_keys(self._key, runs))  # type: ignore[call-arg]

    def _update(
        self, table: StepInputs, belief: Swarm, readings: jax.Array, differentiable: bool
    ) -> Update:
        update = partial(self._update_one, table, differentiable)
        return jax.vmap(update)(belief, readings)

    def _map_runs(self, function: Any, *batched: Any) -> Any:
        if jax.default_backend() != "cpu":
            return jax.vmap(function)(*batched)
        return jax.lax.map(lambda run: function(*run), batched)  # none waits for another's draws

    def _predict(self, keys: jax.Array, cue: StepInputs, swarm: Swarm) -> jax.Array:
        """Each particle's next state, from the data of its own key."""
        keys = jax.random.wrap_key_data(keys)
        move = jax.vmap(self._monitored.sample_next, (0, 0, None, 0, 0))
        return jax.lax.cond(
            cue.phase == 0,
            lambda: jax.vmap(self.system.initial.sample)(keys).astype(default_float()),
            lambda: move(keys, swarm.states, cue.previous, swarm.branches, swarm.rows),
        )

    def _explain(self, x: jax.Array, branch: jax.Array, u: Any, y: jax.Array) -> Any:
        """For each next branch, its log probability and the reading's log density; and validity."""
        plant = self.system
        mode = jnp.array([b.target for b in plant.branches])[branch]
        guards = jnp.where(
            mode == np.array([b.source for b in plant.branches]), plant.guards(x, u), 0
        )
        values = y[:-1] if plant.outputs else y
        by_sensor = {h: reading_log_density(h(x, u), values) for h in plant.observations}
        logs = jnp.stack([by_sensor[b.observation] for b in plant.branches])
        logs = jnp.where(jnp.isinf(y).any(), -jnp.inf, logs)
        if plant.outputs:
            matches = jnp.isnan(y[-1]) | (y[-1] == np.array([b.output for b in plant.branches]))
            logs = jnp.where(matches, logs, -jnp.inf)
        valid = (guards == 0) | (~jnp.isnan(logs + guards) & jnp.isfinite(x).all())
        return _log(jnp.nan_to_num(guards)), jnp.where(valid & (guards > 0), logs, 0.0), valid.all()

    def _move(self, x: jax.Array, rows: jax.Array, u: Any) -> Any:
        """For each branch, the monitors' next rows and whether their signals are defined."""
        moves = [self._monitored.move(rows, x, u, b.target) for b in self.system.branches]
        signals = self.system.signals_at(x, u)
        margins = [b.monitor.margins(signals) for b in self._monitored.blocks if b.monitor]
        return *(jnp.stack(part) for part in zip(*moves, strict=True)), _hard(margins)

    def _explain_all(self, states: jax.Array, swarm: Swarm, cue: StepInputs, y: jax.Array) -> Any:
        # Branch by branch: in the other order, systematic resampling would beat with the pattern.
        explain = jax.vmap(self._explain, (0, 0, None, None), (1, 1, 0))
        return explain(states, swarm.branches, cue.input, y)

    def _draw(self, cue: StepInputs, swarm: Swarm, y: jax.Array, key: jax.Array) -> Any:
        """One round of `propose`. The keys are kept, so that a derivative can repeat the draws."""
        keys = jax.random.key_data(jax.random.split(key, self.particles))
        states = self._predict(keys, cue, swarm)
        guards, logs, valid = self._explain_all(states, swarm, cue, y)
        logs = logs[0] + guards[0] if len(logs) == 1 else jax.nn.logsumexp(guards + logs, 0)
        return (keys, states), logs, (valid | ~jnp.isfinite(swarm.log_weights)).all()

    def _update_one(
        self, cue: StepInputs, differentiable: bool, swarm: Swarm, y: jax.Array
    ) -> Update:
        count = self.particles
        key, moving, drawing, pairing = jax.random.split(jax.random.wrap_key_data(swarm.key), 4)
        least, wanted = min(MIN_EFFECTIVE, count**0.5, count / 20), min(WANTED_EFFECTIVE, count / 3)
        fixed = jax.lax.stop_gradient(swarm.log_weights)
        draws = propose(moving, partial(self._draw, cue, swarm, y), fixed, least, wanted)
        possible, missing = draws.effective > 0, jnp.isnan(y).all()
        weights = jax.nn.softmax(fixed + draws.log_sum)
        effective, renew = effective_size(weights, draws.kept[1], swarm.families)
        unusable = first_of(
            (missing, Status.OK),
            (~possible, Status.IMPOSSIBLE_READING),
            (effective < least, Status.PARTICLES_COLLAPSED),
        )

        # A reading that is unusable must leave the same particles as a missing one.
        blind = missing | (unusable != 0)
        keys, states = select(blind, draws.first, draws.kept)
        if differentiable:
            states = self._predict(keys, cue, swarm)
        guards, logs, _ = self._explain_all(states, swarm, cue, y)
        rows, defined, hard = jax.vmap(self._move, (0, 0, None), (1, 1, 0))(
            states, swarm.rows, cue.input
        )
        prior = swarm.log_weights + guards + hard
        joint = (prior + jnp.where(blind, 0.0, logs + draws.log_correction)).ravel()
        evidence = jax.nn.logsumexp(joint)
        valid = draws.valid & (defined | ~jnp.isfinite(prior)).all()

        log_weights, rows = joint - evidence, rows.reshape(len(joint), -1)
        strata, masses, summaries = self._summarise(jnp.exp(log_weights), states, rows)
        summaries["effective_sample_size"] = jnp.where(possible, effective, 0.0)
        deviations = jnp.nan_to_num((states - summaries["mean"]) / summaries["std"])
        chosen, log_weights = resample(
            drawing, log_weights, strata, masses.size, deviations.reshape(count, -1)
        )
        branches, parents = jnp.divmod(chosen, count)
        by_row, chances = masses.sum(0), None
        if self._locations.useful:
            chances = self._locations.share(pairing, swarm, states, cue.previous)
            chances = self._locations.move(chances, states, cue.input)
            by_row, chances = (jnp.exp(joint - evidence)[:, None] * chances).sum(0), chances[chosen]
        families = jnp.where(renew & ~blind, parents, swarm.families[parents])
        return Update(
            Swarm(
                states[parents],
                log_weights,
                branches,
                rows[chosen],
                families,
                chances,
                jax.random.key_data(key),
            ),
            unusable,
            first_of((~valid, Status.INVALID_MODEL)),
            jnp.where(blind, 0.0, evidence),
            by_row,
            summaries,
        )

    def _summarise(self, weights: jax.Array, states: jax.Array, rows: jax.Array) -> Any:
        """Each candidate's strata, the mass of each mode and row, and the fields of a trace."""
        plant, monitored = self.system, self._monitored
        modes = jnp.repeat(jnp.array([b.target for b in plant.branches], jnp.int32), len(states))
        strata = modes[:, None] * monitored.rows + rows
        size = len(plant.mode_probabilities) * monitored.rows
        masses = totals(jnp.repeat(weights, rows.shape[1]), strata.ravel(), size)
        masses = masses.reshape(-1, monitored.rows)
        own = weights.reshape(-1, len(states)).sum(0).reshape(-1, *[1] * len(plant.state_shape))
        mean = (own * states).sum(0)
        summaries = {"mean": mean, "std": jnp.sqrt((own * (states - mean) ** 2).sum(0))}
        if plant.mode_names:
            summaries["p_mode"] = masses[:, : monitored.blocks[0].rows.stop].sum(1)
        return strata, masses, summaries

    def _restart(self, belief: Swarm, which: jax.Array) -> Swarm:
        rows = jnp.where(which[:, None], self._monitored.initial_rows, belief.rows)
        chances = self._locations.restart(belief.chances, which) if self._locations.useful else None
        return belief._replace(rows=rows, chances=chances)


@jax.custom_jvp
def _hard(margins: list[jax.Array]) -> jax.Array:
    """Zero, and a refusal where a derivative would miss the mass that crosses a boundary."""
    return jnp.zeros((), default_float())


@_hard.defjvp
def _refuse_derivative(*_: Any) -> Any:
    raise ValueError(
        "a ParticleFilter's P(fault) has no useful derivative in the dynamics or in a constant of "
        "the requirement: use a GridFilter, or `likelihood` for the log-likelihood alone"
    )


def _log(values: jax.Array) -> jax.Array:
    return jnp.where(values > 0, jnp.log(jnp.where(values > 0, values, 1.0)), -jnp.inf)
