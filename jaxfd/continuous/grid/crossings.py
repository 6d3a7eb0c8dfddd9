"""Where the switches that move cross a line, found anew at each step."""

import itertools
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from jaxfd.continuous.grid.switches import Sides
from jaxfd.core.arrays import default_float, evaluated
from jaxfd.core.types import Array

Margins = Callable[[jax.Array], jax.Array]


def crossings(
    along: Callable[[jax.Array], Sides], even: Array, hints: jax.Array, most: int, follow: bool
) -> tuple[jax.Array, jax.Array]:
    """The places on a line where a label changes, and how many there are.

    Args:
        along: the labels and margins at one place.
        even: the evenly spaced places to look at first. The last fills the results left over.
        hints: more places to look at, which may lie in a narrow band.
        most: how many places to return.
        follow: whether they are to follow their margins under `grad`.
    """
    labels_at = partial(evaluated, lambda place: along(place)[0])
    even, rows = even.astype(default_float()), np.arange(most)

    def search(found: jax.Array, _: None) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
        places = _merge(even, jnp.concatenate([found, hints]))
        labels = labels_at(places)
        changes = labels[1:] != labels[:-1]
        gap, switch = _first(changes, most)

        def halve(_: int, bracket: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            middle = sum(bracket) / 2
            same = labels_at(middle)[rows, switch] == labels[gap, switch]
            return jnp.where(same, middle, bracket[0]), jnp.where(same, bracket[1], middle)

        digits = np.finfo(even.dtype).nmant
        left, _right = jax.lax.fori_loop(0, digits, halve, (places[gap], places[gap + 1]))
        count = changes.sum()
        return jnp.where(rows < count, left, even[-1]), (switch, count)

    # The second pass also looks at what the first found: a narrow band lies around its kink.
    found, (switches, counts) = jax.lax.scan(search, jnp.full(most, even[-1]), length=2)
    found = jax.lax.stop_gradient(found)
    if follow:
        moved = jax.vmap(lambda *at: following(lambda t: along(t)[1], *at))(found, switches[-1])
        found = jnp.where(rows < counts[-1], moved, found)
    return found, counts[-1]


def _first(changes: jax.Array, most: int) -> tuple[jax.Array, jax.Array]:
    """The indices of the first true entries. Under `vmap`, `nonzero` would scatter them all."""
    flat, index = changes.ravel(), np.arange(changes.size, dtype=np.int32)

    def after(last: jax.Array, _: None) -> tuple[jax.Array, jax.Array]:
        return (found := jnp.where(flat & (index > last), index, changes.size).min()), found

    found = jax.lax.scan(after, jnp.int32(-1), length=most)[1]
    return jnp.divmod(jnp.minimum(found, changes.size - 1), changes.shape[1])


def following(margins: Margins, place: jax.Array, which: jax.Array) -> jax.Array:
    """The same place, with the derivative of the zero that one of the margins has there."""
    margin, slope = jax.jvp(lambda t: margins(t)[which], (place,), (jnp.ones_like(place),))
    slope = jax.lax.stop_gradient(slope)
    usable = jnp.isfinite(margin) & (jnp.abs(slope) > 0)
    change = margin - jax.lax.stop_gradient(margin)
    return place - jnp.where(usable, change / jnp.where(usable, slope, 1), 0)


def _merge(even: Array, found: jax.Array) -> jax.Array:
    """Evenly spaced places, with the nearest inner ones moved onto those found."""
    nearest = jnp.round((found - even[0]) / (even[-1] - even[0]) * (len(even) - 1)).astype(int)
    inner = (nearest > 0) & (nearest < len(even) - 1)
    return jnp.asarray(even).at[jnp.where(inner, nearest, len(even))].set(found, mode="drop")


def islands(margins: Margins, middle: Array, lengths: np.ndarray) -> jax.Array:
    """For each margin, the state where it is furthest from its usual side, as (margins, axes).

    If it changes sides only in a tiny region, as for a keep-out disc, this lies in that region.

    Args:
        margins: a function of a flat state.
        middle, lengths: the box to look in, which may have no length on some axes.
    """
    side = np.linspace(-1, 1, (65, 17, 9)[np.count_nonzero(lengths) - 1])
    lattice = np.array([*itertools.product(*[side if length else [0] for length in lengths])])
    lattice, middle = (lattice * lengths / 2).astype(default_float()), jnp.asarray(middle)
    corners = middle + lattice[0], middle + lattice[-1]

    def values(states: jax.Array) -> jax.Array:
        return evaluated(margins, states)

    first = values(middle + lattice)
    usual = jnp.where((first > 0).sum(0) > (first < 0).sum(0), 1.0, -1.0)

    def deepest(which: jax.Array) -> jax.Array:
        def closer(level: jax.Array, best: jax.Array) -> jax.Array:
            states = jnp.clip(
                best + lattice * (3 / len(side)) ** level.astype(middle.dtype), *corners
            )
            depths = jnp.nan_to_num(usual[which] * values(states)[:, which], nan=np.inf)
            return states[jnp.argmin(depths)]

        return jax.lax.fori_loop(0, 9, closer, middle)

    return jax.vmap(deepest)(jnp.arange(len(usual)))
