"""One step of the exact filter on a grid."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxfd.continuous.grid.checks import UNJUDGED, far_weight, judge, underflow
from jaxfd.continuous.grid.layout import Layout
from jaxfd.continuous.grid.monitor_moves import MonitorMoves
from jaxfd.continuous.grid.nodes import mesh, outer_nodes
from jaxfd.continuous.grid.storage import GridBelief, Mass
from jaxfd.continuous.grid.tables import StepTable
from jaxfd.continuous.monitored import MonitoredPlant
from jaxfd.continuous.readings import best_log_density, reading_log_density
from jaxfd.continuous.system import Observation
from jaxfd.core.arrays import total
from jaxfd.core.status import Status, first_of
from jaxfd.core.types import Scalar
from jaxfd.detect.engine import Update

SUBSAMPLES = 31
"""Points in each cell at which a sensor with an edge or a kink is evaluated."""


class Likelihoods(NamedTuple):
    """How well each node explains each run's reading.

    Attributes:
        scaled: for each branch, the likelihood over its peak on the grid, as (runs, nodes).
        peak: the log of that peak.
        headroom: how much better a state beyond the bounds could do, if the plant can jump there.
    """

    scaled: list[jax.Array]
    peak: jax.Array
    headroom: jax.Array | None


class GridStep(NamedTuple):
    """The step of one grid."""

    model: MonitoredPlant
    layout: Layout
    moves: MonitorMoves

    def __call__(
        self, table: StepTable, belief: GridBelief, readings: jax.Array
    ) -> Update[GridBelief]:
        """Apply the dynamics, weight by the reading, normalise, and move the monitors."""
        plant, floor = self.model.plant, self.layout.floor
        priors = self.predict(table, belief.mass)
        likelihoods, peak, headroom = self.likelihoods(table, readings)
        totals = [total(part.sum(1) for part in self._first_monitor(own)) for own in priors]
        by_mode = [jnp.zeros(())] * len(priors)
        for branch, guard, likelihood in zip(
            plant.branches, table.guards, likelihoods, strict=True
        ):
            by_mode[branch.source] += guard * likelihood
        tiny = []
        if not self.layout.forgets:
            tiny = [
                underflow(t, own[-1][:, 0], floor) for t, own in zip(totals, priors, strict=True)
            ]
        far = jnp.zeros_like(peak)
        if headroom is not None:
            outer = outer_nodes(self.layout.shape)
            far = far_weight(outer, totals, by_mode, headroom, belief.suspected)
        unusable, fatal, blind, norm = judge(
            table.flags, totals, tiny, by_mode, readings, floor, far
        )
        suspected = jnp.where(blind, belief.suspected, far / jax.lax.stop_gradient(norm))

        # Equation (7), but normalised over the locations and the states together.
        weights = [_unless(blind, 1.0, part, norm) for part in likelihoods]
        mass = self.moves.move(priors, weights, table.shares)
        rows, beyond = self._by_row(mass)
        if tiny:
            self._add_underflow(mass, tiny, table.guards, weights)
        unjudged = belief.unjudged + jax.lax.stop_gradient(beyond)
        fatal = first_of((fatal != 0, fatal), ((unjudged > UNJUDGED).any(-1), Status.OUT_OF_BOUNDS))

        edges = None
        if table.panels is not None and belief.edges is not None:
            moved = (jnp.abs(belief.edges - table.panels.before) > table.panels.slack).any(-1)
            fatal = first_of((moved, Status.NODES_MOVED), (True, fatal))
            unusable = jnp.where(moved, 0, unusable)
            edges = jnp.broadcast_to(table.panels.after, (len(readings), len(table.panels.after)))

        posterior = _unless(blind, total(totals), total(map(jnp.multiply, totals, by_mode)), norm)
        results = self.model.results(rows) | self._moments(table, posterior)
        if plant.mode_names:
            results["p_mode"] = self._modes(mass)
        log_likelihood = jnp.where(blind, 0.0, jnp.log(norm) + peak)
        return Update(
            GridBelief(mass, unjudged, suspected, edges), log_likelihood, results, unusable, fatal
        )

    def predict(self, table: StepTable, mass: Mass) -> Mass:
        """The integral of equation (9): the mass of each mode, with every group on all nodes."""
        plant, groups, fault = self.model.plant, self.moves.groups, self.model.blocks[0].fault
        transitions = self.layout.families.transitions(plant)
        apply = partial(self.layout.kernel.apply, transitions, table.dynamics)
        spans = [group.nodes for group in groups] + [slice(None)] * (not self.layout.forgets)
        priors = [[jnp.zeros(())] * len(spans) for _ in plant.mode_probabilities]
        for (transition, mode), parts in zip(self.moves.flows, mass, strict=True):
            moved = apply(transition, parts, spans)
            if plant.after_fault and fault is not None:
                i = next(i for i, group in enumerate(groups) if fault in group.rows)
                row = slice(at := fault - groups[i].rows.start, at + 1)
                (changed,) = apply(len(transitions) - 1, [parts[i][:, row]], [spans[i]])
                moved[i] = moved[i].at[:, row].set(changed)
            priors[mode] = [old + new for old, new in zip(priors[mode], moved, strict=True)]
        return priors

    def likelihoods(self, table: StepTable, readings: jax.Array) -> Likelihoods:
        """h(y | x, u) for each branch."""
        plant, states = self.model.plant, mesh(table.states)
        values = readings[:, :-1] if plant.outputs else readings
        if table.cells is not None:
            # A lattice that is evenly spaced along each axis of a cell.
            steps = np.arange(SUBSAMPLES)[:, None] * np.array([1, 12, 7])[: plant.dimensions]
            offsets = ((steps % SUBSAMPLES + 0.5) / SUBSAMPLES - 0.5).astype(states.dtype)
            states = states + offsets[:, None] * mesh(table.cells)
        states = states.reshape(-1, *plant.state_shape)

        def logs_of(observation: Observation) -> jax.Array:
            def at(x: jax.Array, y: jax.Array) -> jax.Array:
                return reading_log_density(observation(x, table.input), y)

            logs = jax.vmap(jax.vmap(at, (0, None)), (None, 0))(states, values)
            return jnp.where(jnp.isnan(logs), -jnp.inf, logs)

        logs = list(map(logs_of, plant.observations))
        peak = jnp.stack([part.max(-1) for part in jax.lax.stop_gradient(logs)]).max(0)
        peak = jnp.where(jnp.isfinite(peak), peak, 0.0)
        shape = len(readings), -1, self.layout.size
        scaled = [jnp.exp(part - peak[:, None]).reshape(shape).mean(1) for part in logs]
        likelihoods = [scaled[branch.observation] for branch in plant.branches]
        if plant.outputs:
            heard = readings[:, -1:]
            matches = [jnp.isnan(heard) | (heard == branch.output) for branch in plant.branches]
            likelihoods = list(map(jnp.multiply, likelihoods, matches))
        if not self.layout.families.long_jumps:
            return Likelihoods(likelihoods, peak, None)

        def best(sensor: Observation, at: jax.Array, y: jax.Array) -> jax.Array:
            return best_log_density(sensor(states[at], table.input), y)

        bests = [
            jax.vmap(partial(best, sensor))(part.argmax(-1), values)
            for sensor, part in zip(plant.observations, logs, strict=True)
        ]
        headroom = jnp.exp(jnp.minimum(jnp.nan_to_num(jnp.stack(bests).max(0) - peak), 60))
        return Likelihoods(likelihoods, peak, jax.lax.stop_gradient(headroom))

    def _first_monitor(self, parts: list[jax.Array]) -> list[jax.Array]:
        """The parts of one monitor, which add up to the whole belief."""
        rows = self.model.blocks[0].rows
        return parts[: sum(group.rows.start in rows for group in self.moves.groups)]

    def _by_row(self, mass: Mass) -> tuple[jax.Array, jax.Array]:
        """Each row's probability, and each monitor's mass beyond the bounds without a fault."""
        outer, sums, beyond = outer_nodes(self.layout.shape), [], []
        for i, group in enumerate(self.moves.groups):
            own = total(parts[i] for parts in mass)
            sums.append(own.sum(-1))
            beyond.append(own[..., np.flatnonzero(outer[group.nodes])].sum(-1))
        undecided = np.zeros((self.model.rows, len(self.model.blocks)), bool)
        for i, block in enumerate(self.model.blocks):
            rows = [row for row in block.rows if row not in (block.fault, block.broken)]
            undecided[rows, i] = block.fault is not None
        return jnp.concatenate(sums, 1), (jnp.concatenate(beyond, 1)[..., None] * undecided).sum(1)

    def _add_underflow(
        self, mass: Mass, tiny: list[jax.Array], guards: jax.Array, weights: list[jax.Array]
    ) -> None:
        """Add to each flow its row of the mass that was too small to be accurate."""
        carried = dict.fromkeys(self.moves.flows, jnp.zeros(()))
        for branch, guard, weight in zip(self.model.plant.branches, guards, weights, strict=True):
            carried[branch.transition, branch.target] += tiny[branch.source] * guard * weight
        for parts, row in zip(mass, carried.values(), strict=True):
            parts.append(jax.lax.stop_gradient(row[:, None]))

    def _modes(self, mass: Mass) -> jax.Array:
        modes = [jnp.zeros(())] * len(self.model.plant.mode_names)
        for (_, mode), parts in zip(self.moves.flows, mass, strict=True):
            modes[mode] += total(part.sum((1, 2)) for part in self._first_monitor(parts))
        return jnp.clip(jnp.stack(modes, -1), 0, 1)

    def _moments(self, table: StepTable, posterior: jax.Array) -> dict[str, jax.Array]:
        runs, shape = len(posterior), self.layout.shape
        joint, means, stds = posterior.reshape(runs, *shape), [], []
        for axis, states in enumerate(table.states):
            marginal = joint.sum([1 + other for other in range(len(shape)) if other != axis])
            middle = states[len(states) // 2]
            means.append(middle + (marginal * (states - middle)).sum(-1))
            variance = (marginal * (states - means[-1][:, None]) ** 2).sum(-1)
            stds.append(jnp.where(variance > 0, jnp.sqrt(jnp.where(variance > 0, variance, 1)), 0))
        return {
            name: jnp.stack(values, -1).reshape(runs, *self.model.plant.state_shape)
            for name, values in (("mean", means), ("std", stds))
        }


def _unless(blind: jax.Array, without: Scalar, seen: jax.Array, norm: jax.Array) -> jax.Array:
    return jnp.where(blind[:, None], without, seen) * (1 / norm)[:, None]
