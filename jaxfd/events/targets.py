"""What a detector looks for in an event plant: faults, classes of faults, and violations."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jaxfd.core.arrays import is_traced, namespace
from jaxfd.core.names import as_names
from jaxfd.core.pytrees import Structure
from jaxfd.core.types import Array
from jaxfd.events.automaton import Automaton, can_happen, check_plant
from jaxfd.events.composition import MAX_COMPONENTS, MAX_STATES, MAX_TRANSITIONS, check_size
from jaxfd.events.graphs import Budget, Leaving, explore
from jaxfd.events.requirements import BROKEN, VIOLATED, broken_assumption, letters_of, monitor_table
from jaxfd.logic.monitor import Monitor

Faults = str | Iterable[str] | Mapping[str, str | Iterable[str]] | None
Requirements = Monitor | Mapping[str, Monitor] | None

UNKNOWN = -1
"""The source of a simulated run's first transition, which is not recorded."""


class Target(NamedTuple):
    """It occurs at each of its faults, which are events or labels, and at each violation.

    After one, the monitor goes to its start, or `onward` as in `Blame`.
    """

    faults: tuple[str, ...] = ()
    monitor: Monitor | None = None
    onward: np.ndarray | None = None


def read_targets(
    plant: Automaton, faults: Faults, requirement: Requirements
) -> dict[str, Target] | Target:
    """One target, or a dict if either argument is one. A part with no name is then "fault"."""
    check_plant(plant)
    classes = faults if isinstance(faults, Mapping) else {} if faults is None else {None: faults}
    monitors = requirement if isinstance(requirement, Mapping) else {None: requirement}
    targets: dict[str | None, Target] = {}
    for name, members in classes.items():
        if isinstance(members, Monitor):
            raise ValueError("`faults` takes names. Pass a requirement as `requirement=`")
        if not (names := tuple(dict.fromkeys(as_names(members)))):
            raise ValueError("a class of faults is empty. Name its events")
        plant.check_names(names, "the fault")
        targets[name] = Target(names)
    for name, monitor in monitors.items() if requirement is not None else ():
        if not isinstance(monitor, Monitor):
            raise ValueError(f"a requirement comes from fd.ltl or fd.Monitor, not {monitor!r}")
        targets[name] = targets.get(name, Target())._replace(monitor=monitor)
    if not targets:
        raise ValueError("there is nothing to detect: give `faults` or a `requirement`")
    if list(targets) == [None]:
        return targets[None]
    named = {"fault" if name is None else str(name): each for name, each in targets.items()}
    if len(named) < len(targets):
        raise ValueError('the name "fault" is taken. Give both arguments as dicts')
    return named


@dataclass(frozen=True, eq=False)
class Watched(Structure):
    """A plant with any monitors running beside it, and what occurs at each of its moves.

    Attributes:
        state: the plant's own part of each state.
        first: whether all the monitors are at their start in it.
        source, target: those of each move.
        row: the plant's transition behind each move.
        occurrences: how often each target occurs at each move: (targets, moves).
        location: the last monitor's part of each state.
    """

    state: np.ndarray
    first: np.ndarray
    source: np.ndarray
    target: np.ndarray
    row: np.ndarray
    occurrences: np.ndarray
    location: np.ndarray


def watch(plant: Automaton, targets: Sequence[Target]) -> Watched:
    """Find where the targets occur. What follows an event at once occurs at that event."""
    moves = plant.event, plant.source, plant.target
    found = np.array([_at_faults(plant, each.faults, *moves) for each in targets], np.int8)
    states, rows = np.arange(len(plant.states)), np.arange(len(plant.source))
    found = found.reshape(-1, len(rows))
    watched = Watched(states, states >= 0, plant.source, plant.target, rows, found, 0 * states)
    for index, each in enumerate(targets):
        if each.monitor is not None:
            watched = _with_monitor(watched, plant, each, index)
    return at_their_events(plant, watched)


def at_their_events(plant: Automaton, watched: Watched) -> Watched:
    """Move what occurs at once after an event to that event, in place."""
    resting = _settled(plant)[watched.state]
    for raw in watched.occurrences:
        owed = _owed(raw, watched.source, watched.target, resting)
        raw += owed[watched.target] - owed[watched.source]
    return watched


def faults_along(plant: Automaton, faults: Sequence[str], events: Array, states: Array) -> Array:
    """How often some faults occur at each event of simulated runs, as `watch` has it."""
    xp = namespace(events, states)
    sources = xp.insert(states[..., :-1], 0, UNKNOWN, axis=-1)
    owed = xp.asarray(np.pad(owed_in(plant, faults), (0, 1)))
    return _at_faults(plant, faults, events, sources, states) + owed[states] - owed[sources]


def fault_moves(plant: Automaton, fault: str) -> np.ndarray:
    """Whether each transition has an event, or enters a label from outside."""
    return np.asarray(_at_faults(plant, [fault], plant.event, plant.source, plant.target) > 0)


