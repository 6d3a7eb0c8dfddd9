"""Anomaly patterns, and how they become special events of a plant (sections V-C and V-D)."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from jaxfd.core.names import as_names
from jaxfd.events.automaton import Automaton, Skeleton
from jaxfd.events.composition import check_size, compose, synchronise
from jaxfd.logic.monitor import Monitor

MAX_LOCATIONS = 100_000
"""The most steps in a pattern, and the most locations of the automaton that follows it."""

_MATCHED, _BROKEN = -1, -2


class _Sequence(NamedTuple):
    steps: tuple[frozenset[str], ...]
    unless: frozenset[str]

    def advance(self, attempts: frozenset[int], event: str) -> frozenset[int]:
        """An attempt is the number of steps that it has taken. A new one may begin at any event."""
        taken = {done + 1 for done in attempts | {0} if event in self.steps[done]}
        if not self.unless:  # Then no attempt can overtake the furthest.
            return frozenset([max(taken | attempts, default=0)]) - {0}
        return frozenset(taken if event in self.unless else taken | attempts)


class Pattern:
    """An anomaly, as events that happen in order. `fd.attach` makes it a plant's special event.

    Args:
        steps: each an event, or a set of events of which any will do. Other events may come
            between them.
        unless: events that undo the steps taken so far, as the start of the next batch would.
            They undo nothing from before a `then`, nor an earlier repetition.

    Example:
        >>> skim = fd.Pattern("light", {"late", "early"}, unless="next_batch")
        >>> skim.at_least(3).then("shipped")
        <Pattern: 7 steps over early, late, light, next_batch, shipped>

    Reference:
        Lin, Garcia and Yoo (2011), section V-C.
    """

    def __init__(self, *steps: object, unless: str | Iterable[str] = ()):
        sets = tuple(frozenset(as_names(step)) for step in steps)
        if not sets or not all(sets) or any(isinstance(step, Pattern) for step in steps):
            raise ValueError(
                "a pattern is one or more steps, each an event or a set of events. "
                "Join whole patterns with `then`"
            )
        self._sequences: tuple[_Sequence, ...] = (_Sequence(sets, frozenset(as_names(unless))),)

    @property
    def events(self) -> tuple[str, ...]:
        """The events that it names."""
        sets = (names for steps, unless in set(self._sequences) for names in (*steps, unless))
        return as_names(frozenset().union(*sets))

    def at_least(self, times: int) -> "Pattern":
        """This pattern so many times or more. It is complete at the last of those times."""
        if not isinstance(times, int | np.integer) or times < 1:
            raise ValueError(f"a pattern is repeated a whole number of times, not {times!r}")
        _check_locations(self._length() * int(times))
        return self._of(self._sequences * times)

    def then(
        self, *steps: "Pattern | Iterable[str]", unless: str | Iterable[str] = ()
    ) -> "Pattern":
        """This pattern and after it another, or the steps of another."""
        other = steps[0] if len(steps) == 1 and not unless else None
        if not isinstance(other, Pattern):
            other = Pattern(*steps, unless=unless)
        _check_locations(self._length() + other._length())
        return self._of(self._sequences + other._sequences)

    def __repr__(self) -> str:
        return f"<Pattern: {self._length()} steps over {', '.join(self.events)}>"

    def _length(self) -> int:
        return sum(len(sequence.steps) for sequence in self._sequences)

    @classmethod
    def _of(cls, sequences: tuple[_Sequence, ...]) -> "Pattern":
        pattern = cls.__new__(cls)
        pattern._sequences = sequences
        return pattern

    def _table(self) -> dict[str, np.ndarray]:
        """For each event, where it leads from each location: a sequence and the attempts at it."""
        events, rows, work = self.events, [], 0
        locations: list[tuple[int, frozenset[int]]] = [(0, frozenset())]
        number = {locations[0]: 0, (len(self._sequences), frozenset()): _MATCHED}
        for stage, attempts in locations:
            for event in events:
                sequence = self._sequences[stage]
                after = stage, sequence.advance(attempts, event)
                if len(sequence.steps) in after[1]:
                    after = stage + 1, frozenset()
                if after not in number:
                    number[after] = len(locations)
                    locations.append(after)
                rows.append(number[after])
            work += len(events) * (len(attempts) + 1)
            _check_locations(max(len(locations), work // 50))
        return dict(zip(events, np.reshape(rows, (-1, len(events))).T, strict=True))


def attach(plant: Automaton, pattern: Pattern | Monitor, special: str) -> Automaton:
    """Give a plant a silent special event, which follows at once whenever a pattern is complete.

    The pattern then starts again. The plant's other events keep their probabilities, also when
    the result is composed. A composed plant keeps its components if the pattern needs only one.

    Args:
        plant: the automaton.
        pattern: a `Pattern`, or a requirement from `fd.ltl` over the names of events, whose
            violations are to be counted. Each event is one step of the requirement, except the
            special events of earlier patterns that it does not name.
        special: the new event's name.

    Example:
        >>> coin = fd.Automaton([("up", "heads", "up", 0.5), ("up", "tails", "up", 0.5)])
        >>> fd.attach(coin, fd.Pattern("heads", "heads", unless="tails"), "pair").states
        ('up|0', 'up|1', 'up|pair!')

    Reference:
        Lin, Garcia and Yoo (2011), section V-D.
    """
    if not isinstance(special, str) or not special or special in plant.events:
        raise ValueError(f"the special event needs a name that the plant lacks, not {special!r}")
    if isinstance(pattern, Pattern):
        plant.event_indices(pattern.events, "the pattern's event")
        return _attach(plant, pattern._table(), special)
    if isinstance(pattern, Monitor):
        return _attach(plant, _monitor_table(plant, pattern), special)
    raise ValueError(f"attach takes a Pattern, or a requirement from fd.ltl, not {pattern!r}")


def _check_locations(locations: int) -> None:
    if locations > MAX_LOCATIONS:
        raise ValueError(
            f"the pattern passes the limit of {MAX_LOCATIONS:,} steps or locations. Shorten it"
        )


def _monitor_table(plant: Automaton, monitor: Monitor) -> dict[str, np.ndarray]:
    """For each event that can move the monitor, where it leads from each location."""
    named = plant.event_indices(monitor.signals, "the requirement's signal")
    signals = {plant.events[i]: np.arange(len(plant.events)) == i for i in named}
    letters = np.broadcast_to(monitor.letter(signals), len(plant.events))
    live = np.ones(len(monitor.locations), bool)
    number = np.zeros(len(live), int)
    for location, code in (monitor.fault, _MATCHED), (monitor.assumption_broken, _BROKEN):
        if location is not None:
            live[location], number[location] = False, code
    if not live[monitor.initial]:
        raise ValueError("the requirement is broken before any event. Check the formula")
    number[live] = np.arange(live.sum())
    columns = {letter: number[monitor.table[live, letter]] for letter in set(letters)}
    moving = {letter for letter, after in columns.items() if (after != number[live]).any()}
    earlier_specials = set(plant.event[plant.urgent[plant.source]]) - set(named)
    return {
        name: columns[letter]
        for i, (name, letter) in enumerate(zip(plant.events, letters, strict=True))
        if letter in moving and i not in earlier_specials
    }


def _attach(plant: Automaton, table: dict[str, np.ndarray], special: str) -> Automaton:
    parts = list(plant.components)
    for i, part in enumerate(parts if len(parts) > 1 else []):
        if table.keys() <= set(part.events):
            parts[i] = _attach(part, table, special)
            return compose(*parts, weights=plant.weights)
    if not table:
        raise ValueError("no event of the plant can break the requirement. Check the formula")
    result = synchronise(((plant, 1.0), (_follower(table, special), 0.0)))
    for name in result.states:
        if name.endswith("|!"):
            raise ValueError(
                f"the plant can break the requirement's assumption, on its way to {name[:-2]!r}. "
                "Assume only what the plant does"
            )
    return result


def _follower(table: dict[str, np.ndarray], special: str) -> Automaton:
    """The automaton APᵢ of section V-D. Its last two states are for `_BROKEN` and `_MATCHED`."""
    events, locations = len(table), len(next(iter(table.values())))
    check_size(locations, locations * events)
    after = np.vstack([np.transpose(list(table.values())), np.full(events, _BROKEN)])
    source, event = np.indices(after.shape).reshape(2, -1)
    index = np.arange(locations + 2)
    skeleton = Skeleton(
        states=(*map(str, range(locations)), "!", f"{special}!"),
        events=(*table, special),
        source=np.append(source, locations + 1).astype(np.int32),
        event=np.append(event, events).astype(np.int32),
        target=np.append(index[after], 0).astype(np.int32),
        unobservable=frozenset([special]),
        urgent=index == locations + 1,
    )
    probability = np.append(np.full(after.size, 1 / events), 1)
    return Automaton._of(skeleton, probability, initial=(index == 0) * 1.0)
