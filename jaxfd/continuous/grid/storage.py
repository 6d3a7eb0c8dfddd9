"""How a grid's belief is stored: most locations can hold mass on part of the grid only."""

import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxfd.continuous.grid.planning import Layout
from jaxfd.continuous.grid.switches import INPUT, TRACED, Program
from jaxfd.continuous.monitored import Block, MonitoredPlant
from jaxfd.core.arrays import is_traced
from jaxfd.logic.predicates import signal_extents

MAX_SEPARATE = 8
"""Up to this many locations are stored one by one, each on the nodes that it can hold."""

MAX_FREE = 6
"""The most predicates on the input whose combinations are tried, to find those nodes."""


class Band(NamedTuple):
    """Some rows of the belief, and the nodes at which they can have mass."""

    rows: range
    nodes: slice


def bands(monitored: MonitoredPlant, layout: Layout) -> list[Band]:
    """One band for each location of small monitors, or else one for each monitor."""
    whole = slice(0, layout.size)
    if layout.tiling is not None or monitored.rows > MAX_SEPARATE:
        return [Band(block.rows, whole) for block in monitored.blocks]
    found = []
    for block in monitored.blocks:
        entered = _entered(monitored, layout, block)
        for row in block.rows:
            nodes = whole
            # A reset gathers all the mass in the first row of a block, so that is kept whole.
            if entered is not None and row != block.rows.start:
                held = np.flatnonzero((entered == row).any(0))
                held = held if len(held) else np.array([1])
                nodes = slice(min(int(held[0]), layout.size - 2), max(int(held[-1]), 1) + 1)
            found.append(Band(range(row, row + 1), nodes))
    return found


def _entered(monitored: MonitoredPlant, layout: Layout, block: Block) -> np.ndarray | None:
    """The rows that mass at each node can move to, under any input: (possibilities, nodes)."""
    plant, monitor = monitored.plant, block.monitor
    if monitor is None or plant.mode_names or plant.dimensions > 1 or layout.axes[0].extra:
        return None
    x, u = np.zeros(plant.state_shape, layout.fixed_nodes[0].dtype), plant.input_template

    def varies(name: str) -> bool:
        if name in monitor.constants:
            return is_traced(monitor.constants[name])
        return bool(Program(lambda x, u: plant.signals_at(x, u)[name], x, u).tags & {INPUT, TRACED})

    free = [any(map(varies, signal_extents([predicate], {}))) for predicate in monitor.predicates]
    if sum(free) > MAX_FREE:
        return None
    choices = np.array(list(itertools.product(*[(0, 1) if f else (0,) for f in free])), bool)

    def letters(places: jax.Array, u: Any) -> jax.Array:
        truth = jax.vmap(lambda x: monitor.truth(plant.signals_at(x, u)))(places)
        return monitor.letter_of(jnp.where(np.array(free, bool), choices[:, None], truth))

    places = layout.fixed_nodes[0].reshape(-1, *plant.state_shape)
    read = np.asarray(Program(letters, places, u).untraced_results(places, u)[0])
    return block.table[0][:, read].reshape(-1, layout.size)
