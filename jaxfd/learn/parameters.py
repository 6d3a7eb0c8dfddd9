"""A plant's `params` as a point that an optimiser can move freely."""

import math
from collections.abc import Collection, Mapping
from functools import partial
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import biject_to, constraints
from numpyro.distributions.constraints import Constraint

from jaxfd.continuous.grid.sharpness import valid_modes
from jaxfd.continuous.levels.system import RANGES, LevelSystem
from jaxfd.continuous.outline import centre
from jaxfd.continuous.system import Plant
from jaxfd.core.names import as_names, suggest
from jaxfd.core.types import Array, Inputs, PyTree

Range: TypeAlias = Constraint | tuple[float | None, float | None]
"""One of NumPyro's constraints, or a lower and an upper bound, with None for none."""


class Parameters:
    """Maps a flat point with no constraint to the `params`. It needs float64.

    Attributes:
        names: that of each array in the `params`, with a dot for each level of dicts.
        start: the point of the present values.
        scales: the size of a large change in each coordinate.
        free: whether each array is fitted.
    """

    def __init__(
        self, plant: Plant, ranges: Mapping[str, Range], fixed: Collection[str], u: Inputs
    ) -> None:
        pairs = jax.tree.leaves_with_path(plant.params)
        self._structure: PyTree = jax.tree.structure(plant.params)
        self.names = [jax.tree_util.keystr(path, simple=True, separator=".") for path, _ in pairs]
        self._values, fixed = [np.array(value, float) for _, value in pairs], as_names(fixed)
        for name in (*ranges, *fixed):
            if not any(_covers(name, own) for own in self.names):
                raise ValueError(f"{name!r} is not a parameter. {suggest(name, self.names)}")
        self.free = [not any(_covers(name, own) for name in fixed) for own in self.names]
        if not any(self.free):
            raise ValueError("every parameter is `fixed`, so there is nothing to fit")

        self._transforms, starts, scales = {}, [], []
        for i in np.flatnonzero(self.free).tolist():
            name, value = self.names[i], self._values[i]
            stated = [ranges[key] for key in sorted(ranges, key=len) if _covers(key, name)]
            allowed = _as_constraint(name, stated[-1] if stated else self._usual(plant, i, u))
            self._transforms[i] = biject_to(allowed)
            starts.append(start := np.asarray(self._transforms[i].inv(value)))
            if not (np.isfinite(start).all() and np.all(allowed(value))):
                raise ValueError(
                    f"{name} is {value}, which is not inside its constraint. Start it there, with "
                    "`with_params`"
                )
            plain = allowed is constraints.real
            scales.append(np.where(plain & (start != 0), np.abs(start), 1.0).ravel())
        self._shapes = tuple(start.shape for start in starts)
        self.start, self.scales = np.concatenate([*map(np.ravel, starts)]), np.concatenate(scales)

    def _usual(self, plant: Plant, index: int, u: Inputs) -> Range:
        """Positive, if the model is invalid or just the same with the other sign."""
        if isinstance(plant, LevelSystem):
            return RANGES.get(self.names[index].rpartition(".")[2], (None, None))
        if not (self._values[index] > 0).all():
            return None, None
        flipped = [-value if i == index else value for i, value in enumerate(self._values)]
        (valid, own), (still_valid, other) = (
            jax.device_get(_behaviour(plant.with_params(**self._structure.unflatten(values)), u))
            for values in (self._values, flipped)
        )
        same = all(map(np.array_equal, own, other))
        if same:  # It may only be that it plays no part at this one state and input.
            doubled = [2 * value if i == index else value for i, value in enumerate(self._values)]
            larger = _behaviour(plant.with_params(**self._structure.unflatten(doubled)), u)[1]
            same = not all(map(np.array_equal, own, larger))
        return (0, None) if same or (valid and not still_valid) else (None, None)

    def at(self, point: np.ndarray) -> dict[str, PyTree]:
        """The `params` at a point."""
        moved = jax.device_get(_forward(self._transforms, self._shapes, point))
        return self._structure.unflatten([moved.get(i, own) for i, own in enumerate(self._values)])

    def slope(self, point: np.ndarray, gradient: PyTree) -> np.ndarray:
        """A gradient in the `params`, as one in the point."""
        leaves = jax.tree.leaves(gradient)
        own = {i: leaves[i] for i in self._transforms}
        return np.asarray(_backward(self._transforms, self._shapes, point, own))

    def flat(self, point: np.ndarray) -> np.ndarray:
        """All the numbers in the `params` at a point."""
        return np.concatenate([*map(np.ravel, jax.tree.leaves(self.at(point)))])

    def shaped(self, flat: np.ndarray) -> dict[str, PyTree]:
        """The way back."""
        parts = np.split(flat, np.cumsum([value.size for value in self._values])[:-1])
        leaves = (part.reshape(like.shape) for part, like in zip(parts, self._values, strict=True))
        return self._structure.unflatten([leaf if leaf.ndim else float(leaf) for leaf in leaves])


def _covers(given: str, name: str) -> bool:
    return name == given or name.startswith(f"{given}.")


def _as_constraint(name: str, allowed: Range) -> Constraint:
    if isinstance(allowed, Constraint):
        return allowed
    if not (isinstance(allowed, tuple | list) and len(allowed) == 2):
        raise ValueError(
            f"the constraint on {name} must be a pair such as (0, None), or one of NumPyro's, not "
            f"{allowed!r}"
        )
    low, high = (None if end in (None, -math.inf, math.inf) else float(end) for end in allowed)  # type: ignore[arg-type]
    if low is None:
        return constraints.real if high is None else constraints.less_than(high)
    return constraints.greater_than(low) if high is None else constraints.interval(low, high)


@jax.jit
def _behaviour(plant: Plant, u: Inputs) -> tuple[jax.Array, list[jax.Array]]:
    x = centre(plant.initial) + 0.37
    noises = [each(x, u) for each in (*plant.transitions, *plant.observations)]
    numbers = [*map(jnp.asarray, jax.tree.leaves((noises, plant.guards(x, u))))]
    return valid_modes(plant, x, u).all() & (plant.guards(x, u) >= 0).all(), numbers


def _transformed(transforms: PyTree, shapes: PyTree, point: Array) -> dict[int, jax.Array]:
    parts = jnp.split(point, np.cumsum([*map(math.prod, shapes)])[:-1])
    each = zip(transforms.items(), parts, shapes, strict=True)
    return {i: transform(part.reshape(shape)) for (i, transform), part, shape in each}


_forward = jax.jit(_transformed, static_argnums=1)


@partial(jax.jit, static_argnums=1)
def _backward(transforms: PyTree, shapes: PyTree, point: Array, gradient: PyTree) -> jax.Array:
    return jax.vjp(lambda at: _transformed(transforms, shapes, at), point)[1](gradient)[0]
