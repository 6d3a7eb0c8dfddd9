"""The engine that holds the belief as weighted particles."""

from functools import partial
from typing import NoReturn

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from jaxfd.continuous.densities import safe_log
from jaxfd.continuous.filter import PlantEngine
from jaxfd.continuous.monitored import MonitoredPlant
from jaxfd.continuous.particles.locations import Locations, Swarm
from jaxfd.continuous.particles.proposal import propose, select
from jaxfd.continuous.particles.resampling import effective_size, resample, totals
from jaxfd.continuous.particles.variance import carry_variance, error_of
from jaxfd.continuous.readings import reading_log_density
from jaxfd.continuous.rounding import MOST_ROUNDING, rounding
from jaxfd.core.arrays import default_float, namespace, repeat_leading
from jaxfd.core.keys import as_key, key_data, run_keys
from jaxfd.core.pytrees import derived
from jaxfd.core.status import Status, first_of
from jaxfd.core.types import Array, Inputs
from jaxfd.detect.engine import Batching, Update
from jaxfd.detect.inputs import StepInputs

MIN_EFFECTIVE = 100
"""A collapse is an effective sample size under this, √particles and a twentieth of them."""

WANTED_EFFECTIVE = 2000
"""A step goes on drawing until its draws are worth this many, or a third of a smaller swarm."""

MAX_BYTES = 2**32
"""The most working memory that one run may need, and the most for the particles of a batch."""


Triple = tuple[jax.Array, jax.Array, jax.Array]


