"""Sums over silent paths, (I - E)⁻¹, split by whether the special event is on the path.

Nothing here subtracts. A loop that is left with probability 1e-6 is as exact in float32 as any
other, and a probability that is 0 stays 0. Known numbers are worked in float64 on the host, with
nothing to compile, and traced ones in JAX.
"""

from collections.abc import Callable
from operator import mul
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxfd.core.arrays import is_traced, matmul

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


def product(left: Any, right: Any) -> Any:
    """A matrix product, in NumPy unless a factor is traced."""
    return matmul(left, right) if is_traced(left, right) else left @ right


def silent_paths(moves: Paths, exits: Any) -> Paths:
    """(I - E)⁻¹ over the doubled states, from the dense matrix E and each state's way out."""
    total = visits(moves.total, exits)
    normal = visits(moves.normal, exits + moves.faulty.sum(1))
    return Paths(normal, product(product(normal, moves.faulty), total))


def visits(moves: Any, exits: Any) -> Any:
    """The expected visits (I - moves)⁻¹, where each row of `moves` and its exit sum to 1.

    This is Gauss-Jordan elimination with the pivots of Grassmann, Taksar and Heyman: the sum of
    the ways out of a state, never 1 minus its loop. A class of states with no way out is given
    one, so its own entries are finite and mean nothing, and all others are exact.
    """
    return (_invert_in_loops if is_traced(moves, exits) else _invert_by_halves)(moves, exits)[0]


def _invert_one(exits: Any) -> tuple[Any, Any]:
    """The visits to at most one state, and the exit that had to be added."""
    added = (exits < NEVER).astype(exits.dtype)
    return (1 / (exits + added)).reshape(len(exits), len(exits)), added


def _invert_by_halves(moves: np.ndarray, exits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    if len(exits) <= 1:
        return _invert_one(exits)
    a, b = slice(len(exits) // 2), slice(len(exits) // 2, None)
    first, added = _invert_by_halves(moves[a, a], exits[a] + moves[a, b].sum(1))
    entering, result = moves[b, a] @ first, np.empty(moves.shape)
    result[b, b], more = _invert_by_halves(
        moves[b, b] + entering @ moves[a, b], exits[b] + entering @ (exits[a] + added)
    )
    result[a, b] = first @ moves[a, b] @ result[b, b]
    result[a, a], result[b, a] = first + result[a, b] @ entering, result[b, b] @ entering
    return result, np.concatenate([added, more])


@jax.jit
def _invert_in_loops(moves: jax.Array, exits: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The same, a block at a time, so that the program is short for any size."""
    size = len(exits)
    if size <= 1:
        return _invert_one(exits)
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
        block, added = _invert_in_loops(
            lax.dynamic_slice_in_dim(rows, first, width, 1), own_exits + onward
        )
        entering = times(columns, block)
        matrix = lax.dynamic_update_slice_in_dim(matrix + times(entering, rows), entering, first, 1)
        leaving = lax.dynamic_update_slice_in_dim(times(block, rows), block, first, 1)
        matrix = lax.dynamic_update_slice_in_dim(matrix, leaving, first, 0)
        return (matrix, exits + times(entering, (own_exits + added)[:, None])[:, 0]), added

    padded = jnp.pad(moves, (0, padding)), jnp.pad(exits, (0, padding), constant_values=1)
    added: jax.Array
    (matrix, _), added = lax.scan(eliminate, padded, index[::width])
    return matrix[:size, :size], added.ravel()[:size]
