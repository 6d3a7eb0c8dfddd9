"""Monitors that run side by side, and the least monitor that does the same."""

from collections.abc import Iterable
from functools import reduce
from typing import NamedTuple

import numpy as np

from jaxfd.logic.alphabet import distinct_rows
from jaxfd.logic.limits import check_size


class Factor(NamedTuple):
    """A monitor that tells only some letters apart."""

    table: np.ndarray  # (states, columns): the next state, or a negative number to reject
    column: np.ndarray  # for each letter

    def merged(self) -> "Factor":
        """The same with no two columns alike."""
        columns, index = distinct_rows(self.table.T)
        return Factor(columns.T, index[self.column])


def side_by_side(first: Factor, second: Factor) -> Factor:
    """Follow pairs of states: -1 where `second` rejects, or else -2 where `first` does."""
    first, second, size = first.merged(), second.merged(), len(second.table)
    both, column = distinct_rows(np.column_stack([first.column, second.column]))
    pairs, rows = [0], []
    index = {0: 0, -1: -1, -2: -2}
    for pair in pairs:
        left, right = first.table[pair // size, both[:, 0]], second.table[pair % size, both[:, 1]]
        after = np.where(right < 0, -1, np.where(left < 0, -2, left * size + right))
        targets, row = np.unique(after, return_inverse=True)
        for target in targets.tolist():
            if target not in index:
                index[target] = len(pairs)
                pairs.append(target)
        rows.append(np.array([index[target] for target in targets.tolist()], np.int32)[row])
        check_size(len(pairs), len(row))
    return Factor(np.array(rows), column)


def conjunction(factors: Iterable[Factor]) -> Factor:
    """The minimal monitor of the prefixes that can go on forever in all the minimal `factors`."""
    return reduce(_both, sorted(factors, key=lambda factor: len(factor.table)))


def _both(first: Factor, second: Factor) -> Factor:
    table, column = side_by_side(first, second)
    table, sink = with_sinks(table.clip(-1), 1), len(table)
    alive = np.arange(len(table)) < sink
    while ((still := alive[table].any(axis=1)) != alive).any():
        alive = still
    table = minimise(np.where(alive[table], table, sink), sinks=1)[:-1]
    return Factor(np.where(table == len(table), -1, table), column)


def with_sinks(table: np.ndarray, count: int) -> np.ndarray:
    """Add absorbing last rows for the entries -count, ..., -1."""
    sinks = np.broadcast_to(np.arange(-count, 0)[:, None], (count, table.shape[1]))
    return (np.concatenate([table, sinks]) % (len(table) + count)).astype(np.int32)


def minimise(table: np.ndarray, sinks: int) -> np.ndarray:
    """Merge locations that no word tells apart (Moore). The last rows are the sinks."""
    columns = leaps = distinct_rows(table.T)[0].T
    classes = np.r_[np.zeros(len(table) - sinks), np.arange(1, sinks + 1)].astype(np.int32)
    while True:
        _, finer = distinct_rows(np.column_stack([classes, classes[columns], classes[leaps]]))
        if finer[-1] == classes[-1]:
            return classes[table[np.unique(classes, return_index=True)[1]]]
        # Each letter repeated 2, 4, 8, ... times splits a long count in few rounds.
        classes, leaps = finer, np.take_along_axis(leaps, leaps, axis=0)
