"""How fine a grid the noise needs: one measure for choosing the nodes and for checking them.

A step integrates the product of the prior, the likelihood and the transition over the state.
Its sharpness along an axis is 1 / sd² of that product, and the sharpness of factors adds up.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxfd.continuous import noise as shapes
from jaxfd.continuous.noise import Noise, centre, humps, log_density, spread, typical
from jaxfd.continuous.readings import parts
from jaxfd.continuous.system import Plant

NOT_GAUSSIAN = 1.6**2
"""A smooth density with heavier tails needs this much more than its curvature says."""

GUARD_FLOOR = 1e-6
"""A guard's shape does not matter where it is smaller than this."""


def _slopes(function: Callable, x: jax.Array) -> list[Any]:
    directions = np.eye(x.size, dtype=x.dtype).reshape(x.size, *x.shape)
    return [jax.jvp(function, (x,), (direction,))[1] for direction in directions]


def _curvature(function: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
    """Minus the second derivative along each axis, where it is positive."""
    bends = [_slopes(lambda x, i=i: _slopes(function, x)[i], x)[i] for i in range(x.size)]
    return jnp.maximum(jnp.nan_to_num(-jnp.stack(bends), posinf=0.0), 0)


def _most(measure: Callable[[jax.Array], jax.Array], noise: Noise, offsets: Sequence) -> jax.Array:
    """The greatest curvature over some values around each of the noise's humps."""
    middles, widths = humps(noise)
    widths = jnp.maximum(widths, 0.5) if noise.is_discrete else widths  # to reach a rare outcome
    values = jnp.concatenate([middles + offset * widths for offset in offsets])
    values = jnp.round(values) if noise.is_discrete else values
    return jax.vmap(measure)(values).max(0) * (1 if shapes.is_gaussian(noise) else NOT_GAUSSIAN)


def value_sharpness(noise: Noise, offsets: Sequence[float]) -> jax.Array:
    """The sharpness of a density in its own value."""
    if shapes.is_regular(noise):
        return _most(lambda y: _curvature(lambda v: log_density(noise, v).sum(), y), noise, offsets)
    width = jnp.ravel(humps(noise)[1].min(0))
    return jnp.where(width > 0, width**-2.0, 0.0)


def _state_sharpness(model: Callable, x: jax.Array, offsets: Sequence[float]) -> jax.Array:
    """The sharpness of a density in the state that it depends on."""
    noise = model(x)
    if shapes.is_regular_in_parameters(noise):
        return _most(
            lambda y: _curvature(lambda x: log_density(model(x), y).sum(), x), noise, offsets
        )
    # An edge moves with the centre and with the width.
    speeds = [jnp.abs(slope).sum(0) for slope in _slopes(lambda x: humps(model(x)), x)]
    return jnp.stack(
        [jnp.nan_to_num((s / humps(noise)[1]) ** 2, posinf=0).max(0).sum() for s in speeds]
    )


def _guard_sharpness(guards: Callable, x: jax.Array) -> jax.Array:
    """By the curvature of their logs, which sees a rare guard as sharply as a common one."""
    return NOT_GAUSSIAN * _curvature(lambda x: jnp.log(guards(x) + GUARD_FLOOR), x).max(1)


def _is_valid(noise: Noise) -> jax.Array:
    return jnp.isfinite(centre(noise)).all() & ~jnp.isnan(log_density(noise, typical(noise))).any()


def sharpness(
    plant: Plant, x: jax.Array, u: Any, offsets: Sequence[float] = (0.0,)
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The sharpness at one state, without a reading and with one, and if each mode is valid there.

    Args:
        plant: the model.
        x: the state.
        u: the input.
        offsets: the values of the noise to try, in widths from its centre.
    """
    x, u = jax.lax.stop_gradient((x, u))
    own, moving, seeing, valid = [], [], [], {}
    for transition in plant.transitions:
        noise = transition(x, u)
        own.append(value_sharpness(noise, offsets))
        moving.append(_state_sharpness(lambda x, f=transition: f(x, u), x, offsets))
        valid[transition] = _is_valid(noise)
    for observation in plant.observations:
        sensors = parts(observation(x, u))
        models = [lambda x, h=observation, i=i: parts(h(x, u))[i] for i in range(len(sensors))]
        seeing.append(sum(_state_sharpness(model, x, offsets) for model in models))
        valid[observation] = jnp.stack(list(map(_is_valid, sensors))).all()

    blind = _largest(own) + _largest(moving)
    if plant.mode_names:
        blind += _guard_sharpness(lambda x: plant.guards(x, u), x)
    guards, after_fault = plant.guards(x, u), valid.get(plant.after_fault, True)  # type: ignore[arg-type]
    modes = [jnp.asarray(after_fault)] * len(plant.mode_probabilities)
    for guard, branch in zip(guards, plant.branches, strict=True):
        usable = (guard == 0) | (valid[branch.transition] & valid[branch.observation])
        modes[branch.source] &= usable & ~jnp.isnan(guard)
    return jax.lax.stop_gradient((blind, blind + _largest(seeing), jnp.stack(modes)))


def _largest(values: Sequence[Any]) -> jax.Array:
    return jnp.stack(values).max(0)


def bulk(noise: Noise, floor: float) -> tuple[jax.Array, jax.Array]:
    """Where each component's density falls to `floor` times its peak, below and above."""
    middle, width = centre(noise), spread(noise)
    drop = -math.log(floor)
    if shapes.is_gaussian(noise) or isinstance(shapes.bare(noise), shapes.dist.Delta):
        reach = math.sqrt(2 * drop) * jax.lax.stop_gradient(width)
        return jnp.ravel(middle - reach), jnp.ravel(middle + reach)
    if not shapes.is_elementwise(noise):
        return jnp.full(middle.size, -jnp.inf), jnp.full(middle.size, jnp.inf)

    middle, width = jax.lax.stop_gradient(humps(noise))
    steps = np.concatenate([np.arange(0, 8, 0.25), np.geomspace(8, 2**12, 37), [np.inf]])
    steps = steps.reshape(-1, *[1] * middle.ndim).astype(middle.dtype)
    logs = [log_density(noise, middle + side * steps[:-1] * width) for side in (-1, 1)]
    least = jnp.maximum(*logs).max((0, 1)) - drop
    below, above = (jnp.where(side > least, steps[1:], 0).max(0) * width for side in logs)
    low, high = shapes.ends(noise)
    low, high = (
        jnp.maximum((middle - below).min(0), low),
        jnp.minimum((middle + above).max(0), high),
    )
    return jnp.ravel(low), jnp.ravel(high)
