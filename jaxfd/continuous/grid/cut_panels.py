"""Fractional weights for boundaries that cut across the grid, such as |x0 - x1| < 3.

Within a panel the belief is the polynomial through its nodes. A node's share of a region is then
the integral of its Lagrange polynomial over that region, which may lie a little outside [0, 1].
"""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
from numpy.polynomial import legendre

from jaxfd.continuous.grid.nodes import mesh
from jaxfd.core.arrays import default_float, einsum

Field = Callable[[jax.Array], jax.Array]
"""A vector at each state."""


@cache
def _projections(order: int) -> np.ndarray:
    """From the mean and first moment of a function in each subcell, to each node's share."""
    nodes, weights = legendre.leggauss(order)
    count = 2 * order
    edges = np.linspace(-1, 1, count + 1)
    basis = np.linalg.inv(legendre.legvander(nodes, order - 1))
    integrals = np.diff(legendre.legval(edges, legendre.legint(basis)))
    rises = np.diff(legendre.legval(edges, basis)) * 2 / count
    return np.stack([integrals, rises]) / weights[:, None]


def _below(slopes: jax.Array, places: jax.Array) -> jax.Array:
    """The volume of a unit box below planes across its diagonal, then its moment along each axis.

    The planes cross the diagonal at `places`, from -1/2 to 1/2.
    """
    sides = jnp.maximum(jnp.abs(slopes) / jnp.abs(slopes).sum(), 0.01)  # or the sums would cancel
    sides, n = sides / sides.sum(), len(sides)
    corners = np.array(list(itertools.product((0, 1), repeat=n)), sides.dtype)
    distance = jnp.where(places > 0, places, -places)
    depths = jnp.maximum(0.5 - distance[:, None] - (corners * sides).sum(-1), 0)
    terms = (-1) ** corners.sum(-1) * depths**n / (math.factorial(n) * sides.prod())
    smaller = terms.sum(-1)
    moment = -distance * smaller - (terms * depths).sum(-1) / (n + 1)
    along = jnp.sign(slopes) * sides / (sides**2).sum()
    return jnp.column_stack([jnp.where(places > 0, 1 - smaller, smaller), moment[:, None] * along])


def _moments(gates: Field, margins: Field, middle: jax.Array, size: jax.Array) -> jax.Array:
    """The mean of `gates` over one subcell, then its first moment along each axis.

    The diagonal that crosses the nearest boundary is cut wherever a margin's tangent is zero,
    and each piece of it stands for a slab of the subcell.
    """
    margin, slopes = margins(middle), jax.jacfwd(margins)(middle) * size
    known = jnp.isfinite(margin) & jnp.isfinite(slopes).all(-1) & (slopes != 0).any(-1)
    margin, slopes = jnp.where(known, margin, 1.0), jnp.where(known[:, None], slopes, 1e-3)
    normal = slopes[jnp.argmin(jnp.abs(margin) / jnp.abs(slopes).sum(-1))]
    diagonal = jnp.sign(normal)
    rise = (slopes * diagonal).sum(-1)
    cut = jnp.abs(margin) < jnp.abs(rise) / 2
    cuts = jnp.sort(jnp.where(cut, -margin / jnp.where(cut, rise, 1.0), 0.5))
    ends = jnp.pad(cuts, 1, constant_values=(-0.5, 0.5))
    values = jax.vmap(gates)(middle + (ends[1:] + ends[:-1])[:, None] / 2 * diagonal * size)
    return (jnp.diff(_below(normal, ends), axis=0)[..., None] * values[:, None]).sum(0)


def node_shares(
    gates: Field,
    margins: Field,
    edges: Sequence[jax.Array],
    orders: Sequence[int],
) -> jax.Array:
    """Each inner node's share of `gates`, a vector that has no jump between the margins' zeros.

    Returns:
        An array with one axis for each state variable, and then the gates.
    """
    dtype = default_float()

    def slab(first: jax.Array) -> jax.Array:
        middles, sizes = [], []
        for ends, order in zip([first, *edges[1:]], orders, strict=True):
            size = jnp.diff(ends)[:, None] / (2 * order)
            middles.append(
                (ends[:-1, None] + size * np.arange(0.5, 2 * order, dtype=dtype)).ravel()
            )
            sizes.append(jnp.repeat(size, 2 * order))
        values = jax.vmap(lambda *cell: _moments(gates, margins, *cell))(mesh(middles), mesh(sizes))
        values = values.reshape(*map(len, middles), len(orders) + 1, -1)
        for axis, order in enumerate(orders):
            matrices = _projections(order)[(np.arange(len(orders) + 1) == axis + 1).astype(int)]
            lines = jnp.moveaxis(values, axis, -1)
            panels = lines.reshape(*lines.shape[:-1], -1, 2 * order)
            shares = einsum("...mgps,mjs->...mgpj", panels, matrices.astype(dtype))
            values = jnp.moveaxis(shares.reshape(*lines.shape[:-1], -1), -1, axis)
        return values.sum(-2)

    slabs = jax.lax.map(jax.checkpoint(slab), jnp.stack([edges[0][:-1], edges[0][1:]], -1))
    return slabs.reshape(-1, *slabs.shape[2:])
