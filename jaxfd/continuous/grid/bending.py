"""Lines of nodes that follow a slanted or curved boundary, such as that of |x0 - x1| < 3.

Every line along one axis gets edges of its own, where it crosses the boundary. Each panel then
lies on one side of it, and small probabilities across it are as good as those along an axis.
The kernel still lands on a regular grid, from which the prior is carried to these nodes.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxfd.continuous.grid.nodes import Axis, Nodes
from jaxfd.core.arrays import einsum
from jaxfd.core.types import Shape

STENCIL = 5
"""The nodes through which the log of the prior is interpolated. It is exact for a normal one."""


class Bend(NamedTuple):
    """From a regular axis to the lines. Each array begins with the axes (lines, panels).

    Attributes:
        parents: the regular panel that each panel is a part of.
        whole: whether it is all of that.
        basis: the weight of each of the parent's nodes in the interpolation at each of its own.
        before: the quadrature weights of the parent's nodes.
        after: those of its own.
    """

    parents: jax.Array
    whole: jax.Array
    basis: jax.Array
    before: jax.Array
    after: jax.Array


def cut_edges(edges: jax.Array, cuts: jax.Array) -> jax.Array:
    """One line's edges. The regular axis ends in a panel of no width for each cut."""
    kept = edges[: len(edges) - len(cuts)]
    return jnp.sort(jnp.concatenate([kept, jnp.clip(cuts, edges[0], edges[-1])]))


def bend_line(axis: Axis, regular: Nodes, cuts: jax.Array, twin: jax.Array) -> tuple[Nodes, Bend]:
    """The nodes of one line with these cuts, and how the prior gets there."""
    edges, order = regular.edges, axis.rule.order
    kept = len(edges) - len(cuts)
    joined = jnp.concatenate([edges[:kept], jnp.clip(cuts, edges[0], edges[-1])])
    rank = jnp.argsort(joined, stable=True)
    nodes, opens = axis.nodes(joined[rank], twin), rank[:-1] < kept
    parents = jnp.cumsum(opens) - 1
    lows, lengths, widths = edges[parents], jnp.diff(edges)[parents], jnp.diff(nodes.edges)
    places, after = (part[1:-1].reshape(-1, order) for part in (nodes.places, nodes.weights))
    within = (places - lows[:, None]) / jnp.where(lengths > 0, lengths, 1.0)[:, None]
    unit = jnp.asarray(axis.rule.points[0], edges.dtype)[twin]
    return nodes, Bend(
        parents,
        opens & (widths == lengths),
        _basis(unit, order - twin, within),
        regular.weights[1:-1].reshape(-1, order)[parents],
        after,
    )


def _basis(nodes: jax.Array, count: jax.Array, places: jax.Array) -> jax.Array:
    """Lagrange's polynomials at places, on the `STENCIL` nearest of the first `count` nodes."""
    index = np.arange(len(nodes))
    nearest = jnp.argmin(jnp.abs(places[..., None] - nodes), -1)
    first = jnp.maximum(jnp.minimum(nearest - STENCIL // 2, count - STENCIL), 0)[..., None]
    used = (index >= first) & (index < jnp.minimum(first + STENCIL, count))
    gaps = nodes[:, None] - nodes
    terms = (places[..., None, None] - nodes) / jnp.where(gaps == 0, 1.0, gaps)
    return jnp.where(used[..., None, :] & (gaps != 0), terms, 1.0).prod(-1) * used


def to_lines(array: jax.Array, shape: Shape, axis: int) -> jax.Array:
    """From (nodes, ...) to (lines along an axis, nodes on a line, ...)."""
    grid = jnp.moveaxis(array.reshape(*shape, *array.shape[1:]), axis, len(shape) - 1)
    return grid.reshape(-1, shape[axis], *array.shape[1:])


def from_lines(array: jax.Array, shape: Shape, axis: int) -> jax.Array:
    """The way back."""
    grid = array.reshape(*np.delete(shape, axis), *array.shape[1:])
    return jnp.moveaxis(grid, len(shape) - 1, axis).reshape(-1, *array.shape[2:])


def bent(bend: Bend, mass: jax.Array, shape: Shape, axis: int, cells: bool) -> jax.Array:
    """A mass of shape (nodes, runs), carried from the regular grid to the lines."""
    lines = to_lines(mass, shape, axis)
    panels = lines[:, 1:-1].reshape(*bend.after.shape, -1)
    held = jnp.take_along_axis(panels, bend.parents[..., None, None], 1)
    before, tiny = bend.before[..., None], np.finfo(mass.dtype).tiny
    if cells:
        density = held.sum(2, keepdims=True) / _positive(before.sum(2, keepdims=True))
    else:
        known = held / _positive(before)
        logs = jnp.log(jnp.where(known > 1e6 * tiny, known, tiny))
        # Beside a prior that has underflown, the polynomial would swing.
        highest = jax.lax.stop_gradient(logs.max(2, keepdims=True))
        density = jnp.exp(jnp.minimum(einsum("lpij,lpjr->lpir", bend.basis, logs), highest + 2))
    inner = jnp.where(bend.whole[..., None, None], held, density * bend.after[..., None])
    return from_lines(
        lines.at[:, 1:-1].set(inner.reshape(len(lines), -1, mass.shape[1])), shape, axis
    )


def _positive(weights: jax.Array) -> jax.Array:
    return jnp.where(weights > 0, weights, 1.0)
