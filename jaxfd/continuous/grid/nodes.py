"""The geometry of a grid: panels along each axis, and the nodes that they give at one step."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxfd.continuous.grid.quadrature import Rule
from jaxfd.core.arrays import default_float
from jaxfd.core.types import Array


class Nodes(NamedTuple):
    """One axis at one step. The first and last node stand for everything beyond the bounds.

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
        rule: the nodes in each panel.
        extra: how many more edges each step brings, for switches that move.
    """

    edges: np.ndarray
    shares: np.ndarray
    breaks: np.ndarray
    rule: Rule
    extra: int

    @property
    def size(self) -> int:
        """The number of nodes."""
        return (len(self.edges) - 1 + self.extra) * self.rule.order + 2

    def fixed_places(self) -> np.ndarray:
        """The places of the nodes when no edge is added, on the host."""
        inner = self.edges[:-1, None] + np.diff(self.edges)[:, None] * self.rule.points[0]
        low, high = self.edges[[0, -1]] + np.array([-1, 1]) * _hair(self.edges)
        return np.concatenate([[low], inner.ravel(), [high]]).astype(default_float())

    def nodes(self, extra: jax.Array, squeeze: Array, low: jax.Array, high: jax.Array) -> Nodes:
        """The nodes with the `extra` edges added and, if `squeeze`, drawn into [low, high].

        Squeezing fits the first step's grid to the initial distribution, however narrow. The
        panels between two breaks stay between them.
        """
        dtype = default_float()
        left, right = (
            jnp.clip(end.astype(dtype), low, high) for end in pieces(self.breaks, self.edges)
        )
        squeezed = left + self.shares.astype(dtype) * (right - left)
        edges = jnp.where(squeeze, squeezed, self.edges.astype(dtype))
        if self.extra:
            edges = jnp.sort(jnp.concatenate([edges, jnp.clip(extra, edges[0], edges[-1])]))

        nodes, weights = (part.astype(dtype) for part in self.rule.points)
        widths = jnp.diff(edges)
        inner = (edges[:-1, None] + widths[:, None] * nodes).ravel()
        ends, length = edges[np.array([0, -1])], edges[-1] - edges[0]
        hair = _hair(edges)
        beyond = ends + np.array([-1, 1], dtype) * hair
        inside = ends + np.array([1, -1], dtype) * jnp.minimum(hair, length)
        outer_weight = jnp.full(2, 1.5 * length / self.size)

        def framed(outer: jax.Array, middle: jax.Array) -> jax.Array:
            return jnp.concatenate([outer[:1], middle, outer[1:]])

        return Nodes(
            states=framed(inside, inner),
            places=framed(beyond, inner),
            weights=framed(outer_weight, (widths[:, None] * weights).ravel()),
            widths=jnp.pad(jnp.repeat(widths, self.rule.order), 1, "edge"),
            edges=edges,
        )


def pieces(breaks: np.ndarray, edges: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The breaks to the left and to the right of each edge."""
    piece = np.clip(np.searchsorted(breaks, edges, "right"), 1, len(breaks) - 1)
    return breaks[piece - 1], breaks[piece]


def _hair(edges: Array) -> Array:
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
