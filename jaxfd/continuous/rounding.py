"""How much a model loses to the width of its floats, at one state and input."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxfd.continuous.monitored import MonitoredPlant
from jaxfd.continuous.outline import Outline, join, narrowest, outline, outline_of_chances
from jaxfd.continuous.readings import parts
from jaxfd.core.arrays import evaluated
from jaxfd.core.types import Inputs, PyTree, Scalar

MOST_ROUNDING = 5e-3
"""Past this `rounding`, a filter or a simulation goes over to float64, or else fails."""

LARGE_SIGNAL = 4096.0
"""A smaller signal that hardly changes with the state has reached a limit, and not its rounding."""

_NUDGE = 16


def rounding(model: MonitoredPlant, x: jax.Array, u: Inputs, spread: Scalar = 0.0) -> jax.Array:
    """The most that one rounding moves a noise or a limit, in standard deviations, up to 1.

    Args:
        model: the plant and its requirements.
        x, u: a state and an input.
        spread: the scale of a state variable that moves without noise, if it is more than 1.
    """
    x, u = jax.lax.stop_gradient((x, u))
    eps = np.finfo(x.dtype).eps
    widths = jnp.concatenate([narrowest(move(x, u)) for move in model.plant.transitions])
    width = jnp.where(widths > 0, widths, np.inf).min(0)
    width = jnp.where(width < np.inf, width, jnp.maximum(spread, 1.0))

    # Two small steps, of which a comparison with `==` changes only one. And one step each way in
    # the numbers that are too large to be whole, such as a Unix time.
    steps = _NUDGE * np.array([0, 1, 2, 0, 0]), np.array([0, 0, 0, 1, -1])
    values, scales = evaluated(lambda *step: _behaviour(model, *_nudged((x, u), *step)), *steps)
    smooth = jnp.abs(jnp.diff(values[:3], axis=0)).min(0) / (2 * _NUDGE)
    sudden = jnp.abs(values[3:] - values[0]).max(0) / 2
    moved = jnp.maximum(jnp.maximum(smooth, sudden), eps * jnp.abs(values[0]))
    losses = [
        eps * jnp.abs(x) / width,
        jnp.where(scales[0] > 0, moved / scales[0], 0.0),
        _of_signals(model, x, u, width),
    ]
    worst = jnp.nan_to_num(jnp.concatenate([jnp.ravel(loss) for loss in losses])).max()
    return jax.lax.stop_gradient(jnp.minimum(worst, 1.0))


def _nudged(tree: PyTree, small: jax.Array, large: jax.Array) -> PyTree:
    """Every float moved by a few of its roundings, each by another amount so that none cancel."""
    leaves, structure = jax.tree.flatten(tree)
    moved, count = [], 0
    for leaf in map(jnp.asarray, leaves):
        if leaf.dtype.kind == "f":
            eps, index = np.finfo(leaf.dtype).eps, count + np.arange(leaf.size).reshape(leaf.shape)
            pattern = ((-1) ** index * (1 + index * 0.618 % 1)).astype(leaf.dtype)
            ulps = jnp.where(eps * jnp.abs(leaf) > 1, small + large, small).astype(leaf.dtype)
            leaf, count = leaf + leaf * eps * pattern * ulps, count + leaf.size
        moved.append(leaf)
    return jax.tree.unflatten(structure, moved)


def _behaviour(model: MonitoredPlant, x: jax.Array, u: Inputs) -> Outline:
    plant = model.plant
    noises = [
        part for each in (*plant.transitions, *plant.observations) for part in parts(each(x, u))
    ]
    found = [outline(noise, heavy=False) for noise in noises]
    found.append(outline_of_chances(plant.guards(x, u)))
    for monitor in (block.monitor for block in model.blocks if block.monitor):
        found.append(Outline(monitor.truth(plant.signals_at(x, u)).astype(x.dtype), jnp.ones(())))
    return join(found)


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
    return jnp.where((size > LARGE_SIGNAL) & (slope > 0), np.finfo(x.dtype).eps * size / slope, 0.0)
