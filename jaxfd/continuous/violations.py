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
        restarts: whether a violation leads on as the first row does, and not to the fault.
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
    lasting = plant.after_fault is not None
    conjuncts = blame.causes if blame else ()
    sets = np.vstack([np.zeros(len(conjuncts), bool), *(blame.broken if blame else ())])
    outcome = 1 + blame.outcome if blame else np.zeros(table.shape[1:], int)

    # A way is a mode and a set of conjuncts. The modes that need not be told apart come last.
    told = np.isin(np.arange(modes), plant.fault_modes) | (not restarts)
    ways = np.where(told, np.arange(modes), modes)[:, None, None] * len(sets) + outcome
    entering = (table == fault) & (np.arange(rows) != fault)[:, None]
    found, index = np.unique(ways[entering], return_inverse=True)
    mode, conjunct_set = np.divmod(found, len(sets))
    table = np.pad(table, [(0, 0), (0, len(found)), (0, 0)], constant_values=fault or 0)
    table[:, :rows][entering] = rows + index

    causes = np.hstack([sets[conjunct_set], mode[:, None] == np.array(plant.fault_modes, int)])
    names = () if restarts else plant.mode_names
    marks = np.zeros((table.shape[1], CAUSES + causes.shape[1] + len(names)), bool)
    marks[rows:, CAUSES:] = np.hstack([causes, mode[:, None] == np.arange(len(names))])
    marks[rows:, [VIOLATED, UNDER_WAY]] = True
    steps = _distances(table, [rows + np.flatnonzero(own) for own in causes.T])
    marks[:, UNDER_WAY] |= (steps < steps[:, :1]).any(0)
    again = restarts and not lasting
    if broken is not None:
        marks[broken, BROKEN] = True
    if again:
        table[:, [*range(rows, table.shape[1]), *([] if broken is None else [broken])]] = table[
            :, :1
        ]

    recurrence = tuple(np.nan_to_num(steps[:, 0], posinf=1).astype(int).tolist())
    faults = tuple(plant.mode_names[i] for i in plant.fault_modes)
    subject = Subject(restarts, (*conjuncts, *faults), names, recurrence, span, lasting)
    return Violations(subject, again, table, marks)


def _distances(table: np.ndarray, goals: list[np.ndarray]) -> np.ndarray:
    """The fewest steps from each row to each set of rows."""
    back, never = reversed_graph(np.hstack([*table])), np.full(table.shape[1], -1)
    found = np.array([distances(back, own) if len(own) else never for own in goals])
    return np.where(found < 0, np.inf, found)
