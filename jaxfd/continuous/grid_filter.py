"""The filter of Chen and Kumar, section IV-C, by quadrature on a grid."""

import math
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxfd.continuous import kernels
from jaxfd.continuous.arcs import Arcs
from jaxfd.continuous.cues import MAX_DISTINCT, Cue, distinct
from jaxfd.continuous.filtering import Filter
from jaxfd.continuous.grid import Nodes, mesh, outer_nodes
from jaxfd.continuous.planning import Layout
from jaxfd.continuous.readings import reading_log_density
from jaxfd.continuous.refinement import Requirement
from jaxfd.continuous.results import Update
from jaxfd.continuous.sharpness import sharpness
from jaxfd.continuous.slicing import sliced
from jaxfd.continuous.system import Plant
from jaxfd.core.arrays import default_float, is_traced, matmul, transforming
from jaxfd.core.status import OnError, Status

MAX_BYTES = 2**31
"""The most working memory that one run may need, unless `max_bytes` says otherwise."""

MAX_TABLE_BYTES = 2**22
"""A step's table is kept for reuse if it is no larger."""

OUTSIDE = 3e-4
"""The share of the belief that may lie beyond the bounds, or where the model is not valid."""

UNJUDGED = 1e-3
"""The share that may, over a whole run, have been beyond the bounds without a fault."""

DOUBTFUL = 1e-4
"""The share that may descend from mass too small to be accurate."""

COARSE = 1e-2
"""The share that may lie in panels that are too wide."""

DEFECT = 2e-3
"""How far from 1 the prior's mass may be."""

SUBSAMPLES = 31
"""Points in each cell at which a sensor with an edge or a kink is evaluated."""


class Belief(NamedTuple):
    """The posterior mass, of shape (runs, flows, rows, nodes), and what left the bounds unjudged."""

    mass: jax.Array
    unjudged: jax.Array


class Table(NamedTuple):
    """What one step needs that does not depend on the readings."""

    cue: Cue
    source: list[Nodes]
    target: list[Nodes]
    start: jax.Array
    kernels: Any
    shares: list[jax.Array]
    guards: jax.Array
    coarse_blind: jax.Array
    coarse: jax.Array
    invalid: jax.Array
    crowded: jax.Array


