"""Telling a log's commands and switches, which are known exactly, from its noisy readings."""

from collections.abc import Iterable, Mapping

import numpy as np

from jaxfd.logic.monitor import Monitor
from jaxfd.logic.tree import Node, names, walk

STEADY, FLICKER = 0.9, 0.2
"""The share of its steps at which a setting stays as it was, and the most of its changes that may
be undone within three steps."""


def only_exact(formulas: Iterable[Node]) -> list[str]:
    """The signals that stand as conditions or in equations, which no noisy level could meet."""
    return names(*(node for node in walk(*formulas) if node.op in ("flag", "==", "!=")))


def looks_exact(name: str, values: np.ndarray, monitors: Mapping[str, Monitor]) -> bool:
    """Whether a column is a setting that seldom changes, or is compared with 0 and is often off.

    A rounded reading also stays as it was, but flickers between neighbouring values.
    """
    values = values[~np.isnan(values)]
    if not len(values):
        return False
    changes = np.flatnonzero(np.diff(values))
    undone = (np.diff(changes) <= 3) & (values[changes[:-1]] == values[changes[1:] + 1])
    if len(changes) <= (1 - STEADY) * len(values) and undone.sum() <= FLICKER * len(changes):
        return True
    compared = any(0 in monitor.limits().get(name, ()) for monitor in monitors.values())
    off = values == 0
    stays_off = (off[1:] & off[:-1]).sum() >= max(0.8 * off.sum(), 3)
    return bool(compared and stays_off and values.min() == 0)
