"""How much a model loses to the width of its floats, at one state and input."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from jaxfd.continuous.dependence import compares_input
from jaxfd.continuous.monitored import MonitoredPlant, behaviour, conditions, noises
from jaxfd.continuous.noise import is_counted, sources
from jaxfd.continuous.outline import (
    Outline,
    centre,
    join,
    narrowest,
    outline,
    outline_of_chances,
    spread,
)
from jaxfd.continuous.readings import parts
from jaxfd.core.arrays import evaluated
from jaxfd.core.types import Array, Inputs, PyTree, Scalar

MOST_ROUNDING = 5e-3
"""Past this `rounding`, a filter or a simulation goes over to float64, or else fails."""

LARGE = 4096.0
"""The size of a signal or an input from which its rounding is looked at."""

_NUDGE = 16


def rounding(model: MonitoredPlant, x: jax.Array, u: Inputs, reach: Scalar = 0.0) -> jax.Array:
    """The most that one rounding moves a noise or a limit, in standard deviations, up to 1.

    Args:
        model: the plant and its requirements.
        x, u: a state and an input.
        reach: the scale of a state variable that moves without noise, if it is more than 1.
    """
    x, u = jax.lax.stop_gradient((x, u))
    eps = np.finfo(x.dtype).eps
    widths = jnp.concatenate([narrowest(move(x, u)) for move in model.plant.transitions])
    width = jnp.where(widths > 0, widths, np.inf).min(0)
    width = jnp.where(width < np.inf, width, jnp.maximum(reach, 1.0))

    # Two small steps, of which a comparison with `==` changes only one.
    steps = _NUDGE * np.arange(3)
    values, scales = evaluated(lambda step: _behaviour(model, *_nudged((x, u), step)), steps)
    moved = jnp.abs(jnp.diff(values, axis=0)).min(0) / (2 * _NUDGE)
    moved = jnp.maximum(moved, eps * jnp.abs(values[0]))
    losses = [
        eps * jnp.abs(x) / width,
        jnp.where(scales[0] > 0, moved / scales[0], 0.0),
        rounding_of_signals(model, x, u, width),
        *(eps * terms for terms in _cancelling(model, x, u)),
    ]
    return _worst(losses, x.dtype)


def rounding_of_signals(
    model: MonitoredPlant, x: jax.Array, u: Inputs, width: jax.Array
) -> jax.Array:
    """The part of it that lies in what is compared, for a state that is known to some `width`."""
    x, u, width = jax.lax.stop_gradient((x, u, width))
    losses = [_of_signals(model, x, u, width.reshape(-1, *x.shape)[0])]
    if compares_input(model.program(_all_that_is_read)):  # such as a Unix time, to the second
        losses += [np.finfo(x.dtype).eps * jnp.abs(leaf * 1.0) > 2 for leaf in jax.tree.leaves(u)]
    return _worst(losses, x.dtype)


def _worst(losses: list[jax.Array], dtype: np.dtype) -> jax.Array:
    worst = jnp.nan_to_num(jnp.concatenate([jnp.ravel(a) for a in losses], dtype=dtype))
    return jax.lax.stop_gradient(jnp.minimum(worst.max(initial=0.0), 1.0))


def outgrows_float32(inputs: Inputs) -> bool:
    """Whether known inputs are large and would be rounded, or are too large to stay whole."""
    for leaf in jax.tree.leaves(inputs):
        if leaf.dtype != bool and (most := np.abs(leaf).max(initial=0)) > LARGE:
            large = leaf[np.abs(leaf) > LARGE]
            if most >= 2**24 or (large.astype(np.float32) != large).any():
                return True
    return False


def _nudged(tree: PyTree, ulps: Array) -> PyTree:
    """Every float moved by a few of its roundings, each by another amount so that none cancel."""
    leaves, structure = jax.tree.flatten(tree)
    moved, count = [], 0
    for leaf in map(jnp.asarray, leaves):
        if leaf.dtype.kind == "f":
            eps, index = np.finfo(leaf.dtype).eps, count + np.arange(leaf.size).reshape(leaf.shape)
            pattern = ((-1) ** index * (1 + index * 0.618 % 1)).astype(leaf.dtype)
            leaf, count = leaf + leaf * eps * pattern * ulps.astype(leaf.dtype), count + leaf.size
        moved.append(leaf)
    return jax.tree.unflatten(structure, moved)


def _behaviour(model: MonitoredPlant, x: jax.Array, u: Inputs) -> Outline:
    plant = model.plant
    found = [outline(part, heavy=False) for noise in noises(model, x, u) for part in parts(noise)]
    found.append(outline_of_chances(plant.guards(x, u)))
    return join(found)


def _all_that_is_read(model: MonitoredPlant, x: jax.Array, u: Inputs) -> PyTree:
    return behaviour(model, x, u), conditions(model, x, u) if model.watching else ()


def _cancelling(model: MonitoredPlant, x: jax.Array, u: Inputs) -> Iterator[jax.Array]:
    """The size of the terms that cancel in a log density, such as k log(k) for a count of k."""
    for source in (
        each for noise in noises(model, x, u) for p in parts(noise) for each in sources(p)
    ):
        if is_counted(source) or isinstance(source, dist.Gamma | dist.Beta):
            yield 1.5 * centre(source) ** 2 / (spread(source) ** 2 + is_counted(source))


def _of_signals(model: MonitoredPlant, x: jax.Array, u: Inputs, width: jax.Array) -> jax.Array:
    """A large signal's rounding, over how far the state's noise moves it."""
    names = sorted({name for b in model.blocks if b.monitor for name in b.monitor.signals})
    if not names:
        return jnp.zeros(0)

    def signals(reach: jax.Array) -> jax.Array:
        found = model.plant.signals_at(x + reach * width, u)
        return jnp.concatenate([jnp.ravel(found[name]).astype(x.dtype) for name in names])

    reaches = np.array([0, 1, 64, 4096], x.dtype)
    values = evaluated(signals, reaches)
    slopes = jnp.abs(values[1:] - values[0]) / reaches[1:, None]
    slope = jnp.take_along_axis(slopes, jnp.argmax(slopes > 0, 0)[None], 0)[0]
    size = jnp.abs(values[0])
    return jnp.where((size > LARGE) & (slope > 0), np.finfo(x.dtype).eps * size / slope, 0.0)
