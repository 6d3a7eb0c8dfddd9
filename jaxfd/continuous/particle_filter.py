"""The filter of Chen and Kumar by sequential Monte Carlo, for plants that a grid cannot hold."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxfd.continuous.cues import Cue
from jaxfd.continuous.filtering import Filter
from jaxfd.continuous.readings import reading_log_density
from jaxfd.continuous.refinement import Requirement
from jaxfd.continuous.results import Update
from jaxfd.continuous.system import Plant
from jaxfd.core.arrays import default_float, is_traced
from jaxfd.core.random import key_data, run_keys
from jaxfd.core.status import OnError, Status

MIN_EFFECTIVE = 20
"""An effective sample size under this, or under a twentieth of a small swarm, is a collapse."""

RETRY_BELOW, RETRY_COPIES, RETRY_MOST = 100, 16, 2**21
"""A step that leaves fewer effective particles is tried again with more draws from each."""

EVEN_SHARE = 0.25
"""The share of the particles that is dealt evenly to the occupied modes and locations."""

MAX_BYTES = 2**32
"""The most working memory that one run may need."""


class Swarm(NamedTuple):
    """Weighted particles, each with the branch that it last took and its monitors' rows."""

    states: jax.Array
    log_weights: jax.Array
    branches: jax.Array
    rows: jax.Array
    key: jax.Array


