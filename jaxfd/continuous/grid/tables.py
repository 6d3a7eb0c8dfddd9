"""All that a grid's step needs before it sees a reading."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxfd.continuous.grid.checks import NodeFlags
from jaxfd.continuous.grid.cut_panels import node_shares
from jaxfd.continuous.grid.kernels import Motion
from jaxfd.continuous.grid.layout import Layout
from jaxfd.continuous.grid.masses import masses
from jaxfd.continuous.grid.monitor_moves import MonitorMoves
from jaxfd.continuous.grid.nodes import Nodes, mesh, outer_nodes
from jaxfd.continuous.grid.sharpness import sharpness
from jaxfd.continuous.monitored import MonitoredPlant
from jaxfd.core.arrays import default_float, full_precision
from jaxfd.core.types import Array, Inputs, PyTree
from jaxfd.detect.inputs import StepInputs

MAX_ROUNDING = 5e-3
"""The most that rounding may move a node, in standard deviations. More counts as too coarse."""


class Panels(NamedTuple):
    """The ends of the panels of all axes, before a step and after it.

    A belief fits the step if its own ends are within `slack` of those `before`.
    """

    before: jax.Array
    after: jax.Array
    slack: jax.Array


class StepTable(NamedTuple):
    """The model, worked out at the nodes for one pair of inputs. Steps with those inputs share it.

    Attributes:
        input: the step's input.
        states: where the nodes lie, along each axis.
        cells: the width of each node's cell along each axis, if a sensor is averaged over cells.
        dynamics: what the kernel's `prepare` gave.
        shares: for each branch, the share of each node's mass that takes each move of a monitor.
        guards: each branch's probability at each node.
        flags: the `NodeFlags`, as numbers of shape (modes, nodes, flags).
        panels: where the panels end, if parameters can move them.
    """

    input: Inputs
    states: list[jax.Array]
    cells: list[jax.Array] | None
    dynamics: PyTree
    shares: list[jax.Array]
    guards: jax.Array
    flags: jax.Array
    panels: Panels | None


@full_precision
def step_table(
    model: MonitoredPlant, layout: Layout, moves: MonitorMoves, inputs: StepInputs
) -> StepTable:
    """The table of one step."""
    # An input that is not a number fails its step, and must not reach a gradient.
    previous, u = jax.tree.map(
        lambda leaf: jnp.where(jnp.isfinite(leaf), leaf, jnp.zeros_like(leaf)),
        (inputs.previous, inputs.current),
    )
    first = inputs.phase == 0
    source, _ = layout.nodes(model, previous, inputs.phase == 1)
    target, crowded = layout.nodes(model, u, first)
    start, boost = _start(model, layout, moves, target)
    motion = Motion(source, target, previous, first, start)
    gates, undefined = _gates(model, layout, moves, target, u)
    flags = _flags(model, layout, target, u, crowded, undefined)
    cells = [nodes.widths.at[np.array([0, -1])].set(0) for nodes in target]
    return StepTable(
        u,
        [nodes.states for nodes in target],
        cells if layout.families.rough_sensor else None,
        layout.kernel.prepare(layout.families.transitions(model.plant), motion),
        moves.shares(gates, jnp.where(first, boost, 1.0)),
        gates[moves.width - 1 : -1 : moves.width],
        jnp.stack(jnp.broadcast_arrays(*flags), -1, dtype=default_float()),
        _panels(motion) if model.plant.params else None,
    )


def _panels(motion: Motion) -> Panels:
    before, after = (jnp.concatenate([n.edges for n in axes]) for axes in motion[:2])
    spacing = [jnp.full_like(n.edges, jnp.ptp(n.edges) / len(n.places)) for n in motion.source]
    slack = 1e-3 * jnp.concatenate(spacing) + 8 * np.finfo(before.dtype).eps * jnp.abs(before)
    return jax.lax.stop_gradient(Panels(before, after, jnp.where(motion.first, jnp.inf, slack)))


def _start(
    model: MonitoredPlant, layout: Layout, moves: MonitorMoves, target: list[Nodes]
) -> tuple[jax.Array, jax.Array]:
    """Equation (6): the initial mass, and a factor for each row that it moves to.

    At a point start all nodes lie on that point. Each gets an equal share, so a group of rows that
    holds only some of them scales its own up.
    """
    if not layout.families.point_start:
        return masses(model.plant.initial, target, layout.families.rough), jnp.ones(model.rows)
    inner = ~outer_nodes(layout.shape)
    boost = [inner.sum() / inner[group.nodes].sum() for group in moves.groups for _ in group.rows]
    return jnp.asarray(inner / inner.sum(), float), jnp.asarray(boost)


def _gates(
    model: MonitoredPlant, layout: Layout, moves: MonitorMoves, target: list[Nodes], u: Inputs
) -> tuple[jax.Array, jax.Array]:
    """The gates, of shape (gates, nodes), and where a signal is undefined."""

    def gates_at(x: jax.Array) -> jax.Array:
        return moves.gates(x.reshape(model.plant.state_shape), u)

    gates = jax.vmap(gates_at)(mesh([nodes.places for nodes in target]))
    undefined = gates[:, -1] > 0
    if len(layout.boundaries.slanted):
        edges, orders = [n.edges for n in target], [axis.rule.order for axis in layout.axes]
        inner = node_shares(gates_at, layout.boundaries.margins(model, u), edges, orders)
        gates = gates.reshape(*layout.shape, -1).at[(slice(1, -1),) * len(edges)].set(inner)
    return gates.reshape(layout.size, -1).T, undefined


def _flags(
    model: MonitoredPlant,
    layout: Layout,
    target: list[Nodes],
    u: Inputs,
    crowded: Array,
    undefined: jax.Array,
) -> NodeFlags:
    plant, states = model.plant, mesh([nodes.states for nodes in target])
    look = jax.vmap(lambda x: sharpness(plant, x.reshape(plant.state_shape), u))
    blind, seeing, valid = look(states)
    for steepest in layout.boundaries.steepest(model, u, states.reshape(*layout.shape, -1)):
        blind, seeing = map(jnp.fmax, (blind, seeing), look(steepest.reshape(states.shape))[:2])
    widths = mesh([nodes.widths for nodes in target]) / layout.limits
    rounding = np.finfo(widths.dtype).eps * jnp.abs(states) / MAX_ROUNDING
    widths = jnp.where(widths > 0, jnp.maximum(widths, rounding), 0.0) ** 2
    weight = 0.1 if layout.boundaries.creased else 1.0  # Nodes on a crease may see no finite slope.
    return NodeFlags(
        anywhere=np.ones(()),
        out_of_bounds=outer_nodes(layout.shape),
        too_coarse=weight * ((seeing * widths > 1).any(-1) | crowded),
        too_coarse_blind=weight * ((blind * widths > 1).any(-1) | crowded),
        invalid=~valid.T | undefined,
    )