def owed_in(plant: Automaton, faults: Sequence[str]) -> np.ndarray:
    """How often some faults are sure to follow at once, from each state."""
    raw = _at_faults(plant, faults, plant.event, plant.source, plant.target)
    return _owed(raw, plant.source, plant.target, _settled(plant))


def target_along(
    plant: Automaton, target: Target, events: np.ndarray, states: np.ndarray
) -> np.ndarray:
    """The same for any target, on a batch of runs."""
    found = np.asarray(faults_along(plant, target.faults, events, states))
    if target.monitor is None:
        return found
    kinds, letter, after = monitor_table(plant, target.monitor)
    kind, runs = np.asarray(kinds.of(events, states)), np.arange(len(events))
    steps = np.maximum.accumulate(np.where(kinds.at_once[kind], 0, np.arange(kind.shape[1])), 1)
    location = np.zeros(len(events), int)
    for letters, step in zip(letter[kind].T, steps.T, strict=True):
        location = after[location.clip(0), letters]
        found[runs, step] += location == VIOLATED
    return found


def resting_states(plant: Automaton) -> np.ndarray:
    """The state that each leads to at once, past the special events of attached patterns."""
    after = np.arange(len(plant.states), dtype=np.int32)
    forced = (plant.urgent & (np.bincount(plant.source) == 1))[plant.source]
    after[plant.source[forced]] = plant.target[forced]
    for _ in range(MAX_COMPONENTS.bit_length()):
        after = after[after]
    return after


def _at_faults(
    plant: Automaton, faults: Sequence[str], event: Array, source: Array, target: Array
) -> Array:
    """A label is a fault where a transition enters it from outside."""
    xp, labels = namespace(event), [name for name in faults if name in plant.skeleton.labels]
    inside = np.zeros(len(plant.states) + 1, bool)
    for label in labels:
        inside[plant.skeleton.labels[label]] = True
    if labels and not is_traced(plant.initial) and np.asarray(plant.initial)[inside[:-1]].any():
        raise ValueError(
            f"the plant can start in {' or '.join(labels)}, and a fault is something that happens. "
            "Give it a first state with no such label"
        )
    events = plant.event_indices([name for name in faults if name not in labels], "the fault")
    entering = xp.asarray(inside)[target] & ~xp.asarray(inside)[source]
    return (xp.isin(event, events) | entering).astype(np.int32)


def _settled(plant: Automaton) -> np.ndarray:
    """The states that no event leads through at once. None leads to the start of a run."""
    return ~plant.urgent | (not is_traced(plant.initial) and can_happen(plant.initial))


def _owed(raw: Array, source: np.ndarray, target: np.ndarray, resting: np.ndarray) -> np.ndarray:
    """The occurrences that are sure to follow at once, from each state."""
    owed, rows = np.zeros(len(resting), np.int8), np.flatnonzero(~resting[source])
    for _ in range(MAX_COMPONENTS if len(rows) else 0):
        least = np.where(resting, 0, MAX_COMPONENTS).astype(np.int8)
        np.minimum.at(least, source[rows], raw[rows] + owed[target[rows]])
        if np.array_equal(least, owed):
            break
        owed = least
    return owed


def _with_monitor(watched: Watched, plant: Automaton, target: Target, index: int) -> Watched:
    """The pairs of a state and a location that can be reached. A violation restarts the monitor."""
    assert target.monitor is not None
    kinds, letter, after = monitor_table(plant, target.monitor)
    kind, size = kinds.of(plant.event, plant.target)[watched.row], len(watched.state)
    letters, read = letter[kind], letters_of(target.monitor, kinds)[kind]
    onward = 0 * target.monitor.table if target.onward is None else target.onward
    refusal = (
        f"the plant with its requirement would pass the limit of {MAX_STATES:,} states or "
        f"{MAX_TRANSITIONS:,} transitions. Use shorter bounds, and one requirement a filter"
    )
    possible = can_happen(plant.probability)[watched.row]
    leaving = Leaving(watched.source, possible, size, Budget(3 * MAX_TRANSITIONS, refusal))

    def successors(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        location, state = np.divmod(keys, size)
        position, move = leaving(state)
        then = after[location[position], letters[move]].astype(np.int64)
        for entered in watched.target[move[then == BROKEN]][:1]:
            raise broken_assumption(plant.states[watched.state[entered]])
        goes_on = np.where(then == VIOLATED, onward[location[position], read[move]], then)
        key = goes_on * size + watched.target[move]
        return position, key, np.array([move, then == VIOLATED])

    starts = watched.first & can_happen(plant.initial)[watched.state]
    graph = explore(np.flatnonzero(starts), successors)
    check_size(len(graph.keys), len(graph.source))
    (move, violated), (location, state) = graph.tags, np.divmod(graph.keys, size)
    occurrences = watched.occurrences[:, move]
    occurrences[index] += violated
    first = np.arange(len(state)) < graph.starts
    entered = graph.target.astype(np.int32)
    return Watched(
        watched.state[state], first, graph.source, entered, watched.row[move], occurrences, location
    )
