"""The blocks of a platform's matrices Φ(y) that a replay needs, by sparse solves in float64."""

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu

from jaxfd.events.automaton import Automaton
from jaxfd.events.filtering.model import model_of
from jaxfd.events.sensor import Platform

_LEAK = 1e-13
"""The chance that any silent path just ends, which makes I - E regular if some never do."""


class Halves:
    """Copies of a plant side by side: one whole for Φᶠᶠ, then one for each Φᴺᴺ without its event.

    They are solved as one system, whose pattern is the same for every platform.
    """

    def __init__(self, plant: Automaton, special: np.ndarray):
        model = model_of(plant, Platform(plant, ()), special)
        allowed = np.vstack([np.ones_like(model.special[:1]), ~model.special])
        self.copy, row = np.nonzero(allowed & (model.probability > 0))
        self.copies, self.initial = len(allowed), model.initial
        self.states = self.copies * len(self.initial)
        self.source = model.source[row] + self.copy * len(self.initial)
        self.event, self.target = model.event[row], model.target[row]
        self.probability = model.probability[row]
        moves = self.source * self.states + self.target + self.copy * len(self.initial)
        diagonal = np.arange(self.states) * (self.states + 1)
        entries, self._entry = np.unique(np.append(moves, diagonal), return_inverse=True)
        first = np.searchsorted(entries, np.arange(self.states + 1) * self.states)
        self._pattern = (entries % self.states).astype(np.int32), first.astype(np.int32)

    def blocks(
        self, placed: Platform, symbols: np.ndarray, origins: np.ndarray, ends: np.ndarray
    ) -> np.ndarray:
        """Equation (9), Φ(y) = (I - E)⁻¹ Y(y), between sets of slots.

        Args:
            placed: the sensors.
            symbols: the y.
            origins: sets of states to leave from, filled up with -1. One more comes before them:
                the start, whose slot 0 stands for π₀.
            ends: for each symbol, the set of states that it can enter.

        Returns:
            (origins, symbols, copies, slots, slots + 1), where the last column is the row's sum.
        """
        size, slots = len(self.initial), ends.shape[1]
        starts = np.zeros((self.copies, size + 1, (1 + len(origins)) * slots))
        starts[:, :size, 0], starts[:, origins.ravel(), slots + np.arange(origins.size)] = (
            self.initial,
            1,
        )
        visits = self._silent_visits(placed.silence, starts[:, :size].reshape(self.states, -1))

        output = placed.table[:, symbols]
        move, symbol = np.nonzero((output > 0)[self.event])
        slot = np.zeros((len(symbols), size + 1), int)
        slot[np.arange(len(symbols))[:, None], ends] = np.arange(slots)
        row = (self.copy[move] * len(symbols) + symbol) * (slots + 1)
        row = np.append(row + slot[symbol, self.target[move]], row + slots)
        weight = np.tile(self.probability[move] * output[self.event[move], symbol], 2)
        shape = self.copies * len(symbols) * (slots + 1), self.states
        reported = sparse.coo_array((weight, (row, np.tile(self.source[move], 2))), shape)
        paths = (reported @ visits).reshape(self.copies, len(symbols), slots + 1, -1, slots)
        return paths.transpose(3, 1, 0, 4, 2)

    def _silent_visits(self, silence: np.ndarray, starts: np.ndarray) -> np.ndarray:
        """(I - E)⁻ᵀ starts. Pivots on the diagonal change no sign, so a 0 stays exactly 0."""
        terms = np.append(-self.probability * silence[self.event], np.full(self.states, 1 + _LEAK))
        matrix = sparse.csc_array((np.bincount(self._entry, terms), *self._pattern))
        return splu(matrix, diag_pivot_thresh=0, options={"SymmetricMode": True}).solve(starts)
