"""The likeliest sequence of events behind a log of symbols, silent ones included.

It is the shortest path through one copy of the plant for each symbol, where a move costs minus its
log probability. Silent moves stay within a copy, and a report leads to the next. The copies are
searched a block at a time: forward for the costs, and once more backward for the path.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import dijkstra

from jaxfd.core.types import Array
from jaxfd.detect.explanation import Story
from jaxfd.events.automaton import Automaton
from jaxfd.events.filtering.model import PlantArrays

BLOCK = 2**20
"""About the most moves in one block."""


class _Moves(NamedTuple):
    """The likeliest move from each state to each other, in order. `row` is that in the model."""

    source: np.ndarray
    target: np.ndarray
    cost: np.ndarray
    row: np.ndarray


class _Reached(NamedTuple):
    states: np.ndarray
    costs: np.ndarray


class _Search:
    def __init__(self, model: PlantArrays, symbols: np.ndarray):
        self.size, self._model = len(model.initial), model
        self._silent = self._moves(model.silence)
        self._reported = {y: self._moves(model.table[:, y]) for y in np.unique(symbols).tolist()}

    def _moves(self, by_kind: Array) -> _Moves:
        model = self._model
        chances = np.asarray(model.probability) * np.asarray(by_kind)[model.kind]
        rows = np.flatnonzero(chances > 0)
        rows = rows[np.argsort(-chances[rows], kind="stable")]
        pairs = model.source[rows].astype(np.int64) * self.size + model.target[rows]
        rows = rows[np.unique(pairs, return_index=True)[1]]
        return _Moves(model.source[rows], model.target[rows], -np.log(chances[rows]), rows)

    def through(self, start: _Reached, symbols: np.ndarray) -> tuple[_Reached, np.ndarray]:
        """The states after some symbols, and the node before each on its shortest path."""
        size, count = self.size, len(symbols)
        origin, copies = size * (count + 1), size * np.arange(count)[:, None]
        edges = [(np.full(len(start.states), origin), start.states, start.costs)]
        layers = [(self._silent, copies, 0)]
        layers += [(self._reported[y], copies[symbols == y], size) for y in set(symbols.tolist())]
        for moves, at, onward in layers:
            costs = np.tile(moves.cost, len(at))
            edges.append(((at + moves.source).ravel(), (at + onward + moves.target).ravel(), costs))
        source, target, cost = map(np.concatenate, zip(*edges, strict=True))
        # A cost of 0 would be taken for no edge.
        ends = source.astype(np.int32), target.astype(np.int32)
        graph = sparse.csr_array((cost.clip(1e-300), ends), (origin + 1, origin + 1))
        costs, before = dijkstra(graph, indices=origin, return_predecessors=True)
        last = costs[origin - size : origin]
        states = np.flatnonzero(last < np.inf)
        return _Reached(states, last[states] - last.min()), before

    def rows(self, nodes: np.ndarray, symbols: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The row of each move along a path, and the symbol that it comes at or before."""
        copy, state = np.divmod(nodes, self.size)
        pairs, rows = state[:-1] * self.size + state[1:], np.zeros(len(nodes) - 1, int)
        said = np.where(np.diff(copy) > 0, symbols[copy[:-1]], -1)
        for symbol in set(said.tolist()):
            moves, own = self._reported.get(symbol, self._silent), said == symbol
            known = moves.source.astype(np.int64) * self.size + moves.target
            rows[own] = moves.row[np.searchsorted(known, pairs[own])]
        return rows, copy[:-1]


def likeliest_story(plant: Automaton, model: PlantArrays, symbols: np.ndarray) -> Story:
    """That of a log which the model allows, with -1 where there is no report.

    The model's moves are the plant's transitions, and then any false reports.
    """
    steps = np.flatnonzero(symbols >= 0)
    search, length = _Search(model, symbols[steps]), max(BLOCK // len(model.source), 1)
    blocks = [steps[first : first + length] for first in range(0, len(steps), length)]
    states = np.flatnonzero(model.initial)
    reached = [_Reached(states, -np.log(np.asarray(model.initial)[states]))]
    for block in blocks:
        reached.append(search.through(reached[-1], symbols[block])[0])

    state, found = reached[-1].states[reached[-1].costs.argmin()], [np.zeros((2, 0), int)]
    for block, start in zip(blocks[::-1], reached[-2::-1], strict=True):
        before, nodes = search.through(start, symbols[block])[1], [len(block) * search.size + state]
        while (node := before[nodes[-1]]) != len(before) - 1:
            nodes.append(node)
        rows, copies = search.rows(np.array(nodes[::-1], np.int64), symbols[block])
        state = nodes[-1]
        found.append(np.array([rows, block[copies]]))
    rows, at = np.hstack(found[::-1])
    real = rows < len(plant.event)
    return Story(tuple(plant.events[event] for event in plant.event[rows[real]].tolist()), at[real])
