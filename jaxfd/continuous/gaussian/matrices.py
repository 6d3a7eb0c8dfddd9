"""The matrices of any plant whose noises are normal and whose means are affine in the state."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.scipy.linalg import block_diag

from jaxfd.continuous.linearity import Degree, degree_of
from jaxfd.continuous.monitored import MonitoredPlant, noises
from jaxfd.continuous.noise import Sensors, bare
from jaxfd.continuous.readings import parts
from jaxfd.continuous.system import Plant
from jaxfd.core.arrays import default_float, full_precision
from jaxfd.core.types import Inputs


class Affine(NamedTuple):
    """The flat random value slope @ x + offset + root @ (unit normal noise)."""

    slope: jax.Array
    offset: jax.Array
    root: jax.Array


def is_normal(sensors: Sensors) -> bool:
    """Whether each part is normal, or a point."""
    kinds = dist.Normal, dist.MultivariateNormal, dist.Delta
    return all(type(bare(part)) in kinds for part in parts(sensors))


def mean_and_root(sensors: Sensors) -> tuple[jax.Array, jax.Array]:
    """Those of some normal parts side by side. A negative scale gives NaN."""
    means, roots = [], []
    for part in parts(sensors):
        plain, shape = bare(part), part.shape()
        if isinstance(plain, dist.MultivariateNormal):
            size = shape[-1]
            roots += [*jnp.broadcast_to(plain.scale_tril, (*shape, size)).reshape(-1, size, size)]
        else:
            scale = jnp.broadcast_to(getattr(plain, "scale", 0.0), shape).ravel()
            roots.append(jnp.diag(jnp.where(scale < 0, np.nan, scale)))
        means.append(jnp.broadcast_to(plain.mean, shape).ravel())
    dtype = default_float()
    return jnp.concatenate(means, dtype=dtype), block_diag(*roots).astype(dtype)


@full_precision
def affine(plant: Plant, function: Callable[[jax.Array, Inputs], Sensors], u: Inputs) -> Affine:
    """That of a transition or an observation, at an input."""

    def at(flat: jax.Array) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
        found = mean_and_root(function(flat.reshape(plant.state_shape), u))
        return found[0], found

    slope, (offset, root) = jax.jacfwd(at, has_aux=True)(jnp.zeros(plant.dimensions))
    return Affine(slope, offset, root)


def start_of(plant: Plant) -> Affine:
    """The first state, as a move from anywhere."""
    mean, root = mean_and_root(plant.initial)
    return Affine(jnp.zeros_like(root), mean, root)


def moves_at(plant: Plant, u: Inputs) -> Affine:
    """Each transition, stacked."""
    return _stacked([affine(plant, each, u) for each in plant.transitions])


def sensors_at(plant: Plant, u: Inputs) -> Affine:
    """Each observation, stacked."""
    return _stacked([affine(plant, each, u) for each in plant.observations])


def _stacked(each: list[Affine]) -> Affine:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *each)


def observed_states(moves: Affine, sensors: Affine) -> jax.Array:
    """Which state variables can ever show in a reading, going by where the slopes are zero."""
    drives, seen = (moves.slope != 0).any(0), (sensors.slope != 0).any((0, 1))
    return jax.lax.fori_loop(0, len(seen), lambda _, s: s | (s[:, None] & drives).any(0), seen)


def obstacle(model: MonitoredPlant) -> str | None:
    """Why the belief about a plant is not normal, even given its modes. None if it is."""
    return next(_obstacles(model), None)


def _obstacles(model: MonitoredPlant) -> Iterator[str]:
    plant = model.plant
    normal: list[bool] = []
    if plant.after_fault:
        yield "`after_fault` makes its dynamics depend on its past states"

    def look(x: jax.Array, u: Inputs) -> None:
        normal.extend(map(is_normal, [plant.initial, *noises(model, x, u)]))

    jax.eval_shape(look, np.zeros(plant.state_shape, default_float()), plant.input_template)
    if not normal[0]:
        yield "`initial` is not normal"
    names = ["a transition"] * len(plant.transitions) + ["a sensor"] * len(plant.observations)
    for index, name in enumerate(names):
        if not normal[index + 1]:
            yield f"the noise of {name} is not normal"
        if degree_of(model.program(partial(_part, index, 0))) == Degree.CURVED:
            yield f"the mean of {name} is not linear in the state"
        if degree_of(model.program(partial(_part, index, 1))):
            yield f"the noise of {name} depends on the state"
    if degree_of(model.program(lambda model, x, u: model.plant.guards(x, u))):
        yield "a guard depends on the state"


def _part(index: int, which: int, model: MonitoredPlant, x: jax.Array, u: Inputs) -> jax.Array:
    return mean_and_root(noises(model, x, u)[index])[which]