@jax.tree_util.register_static
class ParticleFilter(Filter):
    """The same filter as `GridFilter`, for any dimension, no bounds, and noise with no density.

    Each particle takes every edge out of its mode, with that edge's probability as a weight.
    Resampling keeps particles in every occupied mode and location, with weights to match, so a
    small P(fault) does not die out. The error falls as 1 / sqrt(`particles`).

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

    def _settings(self) -> Any:
        return "particles", self.particles, np.asarray(self._key).tolist()

    def _bytes_per_run(self, shared_inputs: bool) -> float:
        numbers = 3 * self.system.dimensions + 6 * len(self.system.branches) * len(
            self._refinement.blocks
        )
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
            np.tile(self._refinement.initial_rows, (count, 1)),
        )
        many = [xp.broadcast_to(leaf, (len(runs), *leaf.shape)) for leaf in one]
        return Swarm(*many, run_keys(self._key, runs))  # type: ignore[call-arg]

    def _update(
        self, table: Cue, belief: Swarm, readings: jax.Array, differentiable: bool
    ) -> Update:
        def attempt(copies: int) -> Update:
            return jax.vmap(partial(self._update_one, copies), (None, 0, 0))(
                table, belief, readings
            )

        first, copies = attempt(1), min(RETRY_COPIES, RETRY_MOST // self.particles)
        if copies < 2:
            return first
        poor = first.summaries["effective_sample_size"] < min(RETRY_BELOW, self.particles / 10)

        def retry() -> Update:
            second = attempt(copies)
            # A reading that stays unusable must leave the same particles as a missing one.
            better = poor & ((first.unusable == 0) | (second.unusable == 0))

            def choose(new: jax.Array, old: jax.Array) -> jax.Array:
                return jnp.where(better.reshape(-1, *[1] * (old.ndim - 1)), new, old)

            return jax.tree.map(choose, second, first)

        return jax.lax.cond(poor.any(), retry, lambda: first)

    def _map_runs(self, function: Any, *batched: Any) -> Any:
        if jax.default_backend() != "cpu":
            return jax.vmap(function)(*batched)
        return jax.lax.map(lambda run: function(*run), batched)  # `vmap` would retry every step

    def _predict(self, key: jax.Array, cue: Cue, swarm: Swarm) -> jax.Array:
        plant = self.system

        def start() -> jax.Array:
            return plant.initial.sample(key, (len(swarm.states),)).astype(default_float())

        def move(key: jax.Array, x: jax.Array, branch: jax.Array, rows: jax.Array) -> jax.Array:
            return self._refinement.sample_next(key, x, cue.previous, branch, rows)

        keys = jax.random.split(key, len(swarm.states))
        moved = jax.vmap(move)
        return jax.lax.cond(
            cue.phase == 0, start, lambda: moved(keys, swarm.states, swarm.branches, swarm.rows)
        )

    def _branch_out(
        self, x: jax.Array, mode: jax.Array, rows: jax.Array, u: Any, y: jax.Array
    ) -> Any:
        """For each branch: its guard, the reading's log density, the next rows, and validity."""
        plant = self.system
        guards = jnp.where(
            mode == np.array([b.source for b in plant.branches]), plant.guards(x, u), 0
        )
        values = y[:-1] if plant.outputs else y
        by_sensor = {h: reading_log_density(h(x, u), values) for h in plant.observations}
        logs = jnp.stack([by_sensor[branch.observation] for branch in plant.branches])
        logs = jnp.where(jnp.isinf(y).any(), -jnp.inf, logs)
        if plant.outputs:
            matches = jnp.isnan(y[-1]) | (y[-1] == np.array([b.output for b in plant.branches]))
            logs = jnp.where(matches, logs, -jnp.inf)
        monitors = [block.monitor for block in self._refinement.blocks if block.monitor]
        logs += _hard([monitor.margins(plant.signals_at(x, u)) for monitor in monitors])
        moves = [self._refinement.move(rows, x, u, branch.target) for branch in plant.branches]
        moved, defined = (jnp.stack(part) for part in zip(*moves, strict=True))
        valid = (guards == 0) | (defined & ~jnp.isnan(logs + guards) & jnp.isfinite(x).all())
        return (
            jnp.nan_to_num(guards),
            jnp.where(valid & (guards > 0), logs, 0.0),
            moved,
            valid.all(),
        )

    def _update_one(self, copies: int, cue: Cue, swarm: Swarm, reading: jax.Array) -> Update:
        plant, refinement = self.system, self._refinement
        key, *fresh = jax.random.split(jax.random.wrap_key_data(swarm.key), 5)
        moving, drawing = fresh[:2] if copies == 1 else fresh[2:]
        repeated = [jnp.concatenate([part] * copies) for part in swarm[:-1]]
        swarm = Swarm(*repeated, swarm.key)  # type: ignore[call-arg]
        count = copies * self.particles
        states = self._predict(moving, cue, swarm)
        targets = jnp.array([branch.target for branch in plant.branches], jnp.int32)
        # Branch by branch: in the other order, systematic resampling would beat with the pattern.
        guards, logs, rows, valid = jax.vmap(self._branch_out, (0, 0, 0, None, None), (1, 1, 1, 0))(
            states, targets[swarm.branches], swarm.rows, cue.input, reading
        )
        prior = swarm.log_weights - np.log(copies).item() + _log(guards)
        evidence = jax.nn.logsumexp(prior + logs)
        possible = jnp.isfinite(evidence)
        weights = jnp.exp(prior + logs - jnp.where(possible, evidence, 0.0))
        by_parent = weights.reshape(-1, self.particles).sum(0)
        effective = jnp.where(possible, 1 / jnp.maximum((by_parent**2).sum(), 1e-30), 0.0)
        missing = jnp.isnan(reading).all()
        collapsed = (effective < min(MIN_EFFECTIVE, self.particles / 20)) * int(
            Status.PARTICLES_COLLAPSED
        )
        unusable = jnp.where(
            missing, 0, jnp.where(possible, collapsed, int(Status.IMPOSSIBLE_READING))
        )
        blind = missing | (unusable != 0)
        log_weights = jax.nn.log_softmax(jnp.where(blind, prior, prior + logs).ravel())
        weights = jnp.exp(log_weights)
        fatal = jnp.where(
            (~valid & jnp.isfinite(swarm.log_weights)).any(), int(Status.INVALID_MODEL), 0
        )

        rows, modes = rows.reshape(len(weights), -1), jnp.repeat(targets, count)
        strata = modes[:, None] * refinement.rows + rows
        shape = len(plant.mode_probabilities), refinement.rows
        masses = _totals(
            jnp.repeat(weights, rows.shape[1]), strata.ravel(), np.prod(shape)
        ).reshape(shape)
        own = weights.reshape(-1, count).sum(0).reshape(-1, *[1] * len(plant.state_shape))
        mean = (own * states).sum(0)
        summaries = {
            "mean": mean,
            "std": jnp.sqrt((own * (states - mean) ** 2).sum(0)),
            "effective_sample_size": effective,
        }
        if plant.mode_names:
            summaries["p_mode"] = masses[:, : refinement.blocks[0].rows.stop].sum(1)

        chosen, log_weights = resample(drawing, log_weights, strata, np.prod(shape), self.particles)
        branches, parents = jnp.divmod(chosen, count)
        swarm = Swarm(
            states[parents], log_weights, branches, rows[chosen], jax.random.key_data(key)
        )
        return Update(
            swarm,
            unusable.astype(jnp.int32),
            fatal,
            jnp.where(blind, 0.0, evidence),
            masses.sum(0),
            summaries,
        )

    def _restart(self, belief: Swarm, which: jax.Array) -> Swarm:
        return belief._replace(
            rows=jnp.where(which[:, None], self._refinement.initial_rows, belief.rows)
        )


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


