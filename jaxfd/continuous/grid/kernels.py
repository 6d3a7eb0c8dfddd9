"""Moving mass from one step's nodes to the next: the dynamics in equation (9) of Chen and Kumar."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from jaxfd.continuous import noise as shapes
from jaxfd.continuous.grid.nodes import Nodes, mesh
from jaxfd.continuous.grid.sharpness import bulk
from jaxfd.continuous.noise import Noise
from jaxfd.core.arrays import matmul

SUBSAMPLES = 16
"""Points in each cell, where a rough density must be averaged over it."""

ROW_NOISE = 3e-4
"""A row that sums to within this of 1 may owe that to quadrature, and not to lost mass."""

Model = Callable[[jax.Array], Noise]


class Window(NamedTuple):
    """A run of nodes along one axis. `side` is -1 or 1 for the nodes beyond the bounds."""

    places: jax.Array
    weights: jax.Array
    side: jax.Array
    low: jax.Array
    high: jax.Array


class Tiling(NamedTuple):
    """The shape of a block of source nodes, and of the window of nodes that it can reach."""

    tile: tuple[int, ...]
    window: tuple[int, ...]


def window(nodes: Nodes, start: Any = 0, size: int | None = None) -> Window:
    """Some nodes of an axis, by default all."""
    side = np.zeros(len(nodes.places), np.int32)
    side[[0, -1]] = -1, 1
    lines: Any = nodes.places, nodes.weights, jnp.asarray(side)
    if size is not None:
        lines = [jax.lax.dynamic_slice_in_dim(line, start, size) for line in lines]
    return Window(*lines, nodes.edges[0], nodes.edges[-1])  # type: ignore[call-arg]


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

    def each(function: Callable, places: jax.Array) -> jax.Array:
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


def _cell_masses(cdf: Callable, line: Window, by_density: jax.Array) -> jax.Array:
    """Differences of the distribution function, but for the upper tail, where they cancel."""
    half = line.weights / 2
    lefts = jnp.where(line.side > 0, line.high, line.places - half)
    below = cdf(jnp.append(lefts, line.places[-1] + half[-1]))
    left = jnp.where(line.side < 0, 0.0, below[:-1])
    mass = jnp.maximum(jnp.where(line.side > 0, 1.0, below[1:]) - left, 0.0)
    return jnp.nan_to_num(jnp.where(left > 1 - 1e-4, by_density, mass))


def _keep_mean(cdf: Callable, density: Callable, line: Window, mass: jax.Array) -> jax.Array:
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


def _offsets(dtype: Any) -> np.ndarray:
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


def _outer(left: jax.Array, right: jax.Array) -> jax.Array:
    return (left[..., :, None] * right[..., None, :]).reshape(*left.shape[:-1], -1)


def masses(noise: Noise, target: Sequence[Nodes], cells: bool) -> jax.Array:
    """The mass that a distribution gives each node."""
    return reduce(_outer, factors(noise, [window(nodes) for nodes in target], cells))


def dense(model: Model, source: Sequence[Nodes], target: Sequence[Nodes], cells: bool) -> jax.Array:
    """The whole kernel, from each source node to each target node."""
    return jax.vmap(lambda x: masses(model(x), target, cells))(mesh([n.states for n in source]))


def tiled(
    mass: jax.Array,
    model: Model,
    source: Sequence[Nodes],
    target: Sequence[Nodes],
    tiling: Tiling,
    cells: bool,
    floor: float,
    differentiable: bool,
) -> jax.Array:
    """`mass @ dense(...)` for mass of shape (rows, nodes), without forming the kernel.

    Each tile of source nodes moves its mass into the window that it can reach, and tiles with
    less than `floor` are passed over, so the work follows the belief and not the bounds.
    """
    rows, shape = len(mass), tuple(len(nodes.states) for nodes in source)
    padding = [(0, -size % tile) for size, tile in zip(shape, tiling.tile, strict=True)]
    states = [jnp.pad(n.states, pad, "edge") for n, pad in zip(source, padding, strict=True)]
    mass = jnp.pad(mass.reshape(rows, *shape), [(0, 0), *padding])
    counts = [len(line) // tile for line, tile in zip(states, tiling.tile, strict=True)]
    corners = np.indices(counts, np.int32).reshape(len(shape), -1).T * np.int32(tiling.tile)
    by_tile = jnp.abs(mass).max(0).reshape(np.ravel([counts, tiling.tile], "F"))
    occupied = by_tile.max(range(1, 2 * len(shape), 2)).ravel() > floor
    zero = jnp.int32(0)

    def move(corner: jax.Array) -> tuple[jax.Array, jax.Array]:
        xs = mesh(list(map(jax.lax.dynamic_slice_in_dim, states, corner, tiling.tile)))
        lows, highs = jax.lax.stop_gradient(jax.vmap(lambda x: bulk(model(x), floor))(xs))
        ends = jnp.stack([jnp.nanmin(lows, 0), jnp.nanmax(highs, 0)], -1)
        starts = [
            jnp.clip((jnp.searchsorted(n.places, end).sum() - size) // 2, 0, len(n.places) - size)
            for n, end, size in zip(target, ends, tiling.window, strict=True)
        ]
        lines = list(map(window, target, starts, tiling.window))
        parts = jax.vmap(lambda x: factors(model(x), lines, cells))(xs)
        held = jax.lax.dynamic_slice(mass, (zero, *corner), (rows, *tiling.tile)).reshape(rows, -1)
        if len(parts) > 1 and rows < tiling.window[-1] / 2:
            held = reduce(_outer, parts[:-1], held.T).T
        else:
            parts = [reduce(_outer, parts)]
        return matmul(held, parts[-1]).reshape(rows, *tiling.window), jnp.stack(starts)

    def add(total: jax.Array, moved: jax.Array, starts: jax.Array) -> jax.Array:
        there = jax.lax.dynamic_slice(total, (zero, *starts), moved.shape)
        return jax.lax.dynamic_update_slice(total, there + moved, (zero, *starts))

    total = jnp.zeros((rows, *shape), mass.dtype)
    if differentiable:

        @jax.checkpoint
        def maybe(used: jax.Array, corner: jax.Array) -> tuple[jax.Array, jax.Array]:
            nothing = jnp.zeros((rows, *tiling.window), mass.dtype), jnp.zeros_like(corner)
            return jax.lax.cond(used, move, lambda _: nothing, corner)

        total, _ = jax.lax.scan(
            lambda total, tile: (add(total, *maybe(*tile)), None), total, (occupied, corners)
        )
    else:
        used = jnp.asarray(corners)[jnp.nonzero(occupied, size=len(corners))]
        total = jax.lax.fori_loop(0, occupied.sum(), lambda i, t: add(t, *move(used[i])), total)
    return total.reshape(rows, math.prod(shape))
