"""Sums over silent paths, (I - E)⁻¹, split by whether the special event is on the path.

Nothing here subtracts. A loop that is left with probability 1e-6 is as exact in float32 as any
other, and a probability that is 0 stays 0.
"""

from collections.abc import Callable
from operator import mul
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxfd.core.arrays import matmul

NEVER = 1e-30
"""A silent loop that is left with less than this probability is never left."""


class Paths(NamedTuple):
    """The weight of some paths: those without the special event, and those with it.

    It stands for the block matrix [[normal, faulty], [0, total]] of equation (9).
    """

    normal: Any
    faulty: Any

    @property
    def total(self) -> Any:
        """The weight of all the paths."""
        return self.normal + self.faulty

    def then(self, other: "Paths", times: Callable = mul) -> "Paths":
        """These paths followed by those, elementwise or by another product."""
        faulty = times(self.normal, other.faulty) + times(self.faulty, other.total)
        return Paths(times(self.normal, other.normal), faulty)

    def pick(self, index: Any) -> "Paths":
        """Index both halves."""
        return Paths(self.normal[index], self.faulty[index])

    def map(self, function: Callable) -> "Paths":
        """Apply a linear function to both halves."""
        return Paths(function(self.normal), function(self.faulty))


def silent_paths(moves: Paths, exits: jax.Array) -> Paths:
    """(I - E)⁻¹ over the doubled states, from the dense matrix E and each state's way out."""
    total = visits(moves.total, exits)
    normal = visits(moves.normal, exits + moves.faulty.sum(1))
    return Paths(normal, matmul(matmul(normal, moves.faulty), total))


def visits(moves: jax.Array, exits: jax.Array) -> jax.Array:
    """The expected visits (I - moves)⁻¹, where each row of `moves` and its exit sum to 1.

    This is Gauss-Jordan elimination with the pivots of Grassmann, Taksar and Heyman: the sum of
    the ways out of a state, never 1 minus its loop. A class of states with no way out is given
    one, so its own entries are finite and mean nothing, and all others are exact.
    """
    return _invert(moves, exits)[0]


def _invert(moves: jax.Array, exits: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The visits, and the exits that had to be added. Blocks are inverted by recursion."""
    size = len(exits)
    if size == 1:
        added = (exits < NEVER).astype(exits.dtype)
        return 1 / (exits + added)[:, None], added
    width = 128 if size > 1024 else 32 if size > 32 else 1
    times: Callable = matmul if width > 1 else mul
    padding = -size % width
    index = jnp.arange(size + padding)

    def eliminate(carry: tuple, first: jax.Array) -> tuple:
        matrix, exits = carry
        rows = lax.dynamic_slice_in_dim(matrix, first, width, 0)
        columns = lax.dynamic_slice_in_dim(matrix, first, width, 1)
        own_exits = lax.dynamic_slice_in_dim(exits, first, width)
        onward = jnp.where(index >= first + width, rows, 0).sum(1)
        block, added = _invert(lax.dynamic_slice_in_dim(rows, first, width, 1), own_exits + onward)
        entering = times(columns, block)
        matrix = lax.dynamic_update_slice_in_dim(matrix + times(entering, rows), entering, first, 1)
        leaving = lax.dynamic_update_slice_in_dim(times(block, rows), block, first, 1)
        matrix = lax.dynamic_update_slice_in_dim(matrix, leaving, first, 0)
        return (matrix, exits + times(entering, (own_exits + added)[:, None])[:, 0]), added

    padded = jnp.pad(moves, (0, padding)), jnp.pad(exits, (0, padding), constant_values=1)
    (matrix, _), added = lax.scan(eliminate, padded, index[::width])
    return matrix[:size, :size], added.ravel()[:size]
