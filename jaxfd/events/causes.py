"""A plant watched for one target, and for each thing that can cause it."""

from dataclasses import replace

import numpy as np

from jaxfd.detect.smoother import Subject
from jaxfd.events.automaton import Automaton
from jaxfd.events.requirements import VIOLATED, letters_of, live_locations, monitor_table
from jaxfd.events.targets import Target, Watched, at_their_events, watch
from jaxfd.logic.causes import Blame


def watch_causes(plant: Automaton, target: Target, restarts: bool) -> tuple[Watched, Subject]:
    """The occurrences are the target's and then, if it has several causes, those of each.

    Unless it `restarts`, a cause occurs only at the target's first occurrence.
    """
    blame = target.monitor.blame(restarts) if target.monitor else None
    causes = (*(blame.causes if blame else ()), *target.faults)
    span = target.monitor.span if target.monitor else 0
    subject = Subject(restarts, causes, (), (1,) * len(causes), span)
    whole = Target(target.faults, blame.monitor, blame.onward) if blame else target
    if len(causes) == 1:
        return watch(plant, [whole]), subject

    watched = watch(plant, [whole, *(Target((name,)) for name in target.faults)])
    if blame:
        own = at_their_events(plant, replace(watched, occurrences=_broken(plant, watched, blame)))
        parts = watched.occurrences[:1], own.occurrences, watched.occurrences[1:]
        watched = replace(watched, occurrences=np.vstack(parts))
    return watched if restarts else _only_first(watched), subject


def _broken(plant: Automaton, watched: Watched, blame: Blame) -> np.ndarray:
    """Whether each conjunct is broken at each move."""
    kinds, columns, after = monitor_table(plant, blame.monitor)
    kind, location = kinds.of(plant.event, plant.target)[watched.row], watched.location
    violated = after[location[watched.source], columns[kind]] == VIOLATED
    sources = np.flatnonzero(live_locations(blame.monitor))[location[watched.source]]
    outcome = blame.outcome[sources, letters_of(blame.monitor, kinds)[kind]]
    sets = np.pad(blame.broken, [(0, 1), (0, 0)])  # The last is for no violation.
    return (sets[outcome].T & violated).astype(np.int8)


def _only_first(watched: Watched) -> Watched:
    """A second copy of the plant, in which nothing occurs, takes over at the first occurrence."""
    size, occurs = len(watched.state), watched.occurrences > 0
    return Watched(
        np.tile(watched.state, 2),
        np.pad(watched.first, (0, size)),
        np.hstack([watched.source, watched.source + size]),
        np.hstack([watched.target + size * occurs[0], watched.target + size]).astype(np.int32),
        np.tile(watched.row, 2),
        np.pad(occurs.astype(np.int8), [(0, 0), (0, len(watched.row))]),
        np.tile(watched.location, 2),
    )
