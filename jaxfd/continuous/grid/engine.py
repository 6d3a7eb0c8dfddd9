"""One step of the exact filter on a grid."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxfd.continuous.grid import kernels
from jaxfd.continuous.grid.checks import UNJUDGED, doubt, first_of, judge, leap_weight
from jaxfd.continuous.grid.monitor_moves import MonitorMoves
from jaxfd.continuous.grid.nodes import mesh, outer_nodes
from jaxfd.continuous.grid.planning import Layout
from jaxfd.continuous.grid.tables import Table
from jaxfd.continuous.monitored import MonitoredPlant
from jaxfd.continuous.readings import best_log_density, reading_log_density
from jaxfd.continuous.system import Transition
from jaxfd.core.arrays import matmul
from jaxfd.core.status import Status
from jaxfd.detect.results import Update

SUBSAMPLES = 31
"""Points in each cell at which a sensor with an edge or a kink is evaluated."""


class Belief(NamedTuple):
    """The posterior of a chunk of runs.

    Attributes:
        mass: for each flow, each band's mass as (runs, rows, nodes). Unless the plant forgets its
            tails, a last row follows the mass that was ever too small to be accurate.
        unjudged: for each monitor, what has been beyond the bounds without a fault.
        suspected: a bound on the chance that the plant has leapt far beyond them.
    """

    mass: list[list[jax.Array]]
    unjudged: jax.Array
    suspected: jax.Array


class Likelihoods(NamedTuple):
    """How well each node explains each run's reading.

    Attributes:
        scaled: for each branch, the likelihood over its peak on the grid, as (runs, nodes).
        peak: the log of that peak.
        headroom: how much better a state beyond the bounds could do, if the plant can leap there.
    """

    scaled: list[jax.Array]
    peak: jax.Array
    headroom: Any


class GridStep(NamedTuple):
    """The step of one grid."""

    monitored: MonitoredPlant
    layout: Layout
    arcs: MonitorMoves
    differentiable: bool

    def __call__(self, table: Table, belief: Belief, readings: jax.Array) -> Update:
        """Apply the dynamics, weight by the reading, normalise, and move the monitors."""
        branches = self.layout.plant.branches
        priors = self.predict(table, belief.mass)
        likelihoods, peak, headroom = self.likelihoods(table, readings)
        totals = [self._total(bands) for bands in priors]
        by_mode: list[Any] = [0] * len(priors)
        for branch, guard, likelihood in zip(branches, table.guards, likelihoods, strict=True):
            by_mode[branch.source] += guard * likelihood
        floor, doubts = self.layout.floor, []
        if not self.layout.forgets:
            doubts = [
                doubt(t, bands[-1][:, 0], floor) for t, bands in zip(totals, priors, strict=True)
            ]
        leap = jnp.zeros_like(peak)
        if headroom is not None:
            leap = leap_weight(
                outer_nodes(self.layout.shape), totals, by_mode, headroom, belief.suspected
            )
        unusable, fatal, blind, norm = judge(
            table.marks, totals, doubts, by_mode, readings, floor, leap
        )
        suspected = jnp.where(blind, belief.suspected, leap / jax.lax.stop_gradient(norm))

        # Equation (7), but normalised over the locations and the states together.
        weights = [_unless(blind, 1.0, part, norm) for part in likelihoods]
        mass = self.arcs.move(priors, weights, table.shares)
        rows, beyond = self._by_row(mass)
        if doubts:
            self._carry(mass, doubts, table.guards, weights)
        unjudged = belief.unjudged + jax.lax.stop_gradient(beyond)
        fatal = first_of((fatal != 0, fatal), ((unjudged > UNJUDGED).any(-1), Status.OUT_OF_BOUNDS))

        weighted = sum(map(jnp.multiply, totals, by_mode))
        summaries = self._moments(table, _unless(blind, sum(totals), weighted, norm))
        if self.layout.plant.mode_names:
            summaries["p_mode"] = self._modes(mass)
        log_likelihood = jnp.where(blind, 0.0, jnp.log(norm) + peak)
        return Update(
            Belief(mass, unjudged, suspected), unusable, fatal, log_likelihood, rows, summaries
        )

    def predict(self, table: Table, mass: list[list[jax.Array]]) -> list[list[jax.Array]]:
        """The integral of equation (9): each band of each mode, as (runs, rows, all nodes)."""
        plant, bands = self.layout.plant, self.arcs.bands
        spans = [band.nodes for band in bands] + [slice(None)] * (not self.layout.forgets)
        priors: list[list[Any]] = [[0] * len(spans) for _ in plant.mode_probabilities]
        for (transition, mode), parts in zip(self.arcs.flows, mass, strict=True):
            moved = self._apply(table, transition, parts, spans)
            if plant.after_fault is not None:
                fault: Any = self.monitored.blocks[0].fault
                i = next(i for i, band in enumerate(bands) if fault in band.rows)
                row = slice(at := fault - bands[i].rows.start, at + 1)
                changed = self._apply(table, plant.after_fault, [parts[i][:, row]], [spans[i]])
                moved[i] = moved[i].at[:, row].set(changed[0])
            priors[mode] = [old + new for old, new in zip(priors[mode], moved, strict=True)]
        return priors

    def _apply(
        self, table: Table, transition: Transition, parts: list[jax.Array], spans: list[slice]
    ) -> list[jax.Array]:
        layout = self.layout
        if layout.tiling is None:
            kernel = table.dynamics[layout.plant.transitions.index(transition)]
            return [product(part, kernel[span]) for part, span in zip(parts, spans, strict=True)]
        source, target, previous, first, start = table.dynamics
        mass = jnp.concatenate(parts, 1)
        moved = kernels.tiled(
            jnp.where(first, 0.0, mass).reshape(-1, layout.size),
            layout.model(transition, previous),
            source,
            target,
            layout.tiling,
            layout.cells,
            layout.cutoff,
            self.differentiable,
        )
        moved = jnp.where(first, mass[..., :1] * start, moved.reshape(mass.shape))
        return list(jnp.split(moved, np.cumsum([part.shape[1] for part in parts])[:-1], 1))

    def likelihoods(self, table: Table, readings: jax.Array) -> Likelihoods:
        """h(y | x, u) for each branch."""
        plant, states = self.layout.plant, mesh(table.states)
        values = readings[:, :-1] if plant.outputs else readings
        if table.cells is not None:
            # A lattice that is evenly spaced along each axis of a cell.
            steps = np.arange(SUBSAMPLES)[:, None] * np.array([1, 12, 7])[: plant.dimensions]
            offsets = ((steps % SUBSAMPLES + 0.5) / SUBSAMPLES - 0.5).astype(states.dtype)
            states = states + offsets[:, None] * mesh(table.cells)
        states = states.reshape(-1, *plant.state_shape)

        def logs_of(observation: Any) -> jax.Array:
            def at(x: jax.Array, y: jax.Array) -> jax.Array:
                return reading_log_density(observation(x, table.input), y)

            logs = jax.vmap(jax.vmap(at, (0, None)), (None, 0))(states, values)
            return jnp.where(jnp.isnan(logs), -jnp.inf, logs)

        logs = {observation: logs_of(observation) for observation in plant.observations}
        peak = jnp.stack([part.max(-1) for part in jax.lax.stop_gradient(list(logs.values()))]).max(
            0
        )
        peak = jnp.where(jnp.isfinite(peak), peak, 0.0)
        scaled = {
            sensor: jnp.exp(part - peak[:, None]).reshape(len(part), -1, self.layout.size).mean(1)
            for sensor, part in logs.items()
        }
        likelihoods = [scaled[branch.observation] for branch in plant.branches]
        if plant.outputs:
            heard = readings[:, -1:]
            matches = [jnp.isnan(heard) | (heard == branch.output) for branch in plant.branches]
            likelihoods = list(map(jnp.multiply, likelihoods, matches))
        if not self.layout.families.leaps:
            return Likelihoods(likelihoods, peak, None)

        def best(sensor: Any, at: jax.Array, y: jax.Array) -> jax.Array:
            return best_log_density(sensor(states[at], table.input), y)

        bests = [jax.vmap(partial(best, h))(part.argmax(-1), values) for h, part in logs.items()]
        headroom = jnp.exp(jnp.minimum(jnp.nan_to_num(jnp.stack(bests).max(0) - peak), 60))
        return Likelihoods(likelihoods, peak, jax.lax.stop_gradient(headroom))

    def _total(self, parts: list[jax.Array]) -> Any:
        """The mass at each node, which the locations of any one monitor add up to."""
        first = self.monitored.blocks[0].rows
        own = [
            part
            for band, part in zip(self.arcs.bands, parts, strict=False)
            if band.rows.start in first
        ]
        return sum(part.sum(1) for part in own)

    def _by_row(self, mass: list[list[jax.Array]]) -> tuple[jax.Array, jax.Array]:
        """Each row's probability, and each monitor's mass beyond the bounds without a fault."""
        outer, sums, beyond = np.flatnonzero(outer_nodes(self.layout.shape)), [], []
        for i, band in enumerate(self.arcs.bands):
            own: Any = sum(parts[i] for parts in mass)
            held = outer[(outer >= band.nodes.start) & (outer < band.nodes.stop)] - band.nodes.start
            sums.append(own.sum(-1))
            beyond.append(own[..., held].sum(-1))
        undecided = [
            [
                b.fault is not None and row in b.rows and row not in (b.fault, b.broken)
                for b in self.monitored.blocks
            ]
            for row in range(self.monitored.rows)
        ]
        return jnp.concatenate(sums, 1), (
            jnp.concatenate(beyond, 1)[..., None] * np.array(undecided)
        ).sum(1)

    def _carry(self, mass: list[list], doubts: list, guards: jax.Array, weights: list) -> None:
        """Add the row of doubtful mass to each flow."""
        carried: dict[Any, Any] = dict.fromkeys(self.arcs.flows, 0)
        for branch, guard, weight in zip(self.layout.plant.branches, guards, weights, strict=True):
            carried[branch.transition, branch.target] += doubts[branch.source] * guard * weight
        for parts, row in zip(mass, carried.values(), strict=True):
            parts.append(jax.lax.stop_gradient(row[:, None]))

    def _modes(self, mass: list[list[jax.Array]]) -> jax.Array:
        first = self.monitored.blocks[0].rows
        modes: list[Any] = [0] * len(self.layout.plant.mode_names)
        for (_, mode), parts in zip(self.arcs.flows, mass, strict=True):
            for band, part in zip(self.arcs.bands, parts, strict=False):
                modes[mode] += part.sum((1, 2)) * (band.rows.start in first)
        return jnp.clip(jnp.stack(modes, -1), 0, 1)

    def _moments(self, table: Table, posterior: jax.Array) -> dict[str, jax.Array]:
        runs, shape = len(posterior), self.layout.shape
        joint, means, stds = posterior.reshape(runs, *shape), [], []
        for axis, states in enumerate(table.states):
            marginal = joint.sum([1 + other for other in range(len(shape)) if other != axis])
            middle = states[len(states) // 2]
            means.append(middle + (marginal * (states - middle)).sum(-1))
            variance = (marginal * (states - means[-1][:, None]) ** 2).sum(-1)
            stds.append(jnp.where(variance > 0, jnp.sqrt(jnp.where(variance > 0, variance, 1)), 0))
        return {
            name: jnp.stack(values, -1).reshape(runs, *self.layout.plant.state_shape)
            for name, values in (("mean", means), ("std", stds))
        }


def product(mass: jax.Array, kernel: jax.Array) -> jax.Array:
    """`mass @ kernel`. For one row a sum is quicker on a CPU than a product at full precision."""
    if mass.size == len(kernel):
        return (mass[..., None] * kernel).sum(-2)
    return matmul(mass.reshape(-1, len(kernel)), kernel).reshape(*mass.shape[:-1], -1)


def _unless(blind: jax.Array, without: Any, seen: Any, norm: jax.Array) -> jax.Array:
    return jnp.where(blind[:, None], without, seen) * (1 / norm)[:, None]
