"""A plant, its sensors and its special events as plain arrays."""

from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from jaxfd.core.arrays import is_traced, round_up
from jaxfd.events.automaton import SUM_TOLERANCE, Automaton, group_sums, in_float64
from jaxfd.events.filtering.silence import Paths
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

    source: Any
    event: Any
    target: Any
    probability: Any
    initial: Any
    table: Any
    silence: Any
    possible: Any
    silent: Any
    special: Any
    valid: Any

    def moves(self, special: Any) -> Paths:
        """The transitions' probabilities, split by one row of `special`."""
        return Paths(self.probability * ~special, self.probability * special)

    def exits(self) -> Any:
        """The probability that each state's next event is reported."""
        reported = self.probability * self.table.sum(1)[self.event]
        return group_sums(reported, self.source, len(self.initial))

    def touched(self, end: np.ndarray) -> np.ndarray:
        """Whether a state is the `end` (source or target) of a symbol's move, by symbol."""
        shape = len(self.table), len(self.initial)
        by_event = sparse.csr_array((np.ones(len(self.event)), (self.event, end)), shape)
        return (sparse.csr_array(self.possible.T) @ by_event).toarray() > 0


def model_of(plant: Automaton, platform: Platform, special: np.ndarray) -> Model:
    """Gather the arrays, for the indices of the special events."""
    plant = in_float64(plant)
    totals = group_sums(plant.probability, plant.source, len(plant.states))
    outputs = platform.table.sum(1) + platform.silence
    valid = True
    for values in (plant.probability, plant.initial, platform.table, platform.silence):
        valid = valid & (values >= -1e-7).all()
    for sums in (totals, plant.initial.sum(), outputs):
        valid = valid & (abs(sums - 1) <= 2 * SUM_TOLERANCE).all()
    symbols = len(platform.symbols)
    width = round_up(max(symbols, min(len(plant.events), 63)) + 1, 16)
    width = symbols + 1 if is_traced(totals, outputs) else width
    widen = (0, 0), (0, width - symbols)
    xp = platform.table.__array_namespace__()
    return Model(
        plant.source,
        plant.event,
        plant.target,
        plant.probability / totals[plant.source],
        plant.initial / plant.initial.sum(),
        xp.pad(platform.table / outputs[:, None], widen),
        platform.silence / outputs,
        np.pad(platform.possible, widen),
        platform.silent,
        special[:, None] == plant.event,
        valid,
    )
