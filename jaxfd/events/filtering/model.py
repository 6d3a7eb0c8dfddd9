"""A plant, its sensors and its special events as plain arrays."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from jaxfd.core.arrays import is_traced, namespace, round_up
from jaxfd.core.types import Array
from jaxfd.events.automaton import SUM_TOLERANCE, Automaton, group_sums, in_float64
from jaxfd.events.filtering.moves import Moves, Paths
from jaxfd.events.sensor import Platform


class Model(NamedTuple):
    """What the matrices Φ(y) are built from. Probabilities are NumPy float64 unless traced.

    Attributes:
        source, event, target, probability: the transitions, with rows that sum to exactly 1.
        initial: π₀.
        table: b(σ, y), widened by symbols that never occur. There is at least one such, and the
            width is the same for most platforms on a plant, so that they share compiled code.
        silence: b(σ, ε).
        possible, silent: where `table` and `silence` may be above 0, which is never traced.
        special: whether each transition has each special event: (special events, transitions).
        valid: whether all of these are probabilities.
    """

    source: np.ndarray
    event: np.ndarray
    target: np.ndarray
    probability: Array
    initial: Array
    table: Array
    silence: Array
    possible: np.ndarray
    silent: np.ndarray
    special: np.ndarray
    valid: Array

    def moves(self, rows: np.ndarray, chance: Array | float = 1.0) -> list[Moves]:
        """Some transitions, each times a chance, as split by each special event or else by none."""
        weight = self.probability[rows] * chance
        specials = self.special[:, rows] if len(self.special) else np.zeros((1, len(rows)), bool)
        source, target = self.source[rows], self.target[rows]
        return [Moves(source, target, Paths(weight * ~f, weight * f)) for f in specials]

    def silent_moves(self) -> list[Moves]:
        """E of equation (9), the moves that go unreported, split in the same way."""
        rows = np.flatnonzero(self.silent[self.event])
        return self.moves(rows, self.silence[self.event[rows]])

    def exits(self) -> Array:
        """The probability that each state's next event is reported."""
        reported = self.probability * self.table.sum(1)[self.event]
        return group_sums(reported, self.source, len(self.initial))

    def entered(self) -> np.ndarray:
        """(symbols, states): whether the plant can be in the state just after the symbol."""
        shape = len(self.table), len(self.initial)
        by_event = sparse.csr_array((np.ones(len(self.event)), (self.event, self.target)), shape)
        return (sparse.csr_array(self.possible.T) @ by_event).toarray() > 0


def model_of(plant: Automaton, platform: Platform, special: np.ndarray) -> Model:
    """Gather the arrays, for the indices of the special events."""
    plant = in_float64(plant)
    totals = group_sums(plant.probability, plant.source, len(plant.states))
    outputs = platform.table.sum(1) + platform.silence
    numbers = plant.probability, plant.initial, platform.table, platform.silence
    xp, sums = namespace(numbers), (totals, plant.initial.sum(), outputs)
    checks = [xp.all(values >= -1e-7) for values in numbers]
    checks += [xp.all(xp.abs(total - 1) <= 2 * SUM_TOLERANCE) for total in sums]
    symbols = len(platform.symbols)
    width = round_up(max(symbols, min(len(plant.events), 63)) + 1, 16)
    width = symbols + 1 if is_traced(totals, outputs) else width
    widen = (0, 0), (0, width - symbols)
    return Model(
        plant.source,
        plant.event,
        plant.target,
        plant.probability / totals[plant.source],
        plant.initial / plant.initial.sum(),
        namespace(outputs).pad(platform.table / outputs[:, None], widen),
        platform.silence / outputs,
        np.pad(platform.possible, widen),
        platform.silent,
        special[:, None] == plant.event,
        xp.array(checks).all(),
    )
