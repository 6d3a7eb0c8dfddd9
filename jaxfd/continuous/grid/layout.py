"""A grid as it was planned: all that is fixed before any reading is seen."""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from jaxfd.continuous.grid.boundaries import Boundaries
from jaxfd.continuous.grid.families import Families
from jaxfd.continuous.grid.kernels import DenseKernel, TiledKernel
from jaxfd.continuous.grid.nodes import Axis, Nodes
from jaxfd.continuous.grid.sharpness import bulk
from jaxfd.continuous.monitored import MonitoredPlant
from jaxfd.continuous.noise import Noise, centre
from jaxfd.core.arrays import default_float
from jaxfd.core.pytrees import Structure
from jaxfd.core.types import Array, Inputs, Shape

SLANTED, CREASED = 0.85, 0.5
"""How much narrower panels are where a predicate cuts them, or a kink of the dynamics does."""


@dataclass(frozen=True, eq=False)
class Layout(Structure):
    """Where a grid's nodes lie, and how mass is moved between them.

    It holds none of the model's numbers, so filters with equal layouts share compiled code.

    Attributes:
        families: the kinds of noise in the plant.
        boundaries: where the model switches.
        axes: the panels along each state variable.
        kernel: how the dynamics are applied.
        forgets: whether the plant renews its tails so fast that one reading at a time shows if
            they matter. Otherwise the belief has one more row, for the mass under the `floor`.
    """

    families: Families
    boundaries: Boundaries
    axes: list[Axis]
    kernel: DenseKernel | TiledKernel
    forgets: bool

    @property
    def bounds(self) -> np.ndarray:
        """A row (low, high) for each state variable."""
        return np.array([axis.breaks[[0, -1]] for axis in self.axes])

    @property
    def shape(self) -> Shape:
        """The nodes along each axis, with the two that stand for what is beyond the bounds."""
        return tuple(axis.size for axis in self.axes)

    @property
    def size(self) -> int:
        """The number of nodes."""
        return math.prod(self.shape)

    @property
    def floor(self) -> float:
        """The mass under which the belief is no longer accurate."""
        return least_mass(len(self.axes), self.kernel.whole)

    @property
    def limits(self) -> np.ndarray:
        """The widest panel on each axis that is accurate, in standard deviations."""
        share = narrowing(self.families, self.boundaries)
        return np.array([axis.rule.limit * share for axis in self.axes], default_float())

    def nodes(self, model: MonitoredPlant, u: Inputs, first: Array) -> tuple[list[Nodes], Array]:
        """Each axis at a step with this input, and whether moving switches ran out of edges."""
        lows, highs = start_box(model.plant.initial, self.bounds, self.families.point_start)
        middle = jnp.asarray(self.bounds.mean(1), default_float())
        transitions = self.families.transitions(model.plant)
        atoms = [jnp.ravel(centre(transitions[i](middle, u))) for i in self.families.atoms]
        nodes, crowded = [], jnp.array(False)
        for i, axis in enumerate(self.axes):
            moving, overflow = self.boundaries.moving_edges(model, i, u, axis.size)
            # A point that a reset leads to gets a panel of no width.
            extra = jnp.concatenate([moving, *(jnp.full(2, atom[i]) for atom in atoms)])
            nodes.append(axis.nodes(extra, first, lows[i], highs[i]))
            crowded |= overflow
        return nodes, crowded


def least_mass(dimensions: int, whole_kernel: bool = True) -> float:
    """The least mass that a grid keeps accurate. Following less would cost tiles."""
    if dimensions > 1:
        return 1e-16
    return 1e-280 if whole_kernel and default_float() == np.float64 else 1e-30


def narrowing(families: Families, boundaries: Boundaries) -> float:
    """The share of its usual width that a panel may have."""
    if families.rough:
        return 1.0
    return CREASED if boundaries.creased else SLANTED if len(boundaries.slanted) else 1.0


def start_box(initial: Noise, bounds: Array, point: bool) -> tuple[jax.Array, jax.Array]:
    """The lower and upper corner of what the first step's grid covers."""
    low, high = bulk(initial, least_mass(len(bounds)))
    limits = bounds.T.astype(default_float())
    return (low, high) if point else (jnp.clip(low, *limits), jnp.clip(high, *limits))
