"""Whatever a grid's step needs that does not depend on the readings, kept while inputs repeat."""

from functools import lru_cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxfd.continuous.grid import kernels
from jaxfd.continuous.grid.cut_panels import node_shares
from jaxfd.continuous.grid.monitor_moves import MonitorMoves
from jaxfd.continuous.grid.nodes import Nodes, mesh, outer_nodes
from jaxfd.continuous.grid.planning import Layout
from jaxfd.continuous.grid.sharpness import sharpness
from jaxfd.core.arrays import default_float, full_precision, transforming
from jaxfd.detect.inputs import MAX_DISTINCT, StepInputs, distinct

MAX_KEPT_BYTES = 2**27
"""The memory for tables that are kept for reuse."""

FEW = 8
"""A log's tables are padded to this many or to the most that fit: two compilations at most."""


MAX_ROUNDING = 5e-3
"""The most that rounding may move a node, in standard deviations. More counts as too coarse."""


class Dynamics(NamedTuple):
    """What a kernel that is not formed whole is worked out from."""

    source: list[Nodes]
    target: list[Nodes]
    previous: Any
    first: jax.Array
    start: jax.Array


class Table(NamedTuple):
    """One step on the grid.

    Attributes:
        input: the step's input.
        states: the nodes of each axis.
        cells: the size of each node's cell along each axis, for a rough sensor.
        dynamics: the kernel of each transition, or else `Dynamics`.
        shares: as `MonitorMoves.shares` gives them.
        guards: each branch's probability at each node.
        marks: for each mode and node: 1, whether it is beyond the bounds, whether its panel is too
            wide with a reading and without one, and whether the model is not valid there.
    """

    input: Any
    states: list[jax.Array]
    cells: Any
    dynamics: Any
    shares: list[jax.Array]
    guards: jax.Array
    marks: jax.Array


class Tables:
    """The tables of one grid."""

    def __init__(self, layout: Layout, arcs: MonitorMoves) -> None:
        self._layout, self._arcs, plant = layout, arcs, layout.plant
        kernel_rows = len(plant.transitions) * layout.size * (layout.tiling is None)
        lines = arcs.count + (arcs.width + 5) * len(plant.branches) + kernel_rows
        self.bytes = lines * layout.size * default_float().itemsize
        self._room = min(MAX_KEPT_BYTES // self.bytes, MAX_DISTINCT)
        self.reusable = self._room >= FEW
        self._compiled = jax.jit(self.build)
        self._kept = lru_cache(self._room)(self._from_bytes)

    @full_precision
    def build(self, cue: StepInputs) -> Table:
        """The table of one step."""
        layout, arcs, plant = self._layout, self._arcs, self._layout.plant
        # An input that is not a number fails its step, and must not reach a gradient.
        previous, u = jax.tree.map(
            lambda leaf: jnp.where(jnp.isfinite(leaf), leaf, jnp.zeros_like(leaf)),
            (cue.previous, cue.input),
        )
        first = cue.phase == 0
        source, _ = layout.nodes(previous, cue.phase == 1)
        target, crowded = layout.nodes(u, first)
        start, boost = self._start(target, first)
        dynamics: Any = Dynamics(source, target, previous, first, start)
        if layout.tiling is None:
            models = [layout.model(transition, previous) for transition in plant.transitions]
            matrices = [kernels.dense(model, source, target, layout.cells) for model in models]
            dynamics = [jnp.where(first, start, matrix) for matrix in matrices]

        gates, undefined = self._gates(target, u)
        states = [nodes.states for nodes in target]
        xs = mesh(states).reshape(-1, *plant.state_shape)
        blind, seeing, valid = jax.vmap(lambda x: sharpness(plant, x, u))(xs)
        widths = mesh([nodes.widths for nodes in target]) / layout.limits()
        rounding = np.finfo(widths.dtype).eps * jnp.abs(mesh(states)) / MAX_ROUNDING
        widths = jnp.where(widths > 0, jnp.maximum(widths, rounding), 0.0) ** 2
        coarse = [(sharp * widths > 1).any(-1) | crowded for sharp in (seeing, blind)]
        if layout.boundaries.creased:  # the few nodes on a crease may see an infinite slope
            coarse = [0.1 * flags for flags in coarse]
        marks = jnp.broadcast_arrays(True, outer_nodes(layout.shape), *coarse, ~valid.T | undefined)
        cells = [nodes.widths.at[np.array([0, -1])].set(0) for nodes in target]
        return Table(
            u,
            states,
            cells if layout.families.rough_sensor else None,
            dynamics,
            arcs.shares(gates, boost),
            gates[arcs.width - 1 : -1 : arcs.width],
            jnp.stack([mark.astype(default_float()) for mark in marks], -1),
        )

    def _start(self, target: list[Nodes], first: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Equation (6): the initial mass, and a factor for each row that it moves to.

        At a point start all nodes lie on that point. Each gets an equal share, so a band that
        holds only some of them scales its own up.
        """
        layout, bands = self._layout, self._arcs.bands
        if not layout.families.point_start:
            start = kernels.masses(layout.plant.initial, target, layout.cells)
            return start, jnp.ones(bands[-1].rows.stop)
        inner = ~outer_nodes(layout.shape)
        boost = [inner.sum() / inner[band.nodes].sum() for band in bands for _ in band.rows]
        return jnp.asarray(inner / inner.sum(), float), jnp.where(first, jnp.asarray(boost), 1.0)

    def _gates(self, target: list[Nodes], u: Any) -> tuple[jax.Array, jax.Array]:
        """The gates, of shape (gates, nodes), and where a signal is undefined."""
        layout = self._layout

        def gates_at(x: jax.Array) -> jax.Array:
            return self._arcs.gates(x.reshape(layout.plant.state_shape), u)

        gates = jax.vmap(gates_at)(mesh([nodes.places for nodes in target]))
        undefined = gates[:, -1] > 0
        if layout.boundaries.slanted:
            edges, orders = [n.edges for n in target], [axis.rule.order for axis in layout.axes]
            inner = node_shares(gates_at, lambda x: layout.boundaries.margins(x, u), edges, orders)
            gates = gates.reshape(*layout.shape, -1).at[(slice(1, -1),) * len(edges)].set(inner)
        return gates.reshape(layout.size, -1).T, undefined

    def kept(self, cue: StepInputs) -> Table:
        """The table of a cue that is not traced, from the cache if it is there."""
        leaves = map(np.asarray, jax.tree.leaves(cue))
        return self._kept(tuple((leaf.tobytes(), leaf.dtype, leaf.shape) for leaf in leaves))

    def _from_bytes(self, leaves: tuple) -> Table:
        template = self._layout.plant.input_template
        arrays = [np.frombuffer(data, dtype).reshape(shape) for data, dtype, shape in leaves]
        return self._compiled(
            jax.tree.unflatten(jax.tree.structure(StepInputs(template, template, 0)), arrays)
        )

    def for_log(self, cue: StepInputs) -> tuple[Table, np.ndarray] | None:
        """The tables of a log's distinct cues and each step's index among them, if they are few."""
        found = distinct(cue) if self.reusable else None
        if found is None or len(found[0].phase) > self._room:
            return None
        few, index = found
        if transforming():
            return jax.lax.map(self.build, few), index
        tables = [self.kept(jax.tree.map(lambda x, i=i: x[i], few)) for i in range(len(few.phase))]
        slots = FEW if len(tables) <= FEW else self._room
        tables = jax.device_get(tables)
        tables += tables[:1] * (slots - len(tables))
        return jax.tree.map(lambda *leaves: np.stack(leaves), *tables), index
