"""A plan for solving x (I - E) = b on a large sparse graph, from its pattern alone.

This is a sparse LU factorisation arranged for arrays. Each round eliminates many states at once,
no two of them neighbours, and the *core* that is left is solved as a dense matrix.
"""

from typing import NamedTuple

import numpy as np

from jaxfd.events.composition import spans
from jaxfd.events.filtering.sweeps import BLOCK

_MOVE_COST = 4  # One sparse move takes about as long as this many entries of the core.
_SHARE = 0.3  # A round chooses among this share of the states, those that make least fill.
_MAX_WORK = 30_000_000  # Moves handled over all rounds, which bounds a plan's time and memory.
_MAX_ROUNDS = 150


class Graph(NamedTuple):
    """Distinct moves between different states, sorted by source."""

    source: np.ndarray
    target: np.ndarray


class Merge(NamedTuple):
    """Where a list of moves goes in a `Graph`: `place` is one past the end for a loop."""

    source: np.ndarray
    place: np.ndarray
    graph: Graph


class Round(NamedTuple):
    """The elimination of states that are not neighbours, as indices of the graph's moves.

    The next graph is the `kept` moves, then each move `first` followed by its `second`.
    """

    states: np.ndarray
    entering: np.ndarray
    leaving: np.ndarray
    kept: np.ndarray
    first: np.ndarray
    second: np.ndarray
    merge: Merge


class Plan(NamedTuple):
    """How the given moves make the first graph, the rounds, and the states that are left."""

    merge: Merge
    rounds: list[Round]
    core: np.ndarray


def make_plan(source: np.ndarray, target: np.ndarray, states: int) -> Plan:
    """Add rounds for as long as they make a solve cheaper."""
    first = _merge(source, target, states)
    graph, remaining, work = first.graph, np.ones(states, bool), 0
    rounds: list[Round] = []
    random = np.random.default_rng(0)
    while (left := int(remaining.sum())) and len(rounds) < _MAX_ROUNDS:
        chosen = _independent_states(graph, remaining, random)
        work += len(graph.source) + int(_fill(graph, states)[chosen].sum())
        moves = chosen[graph.source].sum() + chosen[graph.target].sum() + BLOCK
        if work > _MAX_WORK or _MOVE_COST * moves > left**2 - (left - int(chosen.sum())) ** 2:
            break
        rounds.append(_eliminate(graph, chosen))
        graph, remaining = rounds[-1].merge.graph, remaining & ~chosen
    return Plan(first, rounds, np.flatnonzero(remaining))


def _merge(source: np.ndarray, target: np.ndarray, states: int) -> Merge:
    loop = states * states
    keys = np.append(
        np.where(source == target, loop, source.astype(np.int64) * states + target), loop
    )
    keys, place = np.unique(keys, return_inverse=True)
    graph = Graph(*np.array(np.divmod(keys[:-1], states), np.int32))
    return Merge(source, place[:-1].astype(np.int32), graph)


def _fill(graph: Graph, states: int) -> np.ndarray:
    """The moves that eliminating each state would make."""
    return np.bincount(graph.source, minlength=states) * np.bincount(graph.target, minlength=states)


def _independent_states(
    graph: Graph, remaining: np.ndarray, random: np.random.Generator
) -> np.ndarray:
    """States that make little fill, no two of them neighbours."""
    fill = _fill(graph, len(remaining))
    rank = fill + random.random(len(fill))
    free = remaining & (fill <= np.quantile(fill[remaining], _SHARE))
    chosen = np.zeros_like(free)
    for _ in range(3):
        source, target = (end[free[graph.source] & free[graph.target]] for end in graph)
        best = free.copy()
        best[np.where(rank[source] > rank[target], source, target)] = False
        chosen |= best
        free &= ~best
        free[target[best[source]]] = free[source[best[target]]] = False
    return chosen


def _eliminate(graph: Graph, chosen: np.ndarray) -> Round:
    source, target = graph
    entering, leaving = np.flatnonzero(chosen[target]), np.flatnonzero(chosen[source])
    kept = np.flatnonzero(~chosen[source] & ~chosen[target])
    owner, second = spans(*np.searchsorted(source, [target[entering], target[entering] + 1]))
    first = entering[owner]
    merge = _merge(source[np.append(kept, first)], target[np.append(kept, second)], len(chosen))
    moves = (index.astype(np.int32) for index in (entering, leaving, kept, first, second))
    return Round._make((chosen, *moves, merge))
