"""What a user asks of a grid, checked."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import NamedTuple

import jax
import numpy as np

from jaxfd.continuous.grid.refusal import NoGrid
from jaxfd.continuous.system import Plant
from jaxfd.core.arrays import in_default_float, is_traced, reshape_leading
from jaxfd.core.types import GivenInputs, Inputs, Numbers, PyTree

MAX_DIMENSIONS = 3

ACCURACY = 1e-3
"""The most error in P(fault), unless `accuracy` says otherwise."""


class Request(NamedTuple):
    """The arguments of `GridFilter` that shape its grid.

    Attributes:
        bounds: a row (low, high) for each state variable, infinite where none was given.
        points: the nodes on each axis, or None to choose them.
        inputs: a few inputs to size the grid for.
        accuracy: the most error in P(fault).
        max_bytes: the most working memory for one run.
    """

    bounds: np.ndarray
    points: list[int] | None
    inputs: Inputs
    accuracy: float
    max_bytes: float


def read_request(
    plant: Plant,
    bounds: Numbers | None,
    points: int | Sequence[int] | None,
    inputs: GivenInputs | None,
    accuracy: float,
    max_bytes: float,
) -> Request:
    """The request that these arguments make."""
    if plant.dimensions > MAX_DIMENSIONS:
        raise NoGrid(
            f"a grid takes up to {MAX_DIMENSIONS} state variables, not {plant.dimensions}",
            "use a GaussianFilter or a ParticleFilter, or let filter_for choose",
        )
    pairs = read_bounds(bounds, plant.dimensions)
    counts = None if points is None else _read_points(points, pairs)
    probes = _probe_inputs(plant, None if counts and is_traced(inputs) else inputs)
    if not isinstance(accuracy, Real) or not 1e-9 <= accuracy <= 1:
        raise ValueError(f"`accuracy` is an error in P(fault), from 1e-9 to 1, not {accuracy!r}")
    return Request(pairs, counts, probes, float(accuracy), max_bytes)


def _probe_inputs(plant: Plant, inputs: GivenInputs | None) -> Inputs:
    """Some of the inputs given, to size the grid for. By default the example, and it plus 1."""
    if inputs is None:
        return jax.tree.map(
            lambda like: np.stack([like, (like + 1).astype(like.dtype)]), plant.input_template
        )
    if is_traced(inputs):
        raise ValueError("`inputs` are for sizing the grid, and cannot be traced: give `points`")
    given, lead = plant.input_form.read(inputs)
    return few_inputs(in_default_float(reshape_leading(given, lead, (math.prod(lead),))))


def few_inputs(given: Inputs) -> Inputs:
    """Up to 32 of some inputs, with the least and the greatest of each of their numbers."""
    flat = np.nan_to_num(np.column_stack([u.reshape(len(u), -1) for u in jax.tree.leaves(given)]))
    distinct = np.unique(flat, axis=0, return_index=True)[1]
    some = distinct[np.linspace(0, len(distinct) - 1, 16).astype(int)]
    chosen = np.unique(np.concatenate([some, flat.argmin(0)[:8], flat.argmax(0)[:8]]))
    return jax.tree.map(lambda leaf: leaf[chosen], given)


def read_bounds(bounds: Numbers | None, dimensions: int) -> np.ndarray:
    """A row (low, high) for each state variable, infinite where there is no bound."""
    if is_traced(bounds):
        raise ValueError(
            "`bounds` must be plain numbers: inside jit, use a tuple or NumPy, not jax.numpy"
        )
    given: PyTree = [None] * dimensions if bounds is None else bounds
    if isinstance(given, list | tuple) and len(given) == dimensions:
        given = [(None, None) if pair is None else pair for pair in given]
    pairs = np.atleast_2d(np.asarray(given, object))
    if pairs.shape == (dimensions, 2):
        pairs = np.where(np.equal(pairs, None), [-np.inf, np.inf], pairs).astype(float)  # type: ignore[call-overload]
    if pairs.shape != (dimensions, 2) or not (pairs[:, 0] < pairs[:, 1]).all():
        raise ValueError(
            f"`bounds` must be a pair (low, high) for each of the {dimensions} state variables, "
            f"with None for no bound, not {bounds!s}"
        )
    return pairs


def _read_points(points: int | Sequence[int], bounds: np.ndarray) -> list[int]:
    counts = np.atleast_1d(points)
    if (
        counts.shape not in ((1,), (len(bounds),))
        or counts.dtype.kind not in "iu"
        or counts.min() < 4
    ):
        raise ValueError(
            f"`points` must be a whole number from 4 up, or one for each axis: {points}"
        )
    if counts.max() > 2**24:
        raise ValueError(f"{points} points are more than a grid can hold: use a ParticleFilter")
    return np.broadcast_to(counts, len(bounds)).tolist()
