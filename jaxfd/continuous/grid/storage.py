"""How a grid's mass is stored: most locations can hold mass on part of the grid only."""

import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxfd.continuous.dependence import Depends
from jaxfd.continuous.monitored import MonitoredPlant
from jaxfd.core.types import Inputs, PyTree
from jaxfd.logic.predicates import signal_extents

MAX_SEPARATE = 8
"""Up to this many locations are stored one by one, each on the nodes that it can hold."""

MAX_FREE = 6
"""The most predicates on the input whose combinations are tried, to find those nodes."""

Mass = list[list[jax.Array]]
"""For each flow or mode, the mass of each `RowGroup`, of shape (twins, rows, nodes, runs).

With the runs last, sums over the nodes are quick. A stored belief has them first.
"""


class RowGroup(NamedTuple):
    """Rows of the belief that are stored as one array, and the nodes where they can have mass."""

    rows: range
    held: range

    @property
    def nodes(self) -> slice:
        """Those nodes, as an index."""
        return slice(self.held.start, self.held.stop)


def row_groups(
    model: MonitoredPlant, size: int, separate: bool, places: np.ndarray | None
) -> tuple[RowGroup, ...]:
    """One group for each location of small monitors, or else one for each monitor.

    Args:
        model: the plant with its monitors.
        size: the number of nodes.
        separate: whether the kernel can take the rows one by one.
        places: those of the nodes along the first axis, if they never move.
    """
    everywhere = range(size)
    if not separate or model.rows > MAX_SEPARATE:
        return tuple(RowGroup(block.rows, everywhere) for block in model.blocks)
    found = []
    for index, block in enumerate(model.blocks):
        entered = None if places is None else _entered(model, places, index)
        for row in block.rows:
            nodes = everywhere
            # A reset gathers all the mass in the first row of a block, so that is kept whole.
            if entered is not None and row != block.rows.start:
                held = np.flatnonzero((entered == row).any(0))
                held = held if len(held) else np.array([1])
                nodes = range(min(int(held[0]), size - 2), max(int(held[-1]), 1) + 1)
            found.append(RowGroup(range(row, row + 1), nodes))
    return tuple(found)


def _entered(model: MonitoredPlant, places: np.ndarray, index: int) -> np.ndarray | None:
    """The rows that mass at each node can move to, under any input: (possibilities, nodes)."""
    plant, block = model.plant, model.blocks[index]
    if block.monitor is None or plant.mode_names or plant.dimensions > 1:
        return None

    def varies(name: str) -> bool:
        def value(model: MonitoredPlant, x: jax.Array, u: Inputs) -> PyTree:
            return (model.plant.signals_at(x, u) | model.monitor(index).constants)[name]

        return bool(model.program(value).depends & (Depends.INPUT | Depends.PARAMETER))

    free = [any(map(varies, signal_extents([each], {}))) for each in block.monitor.predicates]
    if sum(free) > MAX_FREE:
        return None
    choices = np.array(list(itertools.product(*[(0, 1) if f else (0,) for f in free])), bool)

    def letters(model: MonitoredPlant, x: jax.Array, u: Inputs) -> jax.Array:
        truth = model.monitor(index).truth(model.plant.signals_at(x, u))
        return model.monitor(index).letter_of(jnp.where(np.array(free, bool), choices, truth))

    places = places.reshape(-1, *plant.state_shape)
    (read,) = model.program(letters).known_results(places, plant.input_template)
    return block.table[0][:, read.T].reshape(-1, len(places))