class ParticleEngine(PlantEngine[Swarm]):
    """Equations (5)-(10) of Chen and Kumar by sequential Monte Carlo."""

    key: Array
    particles: int = eqx.field(static=True)

    def __init__(self, model: MonitoredPlant, particles: int, key: jax.Array) -> None:
        if not isinstance(particles, int | np.integer) or particles < 16:
            raise ValueError(f"`particles` must be a whole number from 16 up, not {particles}")
        self.model, self.particles, self.key = model, int(particles), key_data(key)
        if self.batching(1, True).bytes_per_run > MAX_BYTES:
            raise ValueError(
                f"{particles:,} particles pass the limit of {MAX_BYTES >> 30} GiB: use fewer"
            )

    @derived
    def _locations(self) -> Locations:
        return Locations(self.model)

    @property
    def settings(self) -> object:
        """The number of particles and their key."""
        return "particles", self.particles, np.asarray(self.key).tolist()

    def batching(self, runs: int, shared_inputs: bool) -> Batching:
        """On a CPU the runs go one by one, so that none waits for another's draws."""
        model, branches = self.model, len(self.model.plant.branches)
        numbers = 3 * model.plant.dimensions + 6 * branches * len(model.blocks)
        numbers += (2 + branches) * model.rows * self._locations.useful
        size = self.particles * numbers * default_float().itemsize
        return Batching(size, vectorise=jax.default_backend() != "cpu")

    def start(self, runs: np.ndarray) -> Swarm:
        """Particles that stay in each mode. The first step draws their states."""
        count, chances = self.particles, self.model.plant.mode_probabilities
        xp = namespace(chances)
        modes = (np.arange(count) * len(chances) // count).astype(np.int32)
        weights = xp.asarray(chances, default_float())[modes] / np.bincount(modes)[modes]
        log_weights = xp.where(weights > 0, xp.log(xp.where(weights > 0, weights, 1)), -np.inf)
        one = (
            np.zeros((count, *self.model.plant.state_shape), default_float()),
            log_weights.astype(default_float()),
            modes,
            np.tile(self.model.initial_rows, (count, 1)),
            np.arange(count, dtype=np.int32),
            np.tile(self._locations.initial(), (count, 1)) if self._locations.useful else None,
        )
        if len(runs) * sum(leaf.nbytes for leaf in jax.tree.leaves(one)) > MAX_BYTES:
            raise ValueError(
                f"the particles of {len(runs):,} runs pass the limit of {MAX_BYTES >> 30} GiB: "
                "take fewer runs at a time, numbering them with `first_run`"
            )
        variance = np.zeros((len(runs), len(self.model.blocks), 2), default_float())
        return Swarm._make([*repeat_leading(one, runs.shape), run_keys(self.key, runs), variance])

    def update(self, prepared: StepInputs, belief: Swarm, readings: jax.Array) -> Update[Swarm]:
        """One step."""
        return jax.vmap(partial(self._update_one, prepared))(belief, readings)

    def _predict(self, keys: jax.Array, inputs: StepInputs, swarm: Swarm) -> jax.Array:
        """Each particle's next state, from the data of its own key."""
        keys = as_key(keys)
        move = jax.vmap(self.model.sample_next, (0, 0, None, 0, 0))
        return jax.lax.cond(
            inputs.phase == 0,
            lambda: jax.vmap(self.model.plant.initial.sample)(keys).astype(default_float()),
            lambda: move(keys, swarm.states, inputs.previous, swarm.branches, swarm.rows),
        )

    def _explain(self, x: jax.Array, branch: jax.Array, u: Inputs, y: jax.Array) -> Triple:
        """For each next branch, its log probability and the reading's log density; and validity."""
        plant = self.model.plant
        mode = jnp.array([b.target for b in plant.branches])[branch]
        guards = jnp.where(
            mode == np.array([b.source for b in plant.branches]), plant.guards(x, u), 0
        )
        values = y[:-1] if plant.outputs else y
        by_sensor = [reading_log_density(h(x, u), values) for h in plant.observations]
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

    def _move(self, x: jax.Array, rows: jax.Array, u: Inputs) -> Triple:
        """For each branch, the monitors' next rows and whether their signals are defined."""
        moves = [self.model.move(rows, x, u, b.target) for b in self.model.plant.branches]
        signals = self.model.plant.signals_at(x, u)
        margins = [b.monitor.margins(signals) for b in self.model.blocks if b.monitor]
        moved, defined = map(jnp.stack, zip(*moves, strict=True))
        return moved, defined, _hard(margins)

    def _explain_all(
        self, states: jax.Array, swarm: Swarm, inputs: StepInputs, y: jax.Array
    ) -> Triple:
        # Branch by branch: in the other order, systematic resampling would beat with the pattern.
        explain = jax.vmap(self._explain, (0, 0, None, None), (1, 1, 0))
        return explain(states, swarm.branches, inputs.current, y)

    def _draw(
        self, inputs: StepInputs, swarm: Swarm, y: jax.Array, key: jax.Array
    ) -> tuple[tuple[jax.Array, jax.Array], jax.Array, jax.Array]:
        """One round of `propose`. The keys are kept, so that a derivative can repeat the draws."""
        keys = jax.random.key_data(jax.random.split(key, self.particles))
        states = self._predict(keys, inputs, swarm)
        guards, logs, valid = self._explain_all(states, swarm, inputs, y)
        logs = logs[0] + guards[0] if len(logs) == 1 else jax.nn.logsumexp(guards + logs, 0)
        return (keys, states), logs, (valid | ~jnp.isfinite(swarm.log_weights)).all()

    def _update_one(self, inputs: StepInputs, swarm: Swarm, y: jax.Array) -> Update[Swarm]:
        count = self.particles
        key, moving, drawing, pairing = jax.random.split(as_key(swarm.key), 4)
        least, wanted = min(MIN_EFFECTIVE, count**0.5, count / 20), min(WANTED_EFFECTIVE, count / 3)
        fixed = jax.lax.stop_gradient(swarm.log_weights)
        draws = propose(moving, partial(self._draw, inputs, swarm, y), fixed, least, wanted)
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
        if self.transformed:
            states = self._predict(keys, inputs, swarm)
        guards, logs, _ = self._explain_all(states, swarm, inputs, y)
        rows, defined, hard = jax.vmap(self._move, (0, 0, None), (1, 1, 0))(
            states, swarm.rows, inputs.current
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
        weights, by_row, chances = jnp.exp(joint - evidence), masses.sum(0), None
        spread, inherited = by_row * (1 - by_row), None
        if self._locations.useful:
            inherited = self._locations.share(pairing, swarm, states, inputs.previous)
            chances = self._locations.move(inherited, states, inputs.current)
            by_row = (weights[:, None] * chances).sum(0)
            spread, chances = (weights[:, None] * (chances - by_row) ** 2).sum(0), chances[chosen]
        before = self._by_row(jnp.exp(swarm.log_weights), swarm.rows, swarm.chances)
        weighed = self._by_row(weights.reshape(-1, count).sum(0), swarm.rows, inherited)
        worth = jnp.where(blind, 1 / (jnp.exp(fixed) ** 2).sum(), effective)
        variance = carry_variance(
            self.model, swarm.variance, before, weighed, by_row, spread / worth
        )

        families = jnp.where(renew & ~blind, parents, swarm.families[parents])
        key = jax.random.key_data(key)
        likeliest = states[jnp.argmax(weights) % count]
        lost = rounding(self.model, likeliest, inputs.current, summaries["std"])
        return Update(
            Swarm(
                states[parents],
                log_weights,
                branches,
                rows[chosen],
                families,
                chances,
                key,
                variance,
            ),
            jnp.where(blind, 0.0, evidence),
            self.model.results(by_row, error_of(self.model, variance, worth)) | summaries,
            unusable,
            first_of((lost > MOST_ROUNDING, Status.IMPRECISE), (~valid, Status.INVALID_MODEL)),
        )

    def _by_row(self, weights: jax.Array, rows: jax.Array, chances: jax.Array | None) -> jax.Array:
        if chances is not None:
            return (weights[:, None] * chances).sum(0)
        return totals(jnp.repeat(weights, rows.shape[1]), rows.ravel(), self.model.rows)

    def _summarise(
        self, weights: jax.Array, states: jax.Array, rows: jax.Array
    ) -> tuple[jax.Array, jax.Array, dict[str, jax.Array]]:
        """Each candidate's strata, the mass of each mode and row, and the fields of a trace."""
        plant, model = self.model.plant, self.model
        modes = jnp.repeat(jnp.array([b.target for b in plant.branches], jnp.int32), len(states))
        strata = modes[:, None] * model.rows + rows
        size = len(plant.mode_probabilities) * model.rows
        masses = totals(jnp.repeat(weights, rows.shape[1]), strata.ravel(), size)
        masses = masses.reshape(-1, model.rows)
        own = weights.reshape(-1, len(states)).sum(0).reshape(-1, *[1] * len(plant.state_shape))
        mean = (own * states).sum(0)
        summaries = {"mean": mean, "std": jnp.sqrt((own * (states - mean) ** 2).sum(0))}
        if plant.mode_names:
            summaries["p_mode"] = masses[:, : model.blocks[0].rows.stop].sum(1)
        return strata, masses, summaries

    def restart(self, belief: Swarm, which: jax.Array) -> Swarm:
        """Send every particle to the first row of some monitors."""
        rows = jnp.where(which[:, None], self.model.initial_rows, belief.rows)
        chances = None if belief.chances is None else self._locations.restart(belief.chances, which)
        variance = jnp.where(which[..., None], 0.0, belief.variance)
        return belief._replace(rows=rows, chances=chances, variance=variance)


@jax.custom_jvp
def _hard(margins: list[jax.Array]) -> jax.Array:
    """Zero, and a refusal where a derivative would miss the mass that crosses a boundary."""
    return jnp.zeros((), default_float())


@_hard.defjvp
def _refuse_derivative(*_: object) -> NoReturn:
    raise ValueError(
        "a ParticleFilter's P(fault) has no useful derivative in the dynamics or in a constant of "
        "the requirement: use a GridFilter, or `likelihood` for the log-likelihood alone"
    )
