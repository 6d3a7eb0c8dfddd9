"""Deterministic automata as tables of the next state, for each state and letter.

The start is state 0. A negative entry ends a run, and its value may say how.
"""

from array import array
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from jaxfd.logic import limits

State = TypeVar("State", bound=Hashable)


class Explored(NamedTuple, Generic[State]):
    """A table, with what its entries stand for: `states[i]` for i, and `ends[i]` for -1 - i."""

    table: np.ndarray
    states: list[State]
    ends: list[State]


class _Numbering(dict[State, int]):
    """Gives each new state the next number."""

    def __init__(self, is_end: Callable[[State], bool]) -> None:
        self.is_end = is_end
        self.states: list[State] = []
        self.ends: list[State] = []

    def __missing__(self, state: State) -> int:
        if self.is_end(state):
            self.ends.append(state)
            return self.setdefault(state, -len(self.ends))
        self.states.append(state)
        return self.setdefault(state, len(self.states) - 1)


def explore(
    starts: Iterable[State],
    successors: Callable[[State], Iterable[State]],
    is_end: Callable[[State], bool],
    *,
    costly: bool = False,
) -> Explored[State]:
    """The table of all that the starts lead to, in breadth-first order.

    If successors are `costly`, the states may be many only where they form long chains. So an
    exponential growth is refused early.
    """
    numbering, entries = _Numbering(is_end), array("i")
    states, number_of = numbering.states, numbering.__getitem__
    for start in starts:
        number_of(start)
    room, level_end = limits.MAX_BREADTH if costly else limits.MAX_LOCATIONS, 0
    for done, state in enumerate(states):
        if done == level_end:
            room, level_end = room + limits.BREADTH_PER_STEP, len(states)
        entries.extend(map(number_of, successors(state)))
        limits.check_size(len(states), len(entries) // (done + 1))
        if len(states) > room:
            raise limits.too_large()
    return Explored(np.array(entries, np.int32).reshape(len(states), -1), states, numbering.ends)


def distinct_rows(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct rows in order of appearance, and the index of each row among them."""
    rows = np.ascontiguousarray(rows)
    keys = rows.view(f"V{rows.shape[1] * rows.itemsize}").ravel()
    _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
    return rows[np.sort(first)], np.argsort(np.argsort(first)).astype(np.int32)[inverse]


def with_ends(table: np.ndarray, ends: Sequence[int] | np.ndarray) -> np.ndarray:
    """The table with `ends[i]` in place of -1 - i."""
    return np.r_[np.arange(len(table)), np.array(ends, int)[::-1]].astype(np.int32)[table]


def breadth_first(table: np.ndarray) -> np.ndarray:
    """The states that the start leads to, numbered in the order that it does."""
    reached = explore([0], lambda state: table[state].tolist(), lambda state: state < 0)
    return with_ends(reached.table, reached.ends)


def reversed_graph(table: np.ndarray) -> sparse.csr_array:
    """The graph with an edge back along each transition."""
    source, letter = np.nonzero(table >= 0)
    edges = np.ones(len(source)), (table[source, letter], source)
    return sparse.csr_array(edges, shape=(len(table), len(table)))


def distances(graph: sparse.csr_array, starts: np.ndarray) -> np.ndarray:
    """The fewest edges from any of the starts to each node, or -1 if there is no way."""
    found = csgraph.dijkstra(graph, indices=starts, min_only=True, unweighted=True)
    return np.where(np.isfinite(found), found, -1).astype(np.int32)


def can_go_on(table: np.ndarray) -> np.ndarray:
    """Whether a run from each state can last forever."""
    if (onward := (table >= 0).any(axis=1)).all():
        return onward
    graph = reversed_graph(table)
    part = csgraph.connected_components(graph, connection="strong")[1]
    on_cycle = (np.bincount(part)[part] > 1) | (graph.diagonal() > 0)
    return distances(graph, np.flatnonzero(on_cycle)) >= 0


def trimmed(table: np.ndarray) -> np.ndarray:
    """The table with -1 for every end, and wherever one cannot be avoided any more."""
    table = table.clip(-1)
    return np.where(can_go_on(table)[table], table, -1)


def minimise(table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Merge states that no word tells apart (Moore). Also gives an old state for each new one."""
    columns = distinct_rows(table.T)[0].T
    ends = np.arange(min(table.min(), 0), 0, dtype=np.int32)
    classes = np.zeros(len(table), np.int32)
    marks, graph = classes, None
    for rounds in range(1, limits.MAX_REFINING // len(table)):
        entry = np.r_[classes, ends]
        _, finer = distinct_rows(np.column_stack([classes, marks, entry[columns]]))
        if finer.max() == classes.max():
            kept = np.unique(classes, return_index=True)[1]
            return entry[table[kept]], kept
        if rounds > 2:
            # A round splits one state off a long chain. The distance to it splits all the others.
            graph = reversed_graph(columns) if graph is None else graph
            split_off = 2 * np.bincount(finer)[finer] <= np.bincount(classes)[classes]
            marks = distances(graph, np.flatnonzero(split_off))
        classes = finer
    raise limits.too_large()
