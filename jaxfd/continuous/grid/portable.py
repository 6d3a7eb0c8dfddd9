"""A grid's belief as masses at given states, which any other grid can go on from.

The kernel takes mass from wherever it lies, so nothing is interpolated.
"""

import math
from typing import NamedTuple

import jax
import numpy as np

from jaxfd.continuous.grid.belief import GridBelief
from jaxfd.continuous.grid.estimate import Doubt
from jaxfd.continuous.grid.placing import Edges
from jaxfd.continuous.grid.plan import Plan
from jaxfd.continuous.grid.tables import grid_at
from jaxfd.core.arrays import default_float, in_default_float, on_host
from jaxfd.core.types import PyTree, Shape


class Portable(NamedTuple):
    """The belief of some runs, on the host.

    Attributes:
        states: of shape (runs, twins, *nodes on each axis, dimensions).
        mass: of shape (runs, twins, flows, rows + 1, *nodes on each axis). The last row is the
            mass that was ever too small to be accurate.
        doubt: what is known of its error.
    """

    states: np.ndarray
    mass: np.ndarray
    doubt: Doubt

    @property
    def shape(self) -> Shape:
        """The nodes on each axis."""
        return self.mass.shape[4:]


_states_at = jax.jit(
    jax.vmap(lambda layout, edges: grid_at(layout, edges).nodes.states, (None, 0)), static_argnums=0
)


def as_portable(belief: GridBelief) -> Portable:
    """A belief with its nodes."""
    belief = on_host(belief)
    layout, groups, where = belief.plan.layout, belief.plan.groups, belief.where
    states = np.asarray(_states_at(layout, where) if isinstance(where, Edges) else where)
    lead, rows = states.shape[:2], groups[-1].rows.stop
    mass = np.zeros((*lead, len(belief.mass), rows + 1, layout.size), belief.mass[0][0].dtype)
    for flow, parts in enumerate(belief.mass):
        for (own, nodes), part in zip(_places(belief.plan), parts, strict=True):
            mass[:, :, flow, own, nodes] = part
    shape = layout.shape
    return Portable(
        states.reshape(*lead, *shape, -1), mass.reshape(*mass.shape[:4], *shape), belief.doubt
    )


def on_plan(portable: Portable, plan: Plan, edges: Edges | None = None) -> GridBelief:
    """The belief on a grid with room for it, or on the one that it came from, with its `edges`."""
    shape, runs = plan.layout.shape, len(portable.mass)
    more = [(0, new - old) for new, old in zip(shape, portable.shape, strict=True)]
    mass = np.pad(portable.mass, [(0, 0)] * 4 + more).astype(default_float())
    mass = mass.reshape(*mass.shape[:4], -1)
    states = np.pad(portable.states, [(0, 0), (0, 0), *more, (0, 0)], "edge").astype(
        default_float()
    )
    parts: PyTree = [
        [mass[:, :, i, own, nodes] for own, nodes in _places(plan)] for i in range(mass.shape[2])
    ]
    doubt = in_default_float(portable.doubt)
    where: PyTree = edges or states.reshape(runs, -1, math.prod(shape), len(shape))
    return GridBelief(plan, parts, where, doubt)


def _places(plan: Plan) -> list[tuple[slice, slice]]:
    """The rows and the nodes of each part of a flow's mass."""
    places = [(slice(group.rows.start, group.rows.stop), group.nodes) for group in plan.groups]
    return places + [(slice(-1, None), slice(None))] * (not plan.layout.forgets)
