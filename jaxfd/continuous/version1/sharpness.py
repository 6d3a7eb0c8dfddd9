"""How fine a grid version 1 took the noise to need: by the curvature of its log density."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from jaxfd.continuous.readings import parts
from jaxfd.continuous.system import Observation, Plant, Transition
from jaxfd.continuous.version1 import noise as shapes
from jaxfd.continuous.version1.noise import Noise, centre, humps, log_density, spread, typical
from jaxfd.core.arrays import total
from jaxfd.core.types import Inputs

NOT_GAUSSIAN = 1.6**2
"""A regular density with heavier tails needs this much more than its curvature says."""

OFFSETS = (-2.0, -1.0, -0.5, 0.0, 0.5, 1.0, 2.0)
"""The values of a noise to try, in widths from its centre."""

GUARD_FLOOR = 1e-6
"""A guard's shape does not matter where it is smaller than this."""


def _slopes(function: Callable[[jax.Array], jax.Array], x: jax.Array) -> list[jax.Array]:
    directions = np.eye(x.size, dtype=x.dtype).reshape(x.size, *x.shape)
    return [jax.jvp(function, (x,), (direction,))[1] for direction in directions]


def _curvature(function: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
    """Minus the second derivative along each axis, where it is positive."""

    def bend(axis: int) -> jax.Array:
        return _slopes(lambda x: _slopes(function, x)[axis], x)[axis]

    bends = list(map(bend, range(x.size)))
    return jnp.maximum(jnp.nan_to_num(-jnp.stack(bends), posinf=0.0), 0)


def _most(measure: Callable[[jax.Array], jax.Array], noise: Noise) -> jax.Array:
    """The greatest curvature over some values around each of the noise's humps."""
    middles, widths = humps(noise)
    widths = jnp.maximum(widths, 0.5) if noise.is_discrete else widths  # to reach a rare outcome
    values = jnp.concatenate([middles + offset * widths for offset in OFFSETS])
    values = jnp.round(values) if noise.is_discrete else values
    return jax.vmap(measure)(values).max(0) * (1 if shapes.is_gaussian(noise) else NOT_GAUSSIAN)


def value_sharpness(noise: Noise) -> jax.Array:
    """The sharpness of a density in its own value."""
    if shapes.is_regular(noise):
        return _most(lambda y: _curvature(lambda v: log_density(noise, v).sum(), y), noise)
    width = jnp.ravel(humps(noise)[1].min(0))
    return jnp.where(width > 0, width**-2.0, 0.0)


def _state_sharpness(model: Callable[[jax.Array], Noise], x: jax.Array) -> jax.Array:
    """The sharpness of a density in the state that it depends on."""
    noise = model(x)
    if shapes.is_regular_in_parameters(noise):
        return _most(lambda y: _curvature(lambda x: log_density(model(x), y).sum(), x), noise)
    # An edge moves with the centre and with the width.
    speeds = [jnp.abs(slope).sum(0) for slope in _slopes(lambda x: humps(model(x)), x)]
    return jnp.stack(
        [jnp.nan_to_num((s / humps(noise)[1]) ** 2, posinf=0).max(0).sum() for s in speeds]
    )


def _guard_sharpness(guards: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
    """By the curvature of their logs, which sees a rare guard as sharply as a common one."""
    return NOT_GAUSSIAN * _curvature(lambda x: jnp.log(guards(x) + GUARD_FLOOR), x).max(1)


def _is_valid(noise: Noise) -> jax.Array:
    return jnp.isfinite(centre(noise)).all() & ~jnp.isnan(log_density(noise, typical(noise))).any()


def sharpness(plant: Plant, x: jax.Array, u: Inputs) -> tuple[jax.Array, jax.Array]:
    """The sharpness at one state, and whether each mode is valid there."""
    x, u = jax.lax.stop_gradient((x, u))
    own, moving, seeing, moves_valid, sensors_valid = [], [], [], [], []
    for transition in plant.transitions:
        noise = transition(x, u)
        own.append(value_sharpness(noise))
        moving.append(_state_sharpness(partial(_at_input, transition, u), x))
        moves_valid.append(_is_valid(noise))
    for observation in plant.observations:
        sensors = parts(observation(x, u))
        models = [partial(_sensor, observation, i, u) for i in range(len(sensors))]
        seeing.append(total(_state_sharpness(model, x) for model in models))
        sensors_valid.append(jnp.stack(list(map(_is_valid, sensors))).all())

    blind = _largest(own) + _largest(moving)
    if plant.mode_names:
        blind += _guard_sharpness(lambda x: plant.guards(x, u), x)
    after_fault = moves_valid[-1] if plant.after_fault else jnp.array(True)
    modes = [after_fault] * len(plant.mode_probabilities)
    for guard, branch in zip(plant.guards(x, u), plant.branches, strict=True):
        usable = (guard == 0) | (moves_valid[branch.transition] & sensors_valid[branch.observation])
        modes[branch.source] &= usable & ~jnp.isnan(guard)
    return jax.lax.stop_gradient((blind + _largest(seeing), jnp.stack(modes)))


def _at_input(transition: Transition, u: Inputs, x: jax.Array) -> Noise:
    return transition(x, u)


def _sensor(observation: Observation, index: int, u: Inputs, x: jax.Array) -> Noise:
    return parts(observation(x, u))[index]


def _largest(values: Sequence[jax.Array]) -> jax.Array:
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
