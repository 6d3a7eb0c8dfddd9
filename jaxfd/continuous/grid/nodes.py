"""The geometry of one axis of a grid: its panels, and the nodes that they give at one step."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxfd.continuous.grid.quadrature import CELLS, Rule
from jaxfd.core.arrays import default_float, namespace
from jaxfd.core.types import Array


class Nodes(NamedTuple):
    """One twin's axis at one step. The first and last node stand for all beyond the bounds.

    Attributes:
        states: where the model is evaluated, which is never beyond the bounds.
        places: where densities and signals are evaluated: the same, but for the two outer nodes.
        weights: the quadrature weights.
        widths: the width of each node's panel.
        edges: the ends of the panels.
    """

    states: jax.Array
    places: jax.Array
    weights: jax.Array
    widths: jax.Array
    edges: jax.Array


@dataclass(frozen=True, eq=False)
class Axis:
    """Panels along one state variable.

    Attributes:
        edges: the ends of the panels that never move.
        shares: where each lies at the first step, from 0 to 1 between two breaks.
        breaks: those of them that are bounds or switches.
        orders: the nodes in each panel. Each step brings an edge for each panel that there is
            beyond the fixed ones, and the panels then all have one order.
        cells: whether the panels are pairs of plain cells.
    """

    edges: np.ndarray
    shares: np.ndarray
    breaks: np.ndarray
    orders: np.ndarray
    cells: bool

    @property
    def size(self) -> int:
        """The number of nodes."""
        return int(self.orders.sum()) + 2

    @property
    def extra(self) -> int:
        """The number of edges that each step adds."""
        return len(self.orders) + 1 - len(self.edges)

    @property
    def rule(self) -> Rule:
        """That of its largest panels."""
        return CELLS if self.cells else Rule(int(self.orders.max()))

    @cached_property
    def panels(self) -> np.ndarray:
        """The panel of each node within the bounds."""
        return np.repeat(np.arange(len(self.orders)), self.orders)

    @cached_property
    def points(self) -> np.ndarray:
        """Those nodes' places and weights on a panel from 0 to 1, of shape (2, twins, nodes)."""
        return np.concatenate([Rule(n, self.cells).points for n in self.orders.tolist()], -1)

    @cached_property
    def limits(self) -> np.ndarray:
        """For every node, the widest that its panel may be, in standard deviations."""
        limits = np.array([Rule(n, self.cells).limit for n in self.orders.tolist()])
        return np.pad(limits[self.panels], 1, "edge")

    def fixed_places(self) -> np.ndarray:
        """The places of the first twin's nodes when no edge is added, on the host."""
        fixed = self.panels < len(self.edges) - 1
        panels = self.panels[fixed]
        inner = self.edges[panels] + np.diff(self.edges)[panels] * self.points[0, 0, fixed]
        low, high = self.edges[[0, -1]] + np.array([-1, 1]) * hair(self.edges)
        return np.concatenate([[low], inner, [high]]).astype(default_float())

    def nodes(self, edges: jax.Array, twin: int | jax.Array) -> Nodes:
        """One twin's nodes on the panels between these edges."""
        nodes, weights = jnp.asarray(self.points, edges.dtype)[:, twin]
        widths = jnp.diff(edges)[self.panels]
        inner = edges[self.panels] + widths * nodes
        ends, length = edges[np.array([0, -1])], edges[-1] - edges[0]
        outward = np.array([-1, 1], edges.dtype)

        def framed(outer: jax.Array, middle: jax.Array) -> jax.Array:
            return jnp.concatenate([outer[:1], middle, outer[1:]])

        return Nodes(
            states=framed(ends - outward * jnp.minimum(hair(edges), length), inner),
            places=framed(ends + outward * hair(edges), inner),
            weights=framed(jnp.full(2, 1.5 * length / self.size), widths * weights),
            widths=jnp.pad(widths, 1, "edge"),
            edges=edges,
        )


def squeezed(ends: Sequence[Array], shares: np.ndarray, low: Array, high: Array) -> Array:
    """Edges drawn into [low, high]. Each stays between the two `ends` that `pieces` gave it.

    That fits the first step's grid to the initial distribution, however narrow.
    """
    xp, dtype = namespace(low, high), np.result_type(low.dtype)
    left, right = (xp.clip(end.astype(dtype), low, high) for end in ends)
    return left + shares.astype(dtype) * (right - left)


def pieces(breaks: np.ndarray, edges: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The breaks to the left and to the right of each edge."""
    piece = np.clip(np.searchsorted(breaks, edges, "right"), 1, len(breaks) - 1)
    return breaks[piece - 1], breaks[piece]


def hair(edges: Array) -> Array:
    """How far beyond each end its outer node lies: just enough to survive rounding."""
    ends = edges[np.array([0, -1])]
    return 1e-6 * (ends[1] - ends[0]) + 4 * np.finfo(default_float()).eps * abs(ends)


def mesh(lines: Sequence[Array]) -> jax.Array:
    """Every combination of one value from each axis, of shape (nodes, dimensions)."""
    return jnp.stack([line.ravel() for line in jnp.meshgrid(*lines, indexing="ij")], -1)


def outer_nodes(shape: tuple[int, ...]) -> np.ndarray:
    """Which nodes stand for states beyond the bounds."""
    inner = np.ones([size - 2 for size in shape], bool)
    return ~np.pad(inner, 1).reshape(math.prod(shape))
