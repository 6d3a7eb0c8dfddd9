"""How fine a grid the noise needs: one measure for choosing the nodes and for checking them.

A step integrates the product of the prior, the likelihood and the transition over the state.
Its sharpness along an axis is 1 / sd² of that product, and the sharpness of factors adds up.
It is taken from the model's values at nearby states, so the model needs no derivative.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxfd.continuous.densities import ends, log_density
from jaxfd.continuous.noise import (
    Noise,
    drawn,
    has_density,
    is_elementwise,
    is_gaussian,
    is_smooth,
    sources,
)
from jaxfd.continuous.outline import (
    HEAVY,
    Outline,
    centre,
    humps,
    narrowest,
    outline,
    outline_of_chances,
    spread,
    typical,
)
from jaxfd.continuous.readings import parts
from jaxfd.continuous.system import Plant
from jaxfd.core.arrays import evaluated, total
from jaxfd.core.types import Inputs


class PlantOutline(NamedTuple):
    """The outlines of each transition, of each observation's sensors, and of the guards."""

    moves: list[Outline]
    sensors: list[list[Outline]]
    guards: Outline

    @property
    def each(self) -> list[Outline]:
        """All of them."""
        return [*self.moves, *(part for own in self.sensors for part in own), self.guards]


@jax.jit  # so that it is traced once for its several uses
def plant_outline(plant: Plant, x: jax.Array, u: Inputs) -> PlantOutline:
    """What a plant does at one state and input."""
    moves = [transition(x, u) for transition in plant.transitions]
    sensors = [parts(observation(x, u)) for observation in plant.observations]
    return PlantOutline(
        [outline(move, is_smooth(move) and _is_heavy(move)) for move in moves],
        [[outline(part, _is_heavy(part)) for part in own] for own in sensors],
        outline_of_chances(plant.guards(x, u)[:, None]),
    )


def _is_heavy(noise: Noise) -> bool:
    return not all(map(is_gaussian, sources(noise)))


def value_sharpness(noise: Noise) -> jax.Array:
    """The sharpness of a density in its own value, for each hump and axis."""
    widths = narrowest(drawn(noise))
    widths = widths.reshape(len(widths), -1) / HEAVY ** (is_smooth(noise) and _is_heavy(noise))
    return jnp.where(widths > 0, widths**-2.0, 0.0)


def sharpness(
    plant: Plant, x: jax.Array, u: Inputs, steps: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The sharpness on each axis at one state, without a reading and with one.

    Args:
        plant: the model.
        x: the state, flat.
        u: the input.
        steps: how far to look to each side, on each axis. A jump on one side alone does not count.
    """
    x, u, steps = jax.lax.stop_gradient((x, u, steps))
    steps = jnp.maximum(steps, 64 * np.finfo(x.dtype).eps * jnp.abs(x))
    around = jnp.concatenate([x[None], x + jnp.diag(steps), x - jnp.diag(steps)])
    found = evaluated(lambda x: plant_outline(plant, x.reshape(plant.state_shape), u), around)

    def of(each: Outline) -> jax.Array:
        changes = jnp.abs(each.values[1:] - each.values[0]).reshape(
            2, len(x), *each.values.shape[1:]
        )
        speeds = jnp.fmin(*changes) / each.scales[0] / steps[:, None, None]
        return jnp.nan_to_num(speeds**2, posinf=1e30).sum(-1).max(-1)

    own = [
        value_sharpness(move(x.reshape(plant.state_shape), u)).max(0) for move in plant.transitions
    ]
    blind = _largest(own) + _largest(list(map(of, found.moves))) + of(found.guards)
    seeing = _largest([total(map(of, sensors)) for sensors in found.sensors])
    return jax.lax.stop_gradient((blind, blind + seeing))


def _largest(values: Sequence[jax.Array]) -> jax.Array:
    return jnp.stack(values).max(0)


def valid_modes(plant: Plant, x: jax.Array, u: Inputs) -> jax.Array:
    """For each mode, whether all that it can do at this state is a distribution."""
    moves = [_is_valid(transition(x, u)) for transition in plant.transitions]
    sensors = [jnp.stack([*map(_is_valid, parts(h(x, u)))]).all() for h in plant.observations]
    modes = [moves[-1] if plant.after_fault else jnp.array(True)] * len(plant.mode_probabilities)
    for guard, branch in zip(plant.guards(x, u), plant.branches, strict=True):
        usable = (guard == 0) | (moves[branch.transition] & sensors[branch.observation])
        modes[branch.source] &= usable & ~jnp.isnan(guard)
    return jnp.stack(modes)


def _is_valid(noise: Noise) -> jax.Array:
    noise = drawn(noise)
    return jnp.isfinite(centre(noise)).all() & ~jnp.isnan(log_density(noise, typical(noise))).any()


def bulk(noise: Noise, floor: float) -> tuple[jax.Array, jax.Array]:
    """Where each component's density falls to `floor` times its peak, below and above."""
    noise, drop = drawn(noise), -math.log(floor)
    middle, width = centre(noise), spread(noise)
    if is_gaussian(noise):
        reach = math.sqrt(2 * drop) * jax.lax.stop_gradient(width)
        return jnp.ravel(middle - reach), jnp.ravel(middle + reach)
    if not has_density(noise):
        return jnp.ravel(humps(noise)[0].min(0)), jnp.ravel(humps(noise)[0].max(0))
    if not is_elementwise(noise):
        return jnp.full(middle.size, -jnp.inf), jnp.full(middle.size, jnp.inf)

    low, high = ends(noise)
    middle, width = jax.lax.stop_gradient(humps(noise))
    middle = jnp.clip(middle, *jax.lax.stop_gradient((low, high)))
    steps = np.concatenate([np.arange(0, 8, 0.25), np.geomspace(8, 2**12, 37), [np.inf]])
    steps = steps.reshape(-1, *[1] * middle.ndim).astype(middle.dtype)
    logs = [log_density(noise, middle + side * steps[:-1] * width) for side in (-1, 1)]
    least = jnp.nan_to_num(jnp.maximum(*logs), nan=-np.inf, posinf=-np.inf).max((0, 1)) - drop
    below, above = (
        jnp.where(width > 0, jnp.where(side > least, steps[1:], 0.25).max(0) * width, 0.0)
        for side in logs
    )
    low, high = (
        jnp.maximum((middle - below).min(0), low),
        jnp.minimum((middle + above).max(0), high),
    )
    return jnp.ravel(low), jnp.ravel(high)
