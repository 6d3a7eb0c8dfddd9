"""A requirement over a plant's events and labels, as a table of where each transition leads."""

from typing import NamedTuple

import jax
import numpy as np

from jaxfd.events.automaton import Automaton
from jaxfd.events.kinds import Kinds
from jaxfd.logic.monitor import Monitor

VIOLATED, BROKEN = -1, -2
"""In place of a location: the requirement is violated, or its assumption is broken."""


class MonitorTable(NamedTuple):
    """Each event is one step, at which its name and the labels of the state it enters are true.

    The special event of an attached pattern is no step, unless the requirement names it.

    Attributes:
        kinds: what the requirement tells apart.
        letter: each kind's column of `after`. Column 0 leaves every location as it is.
        after: the next location, by location and column. The monitor starts in location 0.
    """

    kinds: Kinds
    letter: np.ndarray
    after: np.ndarray


def monitor_table(plant: Automaton, monitor: Monitor) -> MonitorTable:
    """Read a requirement's signals as the plant's events and labels."""
    plant.check_names(monitor.signals, "the requirement's signal")
    kinds = Kinds(plant, monitor.signals)
    letters, live = letters_of(monitor, kinds), live_locations(monitor)
    number = np.zeros(len(live), np.int32)
    for location, code in (monitor.fault, VIOLATED), (monitor.assumption_broken, BROKEN):
        if location is not None:
            number[location] = code
    if not live[monitor.initial]:
        raise ValueError("the requirement is broken before any event. Check the formula")
    number[live] = np.arange(live.sum())
    used, column = np.unique(letters, return_inverse=True)
    after = np.column_stack([number[live], number[monitor.table[live][:, used]]])
    named = plant.event_indices([name for name in monitor.signals if name not in kinds.labels])
    steps = ~kinds.at_once | np.isin(kinds.event, named)
    moving = (after != after[:, :1]).any(0)[column + 1]
    return MonitorTable(kinds, np.where(steps & moving, column + 1, 0), after)


def letters_of(monitor: Monitor, kinds: Kinds) -> np.ndarray:
    """What a monitor reads at each kind of transition."""
    every = np.arange(len(kinds))
    signals = {name: np.isin(every, kinds.where(name)) for name in monitor.signals}
    with jax.core.eval_context():
        letters = np.broadcast_to(monitor.letter(signals), len(kinds))
        defined = np.broadcast_to(monitor.defined(signals), len(kinds))
    for kind in every[~defined][:1]:
        names = " and ".join(name for name, true in signals.items() if true[kind])
        raise ValueError(f"{names} can be true at once, so the requirement cannot be `exclusive`")
    return letters


def live_locations(monitor: Monitor) -> np.ndarray:
    """Whether each location is neither the fault nor the broken assumption."""
    ends = [monitor.fault, monitor.assumption_broken]
    return ~np.isin(np.arange(len(monitor.locations)), [end for end in ends if end is not None])


def broken_assumption(state: str) -> ValueError:
    """The refusal of a plant that can do what the requirement assumes it cannot."""
    return ValueError(
        f"the plant can break the requirement's assumption, on its way to {state!r}. "
        "Assume only what the plant does"
    )
