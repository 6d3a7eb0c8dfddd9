"""How close a model's noise needs the nodes to lie, looked at all over the bounds."""

import math
from functools import partial
from operator import itemgetter
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxfd.continuous.dependence import with_stand_ins
from jaxfd.continuous.grid.families import Families
from jaxfd.continuous.grid.layout import least_mass, start_box
from jaxfd.continuous.grid.panels import Start
from jaxfd.continuous.grid.refusal import NoGrid
from jaxfd.continuous.grid.sharpness import sharpness, valid_modes, value_sharpness
from jaxfd.continuous.noise import Noise, drawn, has_density, is_elementwise, is_smooth
from jaxfd.continuous.outline import humps, narrowest, spread
from jaxfd.continuous.system import Plant
from jaxfd.core.arrays import default_float, is_traced
from jaxfd.core.types import Inputs

PROBES = 2**12

HOPELESS = 1e-4
"""If one rounding is this share of the bounds, the floats can show nothing of the model."""


def probes(bounds: np.ndarray) -> np.ndarray:
    """States from an additive recurrence, which covers the box evenly in every projection."""
    unit = (np.arange(0.5, PROBES)[:, None] * np.sqrt([2, 3, 5])[: len(bounds)]) % 1
    return bounds[:, 0] + unit * np.ptp(bounds, axis=1)


def too_coarse_floats(bounds: np.ndarray) -> bool:
    """Whether JAX's floats cannot even tell the places within the bounds apart."""
    lost = np.finfo(default_float()).eps * np.abs(bounds).max(1) / np.ptp(bounds, axis=1)
    return bool((lost > HOPELESS).any())


class Densities(NamedTuple):
    """What a look at the noise shows.

    Attributes:
        bins: the standard deviations to a unit of length, in even bins of each axis.
        forgets: as in `Layout`.
        by_input: whether they differ from one input to another.
    """

    bins: np.ndarray
    forgets: bool
    by_input: bool


def densities(plant: Plant, families: Families, bounds: np.ndarray, inputs: Inputs) -> Densities:
    """Look at the noise under some inputs."""
    lengths, known = np.ptp(bounds, axis=1), with_stand_ins(plant)
    xs, steps = (x.astype(default_float()) for x in (probes(bounds), lengths / PROBES))
    each = [jax.tree.map(itemgetter(i), inputs) for i in range(len(jax.tree.leaves(inputs)[0]))]
    with jax.core.eval_context():
        found = jax.device_get([_look(known, xs, steps, u) for u in each])
    blind, sharp, targets, own, flat = (np.array(part, float) for part in zip(*found, strict=True))
    if flat.all():
        raise NoGrid(
            "a transition has no noise in some direction, or a covariance that is singular, and a "
            "grid needs a density",
            "use filter_for, which picks a Gaussian or a particle filter",
        )
    forgets = families.linear_gaussian and not plant.params and bool((sharp >= 1.25 * blind).all())
    if too_coarse_floats(bounds):
        sharp, own = 0 * sharp, 0 * own
    by_input = bool((np.ptp(sharp.mean(1), axis=0) > 0.1 * sharp.mean((0, 1))).any())
    return Densities(binned(bounds, sharp, targets, own), forgets, by_input)


def binned(
    bounds: np.ndarray, sharp: np.ndarray, targets: np.ndarray, own: np.ndarray
) -> np.ndarray:
    """The density from the sharpness at the `probes`, where each lands, and how sharply."""
    count, lengths = 256 if len(bounds) == 1 else 64, np.ptp(bounds, axis=1)
    needed = np.tile((8 / lengths[:, None]) ** 2, count)
    sources, bins = ((x - bounds[:, 0]) / lengths * count for x in (probes(bounds), targets))
    for axis in range(len(bounds)):
        at = np.broadcast_to(sources[:, axis].astype(int), sharp.shape[:2])
        np.fmax.at(needed[axis], at, sharp[..., axis])
        # A narrow transition also needs nodes where it lands.
        lands = (bins[..., axis] >= 0) & (bins[..., axis] < count)
        np.fmax.at(needed[axis], bins[..., axis][lands].astype(int), 2 * own[..., axis][lands])
    return np.sqrt(np.minimum(needed, 1e30))


@jax.jit
@partial(jax.vmap, in_axes=(None, 0, None, None))
def _look(plant: Plant, flat: jax.Array, steps: jax.Array, u: Inputs) -> tuple[jax.Array, ...]:
    """The sharpness without a reading and with one, where the state lands, how sharply, and
    whether some noise is flat."""
    x = flat.reshape(plant.state_shape)
    blind, sharp = sharpness(plant, flat, u, steps)
    moves = [drawn(transition(x, u)) for transition in plant.transitions]
    targets = jnp.vstack([humps(move)[0].reshape(-1, len(flat)) for move in moves])
    # An input for which a noise vanishes, as 0 may be, says nothing about the others.
    noisy = [(spread(move) > 0).all() for move in moves if has_density(move)]
    usable = jnp.stack([valid_modes(plant, x, u).any(), *noisy]).all()
    own = jnp.vstack(list(map(value_sharpness, moves)))
    no_noise = jnp.stack(list(map(_is_flat, moves))).any()
    return blind, jnp.where(usable, sharp, 0.0), targets, jnp.where(usable, own, 0.0), no_noise


def _is_flat(noise: Noise) -> jax.Array:
    """Whether it has next to no width in some direction. A singular covariance has a NaN root."""
    widths = narrowest(noise).max(0)
    singular = jnp.isnan(widths) & (not is_elementwise(noise))
    return (singular | (widths <= 1e-3 * spread(noise))).any() & has_density(noise)


def starts(plant: Plant, families: Families, bounds: np.ndarray, follows: bool) -> list[Start]:
    """What the first step needs on each axis. A window that `follows` may start anywhere."""
    if families.point_start or follows or is_traced(plant.initial) or too_coarse_floats(bounds):
        across = 0 if families.point_start else math.sqrt(-8 * math.log(least_mass(len(bounds))))
        return [Start(math.nan, math.nan, across)] * len(bounds)
    with jax.core.eval_context():
        found = _look_at_start(with_stand_ins(plant), bounds)
    margin = 1.25 if families.cells or is_smooth(plant.initial) else 3.0
    return [
        Start(low, high, (high - low) * np.sqrt(sharp) * margin)
        for low, high, sharp in np.array(found, float).T
    ]


@jax.jit
def _look_at_start(plant: Plant, bounds: jax.Array) -> tuple[jax.Array, ...]:
    return *start_box(plant.initial, bounds, False), value_sharpness(plant.initial).max(0)
