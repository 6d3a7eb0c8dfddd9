"""Finding where a function jumps, bends or changes too fast for a panel, from its values alone.

Each panel is scanned far more finely than its nodes lie. On a smooth function the fourth
differences of that scan all but vanish, and at a jump they are as large as the jump.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxfd.continuous.grid.nodes import Axis
from jaxfd.continuous.outline import Outline
from jaxfd.core.arrays import evaluated

Profile = Callable[[jax.Array], Outline]
"""What a model is like at each place on a line."""

ROUGH = 0.01
"""The fourth difference, in the outline's own scales, from which a place counts as rough."""

FAINT = 1e-4
"""That from which a place gets an edge, if one is to spare. A kink shows only faintly."""

SCAN = 6
"""The places that are scanned for each node."""

ZOOMS, ZOOM_SCAN = 8, 64
"""How often a rough stretch is scanned again, and at how many places, to close in on it."""


def _scan(
    profile: Profile, low: jax.Array, high: jax.Array, count: int
) -> tuple[jax.Array, jax.Array]:
    """Places that crowd at the ends, as nodes do, and the roughness of each five in a row."""
    angles = np.linspace(0, np.pi, count)
    places = low + (high - low) * ((1 - np.cos(angles)) / 2).astype(low.dtype)
    values, scales = evaluated(profile, places)
    values = jnp.nan_to_num(values, posinf=0.0, neginf=0.0)
    steps = jnp.diff(values, axis=0)

    def least(array: jax.Array) -> jax.Array:
        return jnp.stack([array[i : count - 4 + i] for i in range(len(array) - count + 5)]).min(0)

    # Rounding, of a value and of its place, is no roughness.
    gaps = jnp.maximum(jnp.diff(places), np.finfo(low.dtype).tiny)[:, None]
    size = jnp.abs(values[2:-2]) + jnp.abs(places[2:-2, None]) * least(jnp.abs(steps) / gaps)
    excess = jnp.abs(jnp.diff(steps, 3, axis=0)) - 32 * np.finfo(low.dtype).eps * size
    scale = jnp.maximum(jnp.nan_to_num(-least(-scales), nan=1.0), 1e-6 * jnp.abs(values[2:-2]))
    rough = jnp.where(excess > 0, jnp.minimum(excess / scale, 1e6), 0.0).max(-1, initial=0.0)
    return places, rough * np.sin(angles[2:-2]).astype(low.dtype)


def _insides(edges: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Each panel without its very ends, where a known jump lies, and whether any of it is left."""
    edges = jax.lax.stop_gradient(edges)
    inset = 8 * np.finfo(edges.dtype).eps * jnp.abs(edges).max() + 2e-7 * (edges[-1] - edges[0])
    return edges[:-1] + inset, edges[1:] - inset, jnp.diff(edges) > 8 * inset


def _by_panel(profile: Profile, axis: Axis, edges: jax.Array) -> jax.Array:
    """The roughness along each panel, of shape (panels, places)."""
    lows, highs, wide = _insides(edges)
    count = max(SCAN * axis.rule.order, 16 if axis.cells else 40)
    rough = jax.vmap(lambda low, high: _scan(profile, low, high, count)[1])(lows, highs)
    return jnp.where(wide[:, None], rough, 0.0)


def roughness(profile: Profile, axis: Axis, edges: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The roughness near each node, and the number of rough places."""
    rough = _by_panel(profile, axis, edges)
    rough = jnp.where(rough > ROUGH, rough, 0.0)
    marked = _widened(rough) > 0
    count = marked[:, 0].sum() + (marked[:, 1:] & ~marked[:, :-1]).sum()
    places, orders = rough.shape[1], axis.orders[axis.panels]
    rank = np.arange(len(orders)) - np.searchsorted(axis.panels, axis.panels)
    offsets = np.arange(-(-places // orders.min()) + 1) / places
    near = (rank / orders)[:, None] + np.minimum(offsets, 1 / orders[:, None])
    index = np.minimum((near * places).astype(int), places - 1)
    return jnp.pad(rough[axis.panels[:, None], index].max(-1), 1), count


def _widened(rough: jax.Array) -> jax.Array:
    """The most of each and its neighbours, which closes the gap where a difference changes sign."""
    padded = jnp.pad(rough, [(0, 0)] * (rough.ndim - 1) + [(1, 1)])
    return jnp.maximum(jnp.maximum(padded[..., :-2], padded[..., 2:]), rough)


def rough_places(profile: Profile, axis: Axis, edges: jax.Array, count: int) -> jax.Array:
    """`count` more edges, each in the panel that is then the roughest, or at the upper bound."""
    edges = jax.lax.stop_gradient(edges)

    def add(index: jax.Array, found: jax.Array) -> jax.Array:
        every = jnp.sort(jnp.concatenate([edges, found]))
        worst = _by_panel(profile, axis, every).max(-1)
        low, high = (ends[jnp.argmax(worst)] for ends in _insides(every)[:2])
        place = _split(profile, low, high)
        return found.at[index].set(jnp.where(worst.max() > FAINT, place, edges[-1]))

    return jax.lax.fori_loop(0, count, add, jnp.full(count, edges[-1]))


def _split(profile: Profile, low: jax.Array, high: jax.Array) -> jax.Array:
    """Where to split a panel: at a jump or a kink, or else beside its steep stretch."""

    def zoom(_: int, stretch: jax.Array) -> jax.Array:
        places, rough = _scan(profile, stretch[0], stretch[1], ZOOM_SCAN)
        index, peak = np.arange(len(rough)), jnp.argmax(rough)
        quiet = _widened(rough) < 0.01 * rough[peak]
        first = jnp.where(quiet & (index < peak), index + 2, 0).max()
        last = jnp.where(quiet & (index > peak), index + 2, ZOOM_SCAN - 1).min()
        return jnp.where(rough[peak] > FAINT / 10, places[jnp.stack([first, last])], stretch)

    left, right = jax.lax.fori_loop(0, ZOOMS, zoom, jnp.stack([low, high]))
    share = (right - left) / (high - low)
    beside = jnp.where(left - low > high - right, left, right)
    return jnp.where((share < 0.005) | (share > 0.5), (left + right) / 2, beside)
