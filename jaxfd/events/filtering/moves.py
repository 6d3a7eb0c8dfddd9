"""Weighted moves between states, split by the special event, and their product with a belief."""

import math
from collections.abc import Callable
from operator import mul
from typing import NamedTuple

import jax
import numpy as np
from jax import lax

from jaxfd.core.arrays import namespace
from jaxfd.core.types import Array
from jaxfd.events.automaton import group_sums

_UNCHECKED = "promise_in_bounds"


class Paths(NamedTuple):
    """The weight of some paths: those without the special event, and those with it.

    It stands for the block matrix [[normal, faulty], [0, total]] of equation (9).
    """

    normal: Array
    faulty: Array

    @property
    def total(self) -> Array:
        """The weight of all the paths."""
        return self.normal + self.faulty

    def then(self, other: "Paths", times: Callable[[Array, Array], Array] = mul) -> "Paths":
        """These paths followed by those, elementwise or by another product."""
        faulty = times(self.normal, other.faulty) + times(self.faulty, other.total)
        return Paths(times(self.normal, other.normal), faulty)

    def pick(self, index: np.ndarray) -> "Paths":
        """Index both halves."""
        return Paths(self.normal[index], self.faulty[index])

    def map(self, function: Callable[[Array], Array]) -> "Paths":
        """Apply a linear function to both halves."""
        return Paths(function(self.normal), function(self.faulty))

    def carry(self, mass: jax.Array) -> jax.Array:
        """What each path delivers of its row of a belief. A faulty one makes all of it pᶠ."""
        return mass * self.normal[:, None] + mass[:, :1] * self.faulty[:, None]


class Moves(NamedTuple):
    """A sparse matrix over the states, as a list of its entries. Parallel moves add up."""

    source: np.ndarray
    target: np.ndarray
    weight: Paths

    def pick(self, index: np.ndarray) -> "Moves":
        """Some of the moves."""
        return Moves(self.source[index], self.target[index], self.weight.pick(index))

    def matrix(self, shape: tuple[int, int]) -> Paths:
        """The matrix written out."""
        entry = np.ravel_multi_index((self.source, self.target), shape)
        return self.weight.map(lambda w: group_sums(w, entry, math.prod(shape)).reshape(shape))


def block_size() -> int:
    """The moves that are applied at once. Small blocks need less filling, but more launches."""
    return 32 if jax.default_backend() == "cpu" else 128


def in_blocks(*groups: Moves) -> Moves:
    """The moves in blocks, for `sweep`. Moves of weight 0 fill each group's last."""
    size = block_size()

    def cut(*arrays: Array) -> Array:
        filled = [part for a in arrays for part in (a, np.zeros(-len(a) % size, a.dtype))]
        return namespace(filled).concatenate(filled).reshape(-1, size)

    none = Moves(np.zeros(0, np.int32), np.zeros(0, np.int32), Paths(np.zeros(0), np.zeros(0)))
    return jax.tree.map(cut, none, *groups)


def sweep(blocks: Moves, into: jax.Array, mass: jax.Array | None = None) -> jax.Array:
    """Add what the moves carry out of `mass`. Without it, each block draws on the sum so far."""

    def add(sums: jax.Array, block: Moves) -> tuple[jax.Array, None]:
        origin = (sums if mass is None else mass).at[block.source]
        moved = block.weight.carry(origin.get(mode=_UNCHECKED, wrap_negative_indices=False))
        return sums.at[block.target].add(moved, mode=_UNCHECKED, wrap_negative_indices=False), None

    return lax.scan(add, into, blocks)[0]
