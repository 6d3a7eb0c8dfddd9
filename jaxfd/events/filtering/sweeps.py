"""Sparse products with a belief, a block of moves at a time."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxfd.core.arrays import is_traced
from jaxfd.events.filtering.silence import Paths

BLOCK = 128
"""Moves are applied in blocks of this many, which stay in cache."""

_UNCHECKED: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


class Moves(NamedTuple):
    """Weighted moves between states."""

    source: Any
    target: Any
    weight: Paths

    def pick(self, index: Any) -> "Moves":
        """Some of the moves."""
        return Moves(self.source[index], self.target[index], self.weight.pick(index))


class Sweep(NamedTuple):
    """Moves to apply in order, of which one case, such as one symbol, may need only a part.

    Attributes:
        moves: (blocks, BLOCK), filled up with moves of weight 0.
        routes: (cases, blocks): the blocks that each case needs come first. None is for all.
        lengths: (cases,): how many those are.
    """

    moves: Moves
    routes: Any = None
    lengths: Any = None

    def add(self, into: jax.Array, mass: jax.Array | None = None, case: Any = None) -> jax.Array:
        """Add what the moves take out of `mass`, or else out of the sum so far.

        A faulty move takes the first column, pᴺ + pᶠ, into all the columns.
        """

        def add(into: jax.Array, block: Moves) -> jax.Array:
            origin, (normal, faulty) = into if mass is None else mass, block.weight
            whole = origin.at[block.source, 0].get(**_UNCHECKED)
            moved = normal[:, None] * origin.at[block.source].get(**_UNCHECKED)
            return into.at[block.target].add(moved + (faulty * whole)[:, None], **_UNCHECKED)

        if case is None or self.routes is None or not self.routes.size:
            return lax.scan(lambda into, block: (add(into, block), None), into, self.moves)[0]
        route = self.routes[case]
        return lax.fori_loop(
            0, self.lengths[case], lambda i, into: add(into, self.moves.pick(route[i])), into
        )


def sweep_of(rounds: list[Moves]) -> Sweep:
    """Cut each round's moves into blocks of their own."""
    none = Moves(np.zeros(0, np.int32), np.zeros(0, np.int32), Paths(np.zeros(0), np.zeros(0)))
    return Sweep(jax.tree.map(_cut, none, *rounds))


def routed(rounds: list[Moves], cases: np.ndarray | None, backward: bool = False) -> Sweep:
    """The same, where each case leaves out blocks that it does not need.

    A case is a row of Booleans: the states that may hold mass or, if `backward`, those that will
    be read afterwards. Traced weights get no routes, since a gradient needs loops of known length.
    """
    if cases is None or is_traced(rounds):
        return sweep_of(rounds)
    bits, ordered, needs = np.packbits(cases, axis=0).T.copy(), [], []
    way = slice(None, None, -1 if backward else 1)
    for moves in rounds[way]:
        near, far = moves[:2][way]
        need = bits[near] * (moves.weight.total > 0)[:, None]
        np.bitwise_or.at(bits, far, need)
        order = np.lexsort(need.T)
        ordered.append(moves.pick(order))
        needs.append(np.bitwise_or.reduceat(need[order], np.arange(0, len(order), BLOCK)))
    needed = np.unpackbits(np.vstack([bits[:0], *needs[way]]), axis=1, count=len(cases)).T > 0
    routes = np.argsort(~needed, axis=1, kind="stable").astype(np.int32)
    return Sweep(sweep_of(ordered[way]).moves, routes, needed.sum(1, np.int32))


def join(arrays: Any) -> Any:
    """Concatenate, in NumPy unless an array is traced."""
    return (jnp if is_traced(arrays) else np).concatenate(arrays)


def _cut(*arrays: Any) -> Any:
    filled = [part for a in arrays for part in (a, np.zeros(-len(a) % BLOCK, a.dtype))]
    return join(filled).reshape(-1, BLOCK)