@jax.tree_util.register_static
class GridFilter(Filter):
    """The probability that a plant has violated a requirement, for up to three state variables.

    It carries the joint distribution of the state and the monitor's location on quadrature nodes.
    Panels end where a predicate, a guard or the dynamics switch, and are as narrow as the noise
    needs for an error in P(fault) under 1e-3. Each step checks that they still are.

    Args:
        system: a `System` or a `HybridSystem`.
        requirement: a `Monitor`, a dict of them by name, or None for a plain filter.
        bounds: a pair (low, high) that the state stays within, or one for each state variable.
        points: about how many nodes to put on each axis, in place of choosing. Give it when the
            model's parameters are traced, since the filter then cannot look at them.
        inputs: some typical inputs, if the size of the noise depends on them.
        on_error: what a step that cannot be computed does: "raise", "nan" or "skip".
        max_bytes: the most working memory for one run. A larger grid is refused.

    Example:
        >>> walk = fd.System(0.0, lambda x, u: dist.Normal(x, 1.0), lambda x, u: dist.Normal(x, 0.5))
        >>> detector = fd.GridFilter(walk, fd.Monitor([("ok", "x < 2", "ok")]), bounds=(-8, 8))
        >>> print(np.round(detector.run([0.0, 0.8, 2.1, 1.0]).p_fault, 2))
        [0.   0.   0.38 0.27]

    Reference:
        Chen and Kumar (2015), equations (5)-(10), with the exact posterior in place of (7)-(9).
    """

    def __init__(
        self,
        system: Plant,
        requirement: Requirement,
        bounds: Any,
        *,
        points: Any = None,
        inputs: Any = None,
        on_error: OnError = "raise",
        max_bytes: float = MAX_BYTES,
    ) -> None:
        super().__init__(system, requirement, on_error)
        self._layout = layout = Layout(self._refinement, bounds, points, inputs)
        self._check_memory(self._bytes_per_run(True) * 2 + self._table_bytes, max_bytes)
        layout.fit_windows()
        if layout.tiling is not None:
            tile, window = layout.tiling
            reached = (
                math.prod(window) if layout.joint else self._arcs.rows * math.prod(window[:-1])
            )
            self._check_memory(3 * default_float().itemsize * math.prod(tile) * reached, max_bytes)

    def _check_memory(self, needed: float, max_bytes: float) -> None:
        if needed > max_bytes:
            raise ValueError(
                f"a grid of {' × '.join(map(str, self.points))} nodes for {self._refinement.rows} "
                f"locations needs {needed / 2**30:.3g} GiB, and the limit is {max_bytes / 2**30:.3g} "
                "GiB: use a ParticleFilter, narrow `bounds`, or raise `max_bytes`"
            )

    @property
    def points(self) -> tuple[int, ...]:
        """The number of nodes on each axis, within the bounds."""
        return tuple(size - 2 for size in self._layout.shape)

    @property
    def bounds(self) -> np.ndarray:
        """A row (low, high) for each state variable."""
        return self._layout.bounds

    @cached_property
    def _arcs(self) -> Arcs:
        return Arcs(self._refinement)

    def _settings(self) -> Any:
        axes = self._layout.axes
        return "grid", self.bounds.tolist(), self.points, [axis.rule.order for axis in axes]

    @property
    def _table_bytes(self) -> int:
        layout = self._layout
        kernel_rows = len(self.system.transitions) * layout.size * (layout.tiling is None)
        lines = self._arcs.count + self._arcs.width * len(self.system.branches) + 8 + kernel_rows
        return lines * layout.size * default_float().itemsize

    def _bytes_per_run(self, shared_inputs: bool) -> float:
        layout, arcs = self._layout, self._arcs
        lines = 2 * len(arcs.flows) * arcs.rows + arcs.count / 2 + SUBSAMPLES * layout.rough_sensor
        own = lines * layout.size * default_float().itemsize
        return own + (0 if shared_inputs else self._table_bytes)

    def _start(self, runs: np.ndarray) -> Belief:
        """Equations (5) and (6). The mass sits on one node until the first step spreads it."""
        plant, arcs = self.system, self._arcs
        mass = np.zeros((len(arcs.flows), arcs.rows, self._layout.size), default_float())
        mass[: len(plant.mode_probabilities), self._refinement.initial_rows, 0] = 1
        chances = [*plant.mode_probabilities, *[0.0] * (len(mass) - len(plant.mode_probabilities))]
        xp: Any = jnp if is_traced(chances) else np
        mass = mass * xp.asarray(chances, mass.dtype)[:, None, None]
        unjudged = np.zeros((len(runs), len(self._refinement.blocks)), mass.dtype)
        return Belief(xp.broadcast_to(mass, (len(runs), *mass.shape)), unjudged)

    def _table(self, cue: Cue) -> Table:
        plant, layout, arcs = self.system, self._layout, self._arcs
        # An input that is not a number fails its step, and must not reach a gradient.
        cue = cue._replace(
            **{k: jax.tree.map(_finite, getattr(cue, k)) for k in ("previous", "input")}
        )
        u, first = cue.input, cue.phase == 0
        source, _ = layout.nodes(cue.previous, cue.phase == 1)
        target, crowded = layout.nodes(u, first)
        if layout.point_start:
            start = jnp.zeros(layout.size).at[np.argmin(outer_nodes(layout.shape))].set(1)
        else:
            start = kernels.masses(plant.initial, target, layout.cells)
        matrices = None
        if layout.tiling is None:
            models = [layout.model(transition, cue.previous) for transition in plant.transitions]
            matrices = [
                jnp.where(first, start, kernels.dense(m, source, target, layout.cells))
                for m in models
            ]

        def gates_at(x: jax.Array) -> jax.Array:
            return arcs.gates(x.reshape(plant.state_shape), u)

        gates = jax.vmap(gates_at)(mesh([nodes.places for nodes in target]))
        undefined = gates[:, -1] > 0
        if layout.boundaries.slanted:
            edges, orders = [n.edges for n in target], [axis.rule.order for axis in layout.axes]
            inner = sliced(gates_at, lambda x: layout.boundaries.margins(x, u), edges, orders)
            gates = gates.reshape(*layout.shape, -1).at[(slice(1, -1),) * len(edges)].set(inner)
        gates = gates.reshape(layout.size, -1).T

        blind, seeing, valid = jax.vmap(lambda x: sharpness(plant, x, u))(self._states(target))
        widths = (mesh([nodes.widths for nodes in target]) / layout.limits()) ** 2
        coarse = [(sharp * widths > 1).any(-1) for sharp in (blind, seeing)]
        guards = gates[arcs.width - 1 : -1 : arcs.width]
        invalid = ~valid.T | undefined
        return Table(
            cue,
            source,
            target,
            start,
            matrices,
            arcs.shares(gates),
            guards,
            *coarse,
            invalid,
            crowded,
        )  # type: ignore[call-arg]

    def _states(self, target: list[Nodes]) -> jax.Array:
        return mesh([nodes.states for nodes in target]).reshape(-1, *self.system.state_shape)

    def _tabulate(self, cue: Cue) -> tuple[Any, np.ndarray] | None:
        found = distinct(cue) if self._table_bytes <= MAX_TABLE_BYTES else None
        if found is None:
            return None
        few, index = found
        if transforming():
            return jax.lax.map(self._table, few), index
        tables = [self._kept(jax.tree.map(lambda x, i=i: x[i], few)) for i in range(len(few.phase))]
        slots = 8 if len(tables) <= 8 else MAX_DISTINCT
        return _stack(tables + tables[:1] * (slots - len(tables))), index

    def _kept(self, cue: Cue) -> Table:
        leaves = [np.asarray(leaf) for leaf in jax.tree.leaves(cue)]
        return self._cached_table(tuple((x.tobytes(), x.dtype, x.shape) for x in leaves))

    @cached_property
    def _cached_table(self) -> Any:
        table, template = jax.jit(self._table), self.system.input_template
        structure = jax.tree.structure(Cue(template, template, 0))

        @lru_cache(2 * MAX_DISTINCT)
        def cached(leaves: tuple) -> Table:
            arrays = [np.frombuffer(data, dtype).reshape(shape) for data, dtype, shape in leaves]
            return table(jax.tree.unflatten(structure, arrays))

        return cached

    def _map_runs(self, function: Any, *batched: Any) -> Any:
        if self._layout.tiling is None:
            return jax.vmap(function)(*batched)
        return jax.lax.map(lambda run: function(*run), batched)

    def _predict(self, table: Table, mass: jax.Array, differentiable: bool) -> list[jax.Array]:
        """Apply the dynamics: each mode's prior mass, of shape (rows, runs, nodes)."""
        plant, layout = self.system, self._layout

        def apply(transition: Any, part: jax.Array) -> jax.Array:
            flat = part.reshape(-1, layout.size)
            if layout.tiling is None:
                return matmul(flat, table.kernels[plant.transitions.index(transition)]).reshape(
                    part.shape
                )
            first, model = table.cue.phase == 0, layout.model(transition, table.cue.previous)
            moved = kernels.tiled(
                jnp.where(first, 0.0, flat), model, table.source, table.target, layout.tiling,
                layout.cells, layout.floor * 1e-3, differentiable,
            )  # fmt: skip
            return jnp.where(first, flat[:, :1] * table.start, moved).reshape(part.shape)

        priors: list[Any] = [0] * len(plant.mode_probabilities)
        for (transition, mode), part in zip(self._arcs.flows, mass, strict=True):
            prior = apply(transition, part)
            if plant.after_fault is not None:
                fault = self._refinement.blocks[0].fault
                prior = prior.at[fault].set(apply(plant.after_fault, part[fault]))
            priors[mode] += prior
        return priors

    def _likelihoods(self, table: Table, readings: jax.Array) -> tuple[list[jax.Array], jax.Array]:
        """Each branch's h(y | x, u) of shape (runs, nodes) over its peak, and the peak's log."""
        plant, layout = self.system, self._layout
        values = readings[:, :-1] if plant.outputs else readings
        states = self._states(table.target)
        if layout.rough_sensor:
            # A lattice that is evenly spaced along each axis of a cell.
            steps = np.arange(SUBSAMPLES)[:, None] * np.array([1, 12, 7])[: plant.dimensions]
            offsets = ((steps % SUBSAMPLES + 0.5) / SUBSAMPLES - 0.5).astype(states.dtype)
            sizes = mesh([nodes.widths.at[np.array([0, -1])].set(0) for nodes in table.target])
            states = states + (offsets[:, None] * sizes).reshape(-1, *states.shape)
            states = states.reshape(-1, *plant.state_shape)

        def logs_of(observation: Any) -> jax.Array:
            def at(x: jax.Array, y: jax.Array) -> jax.Array:
                return reading_log_density(observation(x, table.cue.input), y)

            logs = jax.vmap(jax.vmap(at, (0, None)), (None, 0))(states, values)
            return jnp.where(jnp.isnan(logs), -jnp.inf, logs)

        logs = {observation: logs_of(observation) for observation in plant.observations}
        peak = jax.lax.stop_gradient(jnp.stack([part.max(-1) for part in logs.values()]).max(0))
        peak = jnp.where(jnp.isfinite(peak), peak, 0.0)
        scaled = {
            observation: jnp.exp(part - peak[:, None]).reshape(len(part), -1, layout.size).mean(1)
            for observation, part in logs.items()
        }
        likelihoods = [scaled[branch.observation] for branch in plant.branches]
        if plant.outputs:
            heard = readings[:, -1:]
            matches = [jnp.isnan(heard) | (heard == branch.output) for branch in plant.branches]
            likelihoods = [part * match for part, match in zip(likelihoods, matches, strict=True)]
        return likelihoods, peak

    def _update(
        self, table: Table, belief: Belief, readings: jax.Array, differentiable: bool
    ) -> Update:
        plant, layout, blocks = self.system, self._layout, self._refinement.blocks
        priors = self._predict(table, jnp.moveaxis(belief.mass, 0, 2), differentiable)
        totals = jnp.stack([prior[: blocks[0].rows.stop].sum(0) for prior in priors])
        # The last row follows the mass that was ever too small to be accurate.
        doubtful = jnp.where(
            jnp.abs(totals) < layout.floor, totals, jnp.stack([p[-1] for p in priors])
        )
        doubtful = jax.lax.stop_gradient(doubtful)
        priors = [prior.at[-1].set(row) for prior, row in zip(priors, doubtful, strict=True)]

        likelihoods, peak = self._likelihoods(table, readings)
        by_mode: list[Any] = [0] * len(priors)
        for branch, guard, likelihood in zip(
            plant.branches, table.guards, likelihoods, strict=True
        ):
            by_mode[branch.source] += guard * likelihood
        weighted = totals * jnp.stack(by_mode)
        outer = outer_nodes(layout.shape)

        def share(mass: jax.Array, where: Any = True) -> jax.Array:
            return jnp.where(where, mass, 0.0).sum((0, 2))

        evidence, before = share(weighted), share(totals)
        missing = jnp.isnan(readings).all(-1)
        unusable = _first_of(
            (missing, Status.OK),
            (share(weighted, outer) > OUTSIDE * evidence, Status.OUT_OF_BOUNDS),
            (~(evidence > layout.floor) | jnp.isinf(evidence), Status.IMPOSSIBLE_READING),
            (share(doubtful * jnp.stack(by_mode)) > DOUBTFUL * evidence, Status.IMPOSSIBLE_READING),
            (share(weighted, table.coarse) > COARSE * evidence, Status.GRID_TOO_COARSE),
        )
        blind = missing | (unusable != 0)
        norm = jnp.where(blind, jnp.where(before > 0, before, 1.0), evidence)[:, None]
        weights = [jnp.where(blind[:, None], 1.0, part) / norm for part in likelihoods]
        mass = self._arcs.move(priors, weights, table.shares)

        rows = mass.sum((0, 3)).T
        beyond = jnp.where(outer, mass, 0.0).sum((0, 3)).T
        open_rows = [
            [r for r in b.rows if b.fault is not None and r not in (b.fault, b.broken)]
            for b in blocks
        ]
        unjudged = belief.unjudged + jnp.stack(
            [beyond[:, np.array(own, int)].sum(-1) for own in open_rows], -1
        )
        fatal = _first_of(
            (share(totals, table.invalid[:, None]) > OUTSIDE, Status.INVALID_MODEL),
            (blind & (share(totals, outer) > OUTSIDE), Status.OUT_OF_BOUNDS),
            (~(jnp.abs(before - 1) < DEFECT) | table.crowded, Status.GRID_TOO_COARSE),
            (blind & (share(totals, table.coarse_blind) > COARSE), Status.GRID_TOO_COARSE),
            ((unjudged > UNJUDGED).any(-1), Status.OUT_OF_BOUNDS),
        )
        posterior = mass[:, : blocks[0].rows.stop].sum(1)
        return Update(
            Belief(jnp.moveaxis(mass, 2, 0), jax.lax.stop_gradient(unjudged)),
            unusable,
            fatal,
            jnp.where(blind, 0.0, jnp.log(norm[:, 0]) + peak),
            rows,
            self._summaries(table, posterior),
        )

    def _summaries(self, table: Table, posterior: jax.Array) -> dict[str, jax.Array]:
        """The moments of the state and the modes, from mass of shape (flows, runs, nodes)."""
        runs, shape = posterior.shape[1], self._layout.shape
        joint = posterior.sum(0).reshape(runs, *shape)
        means, stds = [], []
        for axis, nodes in enumerate(table.target):
            marginal = joint.sum([1 + other for other in range(len(shape)) if other != axis])
            means.append((marginal * nodes.states).sum(-1))
            variance = (marginal * (nodes.states - means[-1][:, None]) ** 2).sum(-1)
            stds.append(jnp.where(variance > 0, jnp.sqrt(jnp.where(variance > 0, variance, 1)), 0))
        summaries = {
            name: jnp.stack(values, -1).reshape(runs, *self.system.state_shape)
            for name, values in (("mean", means), ("std", stds))
        }
        if self.system.mode_names:
            modes = np.array([mode for _, mode in self._arcs.flows])
            by_mode = jax.ops.segment_sum(posterior.sum(-1), modes, len(self.system.mode_names))
            summaries["p_mode"] = jnp.clip(by_mode.T, 0, 1)
        return summaries

    def _restart(self, belief: Belief, which: jax.Array) -> Belief:
        mass = jnp.asarray(belief.mass)
        for i, block in enumerate(self._refinement.blocks):
            rows = slice(block.rows.start, block.rows.stop)
            own = mass[:, :, rows]
            gathered = jnp.zeros_like(own).at[:, :, 0].set(own.sum(2))
            mass = mass.at[:, :, rows].set(jnp.where(which[:, i, None, None, None], gathered, own))
        return Belief(mass, jnp.where(which, 0.0, belief.unjudged))


def _finite(leaf: jax.Array) -> jax.Array:
    return jnp.where(jnp.isfinite(leaf), leaf, jnp.zeros_like(leaf))


@jax.jit
def _stack(tables: list[Table]) -> Table:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *tables)


def _first_of(*cases: tuple[jax.Array, Status]) -> jax.Array:
    """The status of the first condition that holds, or 0."""
    status = jnp.zeros((), jnp.int32)
    for holds, code in reversed(cases):
        status = jnp.where(holds, int(code), status)
    return status
