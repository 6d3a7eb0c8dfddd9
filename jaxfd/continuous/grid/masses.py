"""The mass that one distribution gives each node: a row of the kernel."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from jaxfd.continuous import noise as shapes
from jaxfd.continuous.grid.nodes import Nodes, mesh
from jaxfd.continuous.noise import Noise

SUBSAMPLES = 16
"""Points in each cell, where a rough density must be averaged over it."""

ROW_NOISE = 3e-4
"""A row that sums to within this of 1 may owe that to quadrature, and not to lost mass."""

Curve = Callable[[jax.Array], jax.Array]


class Window(NamedTuple):
    """A run of nodes along one axis. `side` is -1 or 1 for the nodes beyond the bounds."""

    places: jax.Array
    weights: jax.Array
    side: jax.Array
    low: jax.Array
    high: jax.Array


def window(nodes: Nodes, start: int | jax.Array = 0, size: int | None = None) -> Window:
    """Some nodes of an axis, by default all."""
    side = np.zeros(len(nodes.places), np.int32)
    side[[0, -1]] = -1, 1
    places, weights, sides = (
        line if size is None else jax.lax.dynamic_slice_in_dim(line, start, size)
        for line in (nodes.places, nodes.weights, jnp.asarray(side))
    )
    return Window(places, weights, sides, nodes.edges[0], nodes.edges[-1])


def _close(mass: jax.Array, outer: jax.Array, toward: jax.Array) -> jax.Array:
    """Give the outer nodes what a row lacks, if it reaches them or is centred beyond them."""
    shares = jnp.where(outer, mass, 0.0) + 1e-8 * toward
    reached, lacking = shares.sum(), 1 - jnp.where(outer, 0.0, mass).sum()
    lost = (reached > 1e-9) & (jnp.maximum(lacking, reached) > ROW_NOISE)
    scale = jnp.maximum(lacking, 0) / jnp.where(lost, reached, 1.0)
    return jnp.where(lost & outer, shares * scale, mass)


def _beyond(middle: jax.Array, line: Window) -> jax.Array:
    return ((line.side < 0) & (middle < line.low)) | ((line.side > 0) & (middle > line.high))


def _factor(noise: Noise, axis: int, line: Window, cells: bool) -> jax.Array:
    """The mass that one component gives each node of a window."""

    def each(function: Callable[[Noise, jax.Array], jax.Array], places: jax.Array) -> jax.Array:
        if noise.shape() == ():
            return function(noise, places)
        return function(noise, jnp.repeat(places[..., None], noise.shape()[0], -1))[..., axis]

    def density(places: jax.Array) -> jax.Array:
        logs = each(shapes.log_density, places)
        return jnp.exp(jnp.where(jnp.isnan(logs), -jnp.inf, logs))

    mass, outer = line.weights * density(line.places), line.side != 0
    if isinstance(shapes.bare(noise), dist.Delta):
        hits = jnp.where(line.weights == 0, density(line.places), 0.0)
        mass = hits / jnp.maximum(hits.sum(), 1)
    elif cells and not shapes.is_regular(noise):
        try:
            mass = _cell_masses(partial(each, shapes.cdf), line, mass)
            if shapes.is_one_sided(noise):
                mass = _keep_mean(partial(each, shapes.cdf), density, line, mass)
            return mass
        except NotImplementedError:
            finer = density(line.places + _offsets(mass.dtype)[:, None] * line.weights).mean(0)
            mass = jnp.where(outer, mass, line.weights * finer)
    elif not shapes.is_gaussian(noise):
        # A long tail holds its density at the bound times the distance over which that fades.
        ends = np.array([0, -1])
        at, step = line.places[ends], line.side[ends] * line.weights[ends]
        fade = each(shapes.log_density, at) - each(shapes.log_density, at + step)
        longer = 1 / jnp.clip(jnp.nan_to_num(jax.lax.stop_gradient(fade), nan=1.0), 1e-3, 1)
        mass = mass.at[ends].multiply(jnp.where(outer[ends] & (fade > 0), longer, 1.0))
    return _close(mass, outer, _beyond(jnp.ravel(shapes.centre(noise))[axis], line))


def _cell_masses(cdf: Curve, line: Window, by_density: jax.Array) -> jax.Array:
    """Differences of the distribution function, but for the upper tail, where they cancel."""
    half = line.weights / 2
    lefts = jnp.where(line.side > 0, line.high, line.places - half)
    below = cdf(jnp.append(lefts, line.places[-1] + half[-1]))
    left = jnp.where(line.side < 0, 0.0, below[:-1])
    mass = jnp.maximum(jnp.where(line.side > 0, 1.0, below[1:]) - left, 0.0)
    return jnp.nan_to_num(jnp.where(left > 1 - 1e-4, by_density, mass))


def _keep_mean(cdf: Curve, density: Curve, line: Window, mass: jax.Array) -> jax.Array:
    """Shift mass off the fullest node, to undo the drift that rounding to the nodes causes.

    A one-sided density may pile up at its edge, as small increments of wear do, and they would
    all round to nothing. Around that node the mean comes from the distribution function. Beyond,
    Euler and Maclaurin's first term gives it. Next to a bound, the shift may leave a negative mass.
    """
    peak = jnp.argmax(mass)
    near = jnp.clip(peak + np.array([-1, 0, 1]), 0, len(mass) - 1)
    free = (line.side[near] == 0) & (line.weights[near] > 0)
    places, widths = line.places[near], line.weights[near] * free
    ends = places + np.array([[-0.5], [0.5]], mass.dtype) * widths
    inner = cdf(places + _offsets(mass.dtype)[:, None] * widths).mean(0)
    lost = (widths * (cdf(ends).mean(0) - inner)).sum()
    beyond = widths[::2] ** 2 * density(jnp.stack([ends[0, 0], ends[1, 2]])) / 12
    lost += beyond[0] - beyond[1]
    neighbour = jnp.where(((lost > 0) & free[2]) | ~free[0], near[2], near[0])
    usable = free[1] & (free[0] | free[2]) & (neighbour != peak) & jnp.isfinite(lost)
    gap = jnp.where(usable, line.places[neighbour] - places[1], 1.0)
    moved = jnp.where(usable, lost, 0.0) / gap
    nodes = np.arange(len(mass))
    return mass + jnp.where(nodes == neighbour, moved, 0.0) - jnp.where(nodes == peak, moved, 0.0)


def _offsets(dtype: np.dtype) -> np.ndarray:
    return ((np.arange(SUBSAMPLES) + 0.5) / SUBSAMPLES - 0.5).astype(dtype)


def factors(noise: Noise, lines: Sequence[Window], cells: bool) -> list[jax.Array]:
    """One source's row: a factor for each axis, or one for all if its components depend."""
    if shapes.is_elementwise(noise):
        return [_factor(noise, axis, line, cells) for axis, line in enumerate(lines)]
    logs = shapes.log_density(noise, mesh([line.places for line in lines]))
    weights = mesh([line.weights for line in lines]).prod(-1)
    mass = weights * jnp.exp(jnp.where(jnp.isnan(logs), -jnp.inf, logs))
    outer = mesh([line.side != 0 for line in lines]).any(-1)
    toward = mesh(list(map(_beyond, shapes.centre(noise), lines))).any(-1)
    return [_close(mass, outer, toward)]


def outer_product(left: jax.Array, right: jax.Array) -> jax.Array:
    """Every product along the last axes, as one flat axis."""
    return (left[..., :, None] * right[..., None, :]).reshape(*left.shape[:-1], -1)


def masses(noise: Noise, target: Sequence[Nodes], cells: bool) -> jax.Array:
    """The mass that a distribution gives each node."""
    return reduce(outer_product, factors(noise, [window(nodes) for nodes in target], cells))
