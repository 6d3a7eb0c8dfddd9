"""How a grid's belief is stored: most locations can hold mass on part of the grid only."""

import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxfd.continuous.dependence import Depends
from jaxfd.continuous.grid.layout import Layout
from jaxfd.continuous.monitored import MonitoredPlant
from jaxfd.core.types import Inputs, PyTree
from jaxfd.logic.predicates import signal_extents

MAX_SEPARATE = 8
"""Up to this many locations are stored one by one, each on the nodes that it can hold."""

MAX_FREE = 6
"""The most predicates on the input whose combinations are tried, to find those nodes."""

Mass = list[list[jax.Array]]
"""For each flow or mode, the mass of each `RowGroup`, of shape (runs, rows, nodes)."""


class GridBelief(NamedTuple):
    """The posterior of a chunk of runs.

    Attributes:
        mass: that of each flow. Unless the plant forgets its tails, a last row follows the mass
            that was ever too small to be accurate.
        unjudged: for each monitor, what has been beyond the bounds without a fault.
        suspected: a bound on the chance that the plant has jumped far beyond them.
        edges: the ends of the panels that the mass lies on, if parameters can move them.
    """

    mass: Mass
    unjudged: jax.Array
    suspected: jax.Array
    edges: jax.Array | None


class RowGroup(NamedTuple):
    """Rows of the belief that are stored as one array, and the nodes where they can have mass."""

    rows: range
    held: range

    @property
    def nodes(self) -> slice:
        """Those nodes, as an index."""
        return slice(self.held.start, self.held.stop)


def row_groups(model: MonitoredPlant, layout: Layout) -> tuple[RowGroup, ...]:
    """One group for each location of small monitors, or else one for each monitor."""
    everywhere = range(layout.size)
    if not layout.kernel.whole or model.rows > MAX_SEPARATE:
        return tuple(RowGroup(block.rows, everywhere) for block in model.blocks)
    found = []
    for index, block in enumerate(model.blocks):
        entered = _entered(model, layout, index)
        for row in block.rows:
            nodes = everywhere
            # A reset gathers all the mass in the first row of a block, so that is kept whole.
            if entered is not None and row != block.rows.start:
                held = np.flatnonzero((entered == row).any(0))
                held = held if len(held) else np.array([1])
                nodes = range(min(int(held[0]), layout.size - 2), max(int(held[-1]), 1) + 1)
            found.append(RowGroup(range(row, row + 1), nodes))
    return tuple(found)


def _entered(model: MonitoredPlant, layout: Layout, index: int) -> np.ndarray | None:
    """The rows that mass at each node can move to, under any input: (possibilities, nodes)."""
    plant, block = model.plant, model.blocks[index]
    if block.monitor is None or plant.mode_names or plant.dimensions > 1 or layout.axes[0].extra:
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

    places = layout.axes[0].fixed_places().reshape(-1, *plant.state_shape)
    (read,) = model.program(letters).known_results(places, plant.input_template)
    return block.table[0][:, read.T].reshape(-1, layout.size)
