"""Monitors that run side by side, and the least monitor that does the same."""

from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from jaxfd.logic.tables import Explored, distinct_rows, explore, minimise, trimmed

States = tuple[int, ...]  # one of each factor


class Factor(NamedTuple):
    """A monitor that tells only some letters apart."""

    table: np.ndarray  # (states, columns): the next state, or a negative number to reject
    column: np.ndarray  # for each letter

    def merged(self) -> "Factor":
        """The same with no two columns alike, and those in the order of their first letters."""
        columns, index = distinct_rows(self.table.T)
        order, column = distinct_rows(index[self.column][:, None])
        return Factor(np.ascontiguousarray(columns[order[:, 0]].T), column)


def joint_columns(factors: Sequence[Factor]) -> tuple[np.ndarray, np.ndarray]:
    """Each combination (combinations, factors) of their columns, and that of each letter."""
    return distinct_rows(np.column_stack([factor.column for factor in factors]))


def side_by_side(
    factors: Sequence[Factor], starts: Iterable[States] | None = None
) -> tuple[Explored[States], np.ndarray]:
    """Follow all factors until one rejects. Also gives the table's column for each letter."""
    joint, column = joint_columns(factors)
    parts = [(f.table, own.astype(np.intp)) for f, own in zip(factors, joint.T, strict=True)]

    def successors(states: States) -> Iterator[States]:
        pairs = zip(parts, states, strict=True)
        return zip(*[table[state][own].tolist() for (table, own), state in pairs], strict=True)

    return explore(starts or [(0,) * len(factors)], successors, lambda at: min(at) < 0), column


def conjunction(factors: Iterable[Factor]) -> Factor:
    """The minimal monitor of the prefixes that can go on forever in all the minimal `factors`."""
    return reduce(_both, sorted(factors, key=lambda factor: len(factor.table)))


def _both(first: Factor, second: Factor) -> Factor:
    product, column = side_by_side([first, second])
    return Factor(minimise(trimmed(product.table))[0], column).merged()
