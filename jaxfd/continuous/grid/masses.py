"""The mass that one distribution gives each node: a row of the kernel."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import erfc

from jaxfd.continuous.densities import atoms, cdf, log_density, log_density_between_atoms
from jaxfd.continuous.grid.nodes import Nodes, mesh
from jaxfd.continuous.noise import (
    Noise,
    has_atoms,
    has_density,
    is_elementwise,
    is_gaussian,
    is_one_sided,
    is_smooth,
)
from jaxfd.continuous.outline import centre, spread
from jaxfd.core.types import Scalar

SUBSAMPLES = 16
"""Points in each cell, where a rough density must be averaged over it."""

ROW_NOISE = 3e-4
"""A row that sums to within this of 1 may owe that to quadrature, and not to lost mass."""

Curve = Callable[[jax.Array], jax.Array]


class Window(NamedTuple):
    """A run of `Nodes` along one axis. `side` is -1 or 1 for the nodes beyond the bounds."""

    places: jax.Array
    weights: jax.Array
    widths: jax.Array
    side: jax.Array
    low: jax.Array
    high: jax.Array

    @property
    def solid(self) -> jax.Array:
        """Which nodes stand for a stretch within the bounds."""
        return (self.side == 0) & (self.weights > 0)


def window(nodes: Nodes, start: int | jax.Array = 0, size: int | None = None) -> Window:
    """Some nodes of an axis, by default all."""
    side = np.zeros(len(nodes.places), np.int32)
    side[[0, -1]] = -1, 1
    places, weights, widths, sides = (
        line if size is None else jax.lax.dynamic_slice_in_dim(line, start, size)
        for line in (nodes.places, nodes.weights, nodes.widths, jnp.asarray(side))
    )
    return Window(places, weights, widths, sides, nodes.edges[0], nodes.edges[-1])


def _close(mass: jax.Array, outer: jax.Array, toward: jax.Array, whole: Scalar = 1.0) -> jax.Array:
    """Give the outer nodes what a row lacks, if it reaches them or is centred beyond them."""
    shares = jnp.where(outer, mass, 0.0) + 1e-8 * toward
    reached, lacking = shares.sum(), whole - jnp.where(outer, 0.0, mass).sum()
    lost = (reached > 1e-9) & (jnp.maximum(lacking, reached) > ROW_NOISE)
    scale = jnp.maximum(lacking, 0) / jnp.where(lost, reached, 1.0)
    return jnp.where(lost & outer, shares * scale, mass)


def _beyond(middle: jax.Array, line: Window) -> jax.Array:
    return ((line.side < 0) & (middle < line.low)) | ((line.side > 0) & (middle > line.high))


def _factor(noise: Noise, axis: int, line: Window, cells: bool) -> jax.Array:
    """The mass that one component gives each node of a window."""
    if not has_atoms(noise):
        return _spread_mass(noise, axis, line, cells, 1.0)
    chances, places = atoms(noise).reshape(2, -1, atoms(noise).shape[-1])[:, axis]
    mass = (chances[:, None] * jax.vmap(partial(_atom, line))(places)).sum(0)
    if has_density(noise):
        mass += _spread_mass(noise, axis, line, cells, 1 - chances.sum())
    return mass


def _atom(line: Window, place: jax.Array) -> jax.Array:
    """A point goes to the panel of no width at it, or else to the nodes on its two sides."""
    pinned = (line.side == 0) & (line.widths == 0) & (line.places == place)
    exact = jnp.where(_beyond(place, line).any(), _beyond(place, line), pinned)
    below = jnp.where(line.solid & (line.places <= place), line.places, -np.inf).max()
    above = jnp.where(line.solid & (line.places > place), line.places, np.inf).min()
    between = jnp.isfinite(above - below)
    share = (place - jnp.where(between, below, 0.0)) / jnp.where(between, above - below, 1.0)
    share = jnp.where(between, share, jnp.isfinite(above))
    near = line.solid * ((line.places == below) * (1 - share) + (line.places == above) * share)
    shares = jnp.where(exact.any(), exact, near)
    return shares / jnp.maximum(shares.sum(), 1)


def _spread_mass(noise: Noise, axis: int, line: Window, cells: bool, whole: Scalar) -> jax.Array:
    """That of its density, which holds the `whole` that its atoms leave."""

    def each(function: Callable[[Noise, jax.Array], jax.Array], places: jax.Array) -> jax.Array:
        if noise.shape() == ():
            return function(noise, places)
        return function(noise, jnp.repeat(places[..., None], noise.shape()[0], -1))[..., axis]

    def density(places: jax.Array) -> jax.Array:
        logs = each(log_density_between_atoms, places)
        return jnp.exp(jnp.where(logs < np.inf, logs, -np.inf))

    mass, outer, ends = line.weights * density(line.places), line.side != 0, np.array([0, -1])
    middle = jnp.ravel(centre(noise))[axis]
    if is_gaussian(noise):
        distances = jnp.stack([middle - line.low, line.high - middle])
        below, above = erfc(distances / (2**0.5 * jnp.ravel(spread(noise))[axis])) / 2
        return jnp.where(outer, jnp.where(line.side < 0, below, above), mass)
    if cells and not is_smooth(noise):
        try:
            mass = _cell_masses(partial(each, cdf), line, mass, whole)
            return (
                _keep_mean(partial(each, cdf), density, line, mass) if is_one_sided(noise) else mass
            )
        except NotImplementedError:
            finer = density(line.places + _offsets(mass.dtype)[:, None] * line.weights).mean(0)
            mass = jnp.where(outer, mass, line.weights * finer)
    else:
        # A long tail holds its density at the bound times the distance over which that fades.
        at, step = line.places[ends], line.side[ends] * line.weights[ends]
        fade = jnp.subtract(*each(log_density_between_atoms, jnp.stack([at, at + step])))
        longer = 1 / jnp.clip(jnp.nan_to_num(jax.lax.stop_gradient(fade), nan=1.0), 1e-3, 1)
        mass = mass.at[ends].multiply(jnp.where(outer[ends] & (fade > 0), longer, 1.0))
    return _close(mass, outer, _beyond(middle, line), whole)


def _cell_masses(cdf: Curve, line: Window, by_density: jax.Array, whole: Scalar) -> jax.Array:
    """Differences of the distribution function, but for the upper tail, where they cancel."""
    half = line.weights / 2
    lefts = jnp.where(line.side > 0, line.high, jnp.maximum(line.places - half, line.low))
    below = cdf(jnp.append(lefts, line.places[-1] + half[-1]))
    left = jnp.where(line.side < 0, 0.0, below[:-1])
    mass = jnp.maximum(jnp.where(line.side > 0, whole, below[1:]) - left, 0.0)
    return jnp.nan_to_num(jnp.where(left > whole * (1 - 1e-4), by_density, mass))


def _keep_mean(cdf: Curve, density: Curve, line: Window, mass: jax.Array) -> jax.Array:
    """Shift mass off the densest node, to undo the drift that rounding to the nodes causes.

    A one-sided density may pile up at its edge, as small increments of wear do, and they would
    all round to nothing. Around that node the mean comes from the distribution function. Beyond,
    Euler and Maclaurin's first term gives it. Next to a bound, the shift may leave a negative mass.
    """
    nodes, peak = np.arange(len(mass)), jnp.argmax(jnp.where(line.solid, mass / line.weights, 0.0))
    before = jnp.where(line.solid & (nodes < peak), nodes, -1).max()
    after = jnp.where(line.solid & (nodes > peak), nodes, len(mass)).min()
    free = jnp.stack([before >= 0, line.solid[peak], after < len(mass)])
    near = jnp.where(free, jnp.stack([before, peak, after]), peak)
    places, widths = line.places[near], line.weights[near] * free
    ends = places + np.array([[-0.5], [0.5]], mass.dtype) * widths
    inner = cdf(places + _offsets(mass.dtype)[:, None] * widths).mean(0)
    lost = (widths * (cdf(ends).mean(0) - inner)).sum()
    beyond = widths[::2] ** 2 * density(jnp.stack([ends[0, 0], ends[1, 2]])) / 12
    lost += beyond[0] - beyond[1]
    neighbour = jnp.where(((lost > 0) & free[2]) | ~free[0], near[2], near[0])
    usable = free[1] & (line.places[neighbour] != places[1]) & jnp.isfinite(lost)
    gap = jnp.where(usable, line.places[neighbour] - places[1], 1.0)
    moved = jnp.where(usable, lost, 0.0) / gap
    return mass + jnp.where(nodes == neighbour, moved, 0.0) - jnp.where(nodes == peak, moved, 0.0)


def _offsets(dtype: np.dtype) -> np.ndarray:
    return ((np.arange(SUBSAMPLES) + 0.5) / SUBSAMPLES - 0.5).astype(dtype)


def factors(noise: Noise, lines: Sequence[Window], cells: bool) -> list[jax.Array]:
    """One source's row: a factor for each axis, or one for all if its components depend."""
    if is_elementwise(noise):
        return [_factor(noise, axis, line, cells) for axis, line in enumerate(lines)]
    logs = log_density(noise, mesh([line.places for line in lines]))
    weights = mesh([line.weights for line in lines]).prod(-1)
    mass = weights * jnp.exp(jnp.where(jnp.isnan(logs), -jnp.inf, logs))
    outer = mesh([line.side != 0 for line in lines]).any(-1)
    toward = mesh(list(map(_beyond, centre(noise), lines))).any(-1)
    return [_close(mass, outer, toward)]


def outer_product(left: jax.Array, right: jax.Array) -> jax.Array:
    """Every product along the last axes, as one flat axis."""
    return (left[..., :, None] * right[..., None, :]).reshape(*left.shape[:-1], -1)


def masses(noise: Noise, target: Sequence[Nodes], cells: bool) -> jax.Array:
    """The mass that a distribution gives each node."""
    return reduce(outer_product, factors(noise, [window(nodes) for nodes in target], cells))
