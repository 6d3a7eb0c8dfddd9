"""A monitor with one more row for each way of being violated, which it is in for just one step."""

from dataclasses import dataclass

import numpy as np

from jaxfd.continuous.system import Plant
from jaxfd.core.pytrees import Structure
from jaxfd.detect.smoother import BROKEN, CAUSES, UNDER_WAY, VIOLATED, Subject
from jaxfd.logic.causes import Blame
from jaxfd.logic.tables import distances, reversed_graph


@dataclass(frozen=True, eq=False)
class Violations(Structure):
    """The rows of such a monitor.

    Attributes:
        subject: the requirement.
        restarts: whether a violation leads on, and not to the fault.
        table: as in `Block`, with the new rows last.
        marks: (rows, columns): where each row counts in a tally.
    """

    subject: Subject
    restarts: bool
    table: np.ndarray
    marks: np.ndarray


def violations_of(
    plant: Plant,
    table: np.ndarray,
    ends: tuple[int | None, ...],
    blame: Blame | None,
    span: int,
    restarts: bool,
) -> Violations:
    """Those of a `Block`'s table, whose `ends` are its fault and its broken assumption.

    Entering a fault mode is a cause too. Unless it `restarts`, it tells all modes apart.
    """
    (fault, broken), (modes, rows, _) = ends, table.shape
    conjuncts, again = blame.causes if blame else (), restarts and plant.after_fault is None
    sets = np.vstack([np.zeros(len(conjuncts), bool), *(blame.broken if blame else ())])
    outcome = onward = np.zeros(table.shape[1:], int)
    if blame is not None:
        outcome = 1 + blame.outcome
        onward = again * np.where(outcome, blame.onward, blame.monitor.table)

    # A way is a mode, a set of conjuncts and where it leads. Modes that are not told apart are -1.
    told = np.isin(np.arange(modes), plant.fault_modes) | (not restarts)
    parts = np.where(told, np.arange(modes), -1)[:, None, None], outcome, onward
    entering = (table == fault) & (np.arange(rows) != fault)[:, None]
    ways = np.stack(np.broadcast_arrays(*parts), -1)[entering]
    found, index = np.unique(ways, axis=0, return_inverse=True)
    mode, conjunct_set, leads = found.T
    table = np.pad(table, [(0, 0), (0, len(found)), (0, 0)], constant_values=fault or 0)
    table[:, :rows][entering] = rows + index.ravel()

    causes = np.hstack([sets[conjunct_set], mode[:, None] == np.array(plant.fault_modes, int)])
    names = () if restarts else plant.mode_names
    marks = np.zeros((table.shape[1], CAUSES + causes.shape[1] + len(names)), bool)
    marks[rows:, CAUSES:] = np.hstack([causes, mode[:, None] == np.arange(len(names))])
    marks[rows:, [VIOLATED, UNDER_WAY]] = True
    if broken is not None:
        marks[broken, BROKEN] = True
        table[:, broken] = table[:, 0 if again else broken]
    if again:
        table[:, rows:] = table[:, leads]
    steps = _distances(table, [rows + np.flatnonzero(own) for own in causes.T])
    marks[:, UNDER_WAY] |= (steps < steps[:, :1]).any(0)

    apart = np.where(causes.T, steps[:, leads], np.inf).min(1, initial=span + 1)
    faults = tuple(plant.mode_names[i] for i in plant.fault_modes)
    recurrence, lasting = tuple(apart.astype(int).tolist()), plant.after_fault is not None
    subject = Subject(restarts, (*conjuncts, *faults), names, recurrence, span, lasting)
    return Violations(subject, again, table, marks)


def _distances(table: np.ndarray, goals: list[np.ndarray]) -> np.ndarray:
    """The fewest steps from each row to each set of rows."""
    back, never = reversed_graph(np.hstack([*table])), np.full(table.shape[1], -1)
    found = np.array([distances(back, own) if len(own) else never for own in goals])
    return np.where(found < 0, np.inf, found).reshape(len(goals), table.shape[1])