def _totals(values: jax.Array, groups: jax.Array, count: Any) -> jax.Array:
    """The sum in each group. Summing in blocks keeps float32 accurate for millions of values."""
    blocks = -(-len(values) // 1024) if count <= 1024 else 1
    block = np.arange(len(values), dtype=np.int32) * np.int64(blocks) // len(values)
    return (
        jax.ops.segment_sum(values, groups + (block * count).astype(np.int32), blocks * int(count))
        .reshape(blocks, -1)
        .sum(0)
    )


def resample(
    key: jax.Array, log_weights: jax.Array, strata: jax.Array, count: Any, size: int
) -> tuple[jax.Array, jax.Array]:
    """Systematic resampling that favours light strata, and the log weights that undo the favour.

    Args:
        key: for the one random offset.
        log_weights: those of the candidates, normalised.
        strata: each candidate's stratum under each requirement: (candidates, requirements).
        count: the number of strata.
        size: how many to draw.
    """
    fixed, even = jax.lax.stop_gradient(log_weights), jnp.zeros_like(log_weights)
    for column in strata.T:
        # In logs, so that a stratum survives however small its mass is.
        top = jax.ops.segment_max(fixed, column, int(count))
        occupied = jnp.isfinite(top)
        within = jnp.exp(fixed - jnp.where(occupied, top, 0.0)[column])
        totals = jnp.where(occupied, _totals(within, column, count), 1.0)
        even = even + within / totals[column] / occupied.sum()
    chances = (1 - EVEN_SHARE) * jnp.exp(fixed) + EVEN_SHARE * even / strata.shape[1]

    # Whole and fractional copies are counted apart, since a float32 sum cannot place millions.
    whole, fraction = jnp.divmod(chances / chances.sum() * size, 1)
    ticks = (fraction * 2**24).astype(jnp.uint32)
    passed = jnp.cumsum(ticks) + jax.random.bits(key, dtype=jnp.uint32)
    ends = jnp.cumsum(whole.astype(jnp.int32) + ((passed & (2**24 - 1)) < ticks))
    chosen = jnp.cumsum(jnp.zeros(size, jnp.int32).at[ends].add(1, mode="drop"))
    chosen = jnp.where(chosen < len(chances), chosen, jnp.argmax(chances)).astype(jnp.int32)
    return chosen, jax.nn.log_softmax(log_weights[chosen] - jnp.log(chances[chosen]))
