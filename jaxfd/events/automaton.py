"""Stochastic automata: the plant of Lin, Garcia and Yoo, section II-A."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import graphviz
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from jaxfd.core.arrays import digest, is_traced
from jaxfd.core.drawing import draw_graph
from jaxfd.core.names import as_names, suggest

SUM_TOLERANCE = 1e-5
"""How far probabilities may sum from 1. They are rescaled before use."""


class AutomatonError(ValueError):
    """An automaton that is not well formed. `row` is the index of a transition concerned."""

    def __init__(self, message: str, row: int | None = None):
        super().__init__(message)
        self.row = row


def as_floats(values: Any) -> Any:
    """A float64 NumPy array, or a JAX array where a value is traced."""
    return jnp.asarray(values, float) if is_traced(values) else np.array(values, np.float64)


def group_sums(values: Any, group: np.ndarray, groups: int) -> Any:
    """The sum of `values` in each group, in NumPy unless they are traced."""
    if is_traced(values):
        return jnp.zeros(groups, values.dtype).at[group].add(values)
    return np.bincount(group, values, groups).astype(np.float64, copy=False)


@dataclass(frozen=True, eq=False, repr=False)
class Storage:
    """The sparse arrays of an automaton, for code that builds one without naming each row."""

    states: tuple[str, ...]
    events: tuple[str, ...]
    source: np.ndarray
    event: np.ndarray
    target: np.ndarray
    probability: Any
    initial: Any
    unobservable: frozenset[str]
    urgent: np.ndarray
    parts: tuple[tuple["Automaton", Any], ...] = field(default=())


class Automaton:
    """A plant that moves between named states by named events, at random.

    This is SA = (X, Σ, a, π₀). Each state's probabilities sum to 1, by equation (1).

    Args:
        transitions: rows `(source, event, target, probability)`. Names are kept as text.
            Probabilities may be 0, and may be traced by JAX.
        initial: a state, or `{state: probability}`. The default is the first row's source.
        unobservable: events on which no sensor may be placed.
        events: further events of the alphabet, which no transition has.

    Attributes:
        states, events: the names.
        source, event, target, probability: one entry for each transition, the first three as
            indices of the names.
        initial: the probability of starting in each state.
        urgent: for each state, whether it only emits the special event of an attached pattern.
        components, weights: what the plant was composed of, or else the plant itself.

    Example:
        >>> pump = fd.Automaton([
        ...     ("idle", "start", "busy", 1.0),
        ...     ("busy", "stop", "idle", 0.9),
        ...     ("busy", "leak", "idle", 0.1),
        ... ])
        >>> pump
        <Automaton: 2 states, 3 events, 3 transitions>

    Reference:
        Lin, Garcia and Yoo (2011), section II-A.
    """

    def __init__(
        self,
        transitions: Iterable[Sequence[Any]] | Storage,
        initial: Any = None,
        *,
        unobservable: Iterable[str] = (),
        events: Iterable[str] = (),
    ):
        if not isinstance(transitions, Storage):
            transitions = _store(transitions, initial, as_names(unobservable), as_names(events))
        self.storage = stored = transitions
        self.states, self.events = stored.states, stored.events
        self.source, self.event, self.target = stored.source, stored.event, stored.target
        self.probability, self.initial = stored.probability, stored.initial
        self.unobservable, self.urgent = stored.unobservable, stored.urgent
        self._check_probabilities()

    @property
    def components(self) -> tuple["Automaton", ...]:
        """The automata that this one was composed of."""
        return tuple(part for part, _ in self.storage.parts) or (self,)

    @property
    def weights(self) -> tuple[Any, ...]:
        """How likely each of `components` is to be drawn."""
        return tuple(weight for _, weight in self.storage.parts) or (1.0,)

    @property
    def transitions(self) -> list[tuple[str, str, str, Any]]:
        """The rows `(source, event, target, probability)`."""
        values = self.probability if is_traced(self.probability) else self.probability.tolist()
        return [
            (self.states[source], self.events[event], self.states[target], value)
            for source, event, target, value in zip(
                self.source, self.event, self.target, values, strict=True
            )
        ]

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the names, the transitions and the initial distribution."""
        arrays = self.source, self.event, self.target, self.probability, self.initial
        return digest(repr((self.states, self.events)).encode(), arrays)

    def with_probabilities(self, probability: Any) -> "Automaton":
        """The same transitions with other probabilities, one for each, which may be traced."""
        probability = as_floats(probability)
        if probability.shape != self.source.shape:
            raise AutomatonError(
                f"give one probability for each of the {len(self.source)} transitions, "
                f"not an array of shape {probability.shape}"
            )
        return Automaton(replace(self.storage, probability=probability, parts=()))

    def event_indices(self, names: Any, role: str = "event") -> np.ndarray:
        """Where the named events stand in `events`. An unknown name is refused."""
        index = {name: i for i, name in enumerate(self.events)}
        names = as_names(names)
        for name in names:
            if name not in index:
                raise ValueError(
                    f"{role} {name!r} is not an event of the plant. {suggest(name, self.events)}"
                )
        return np.array([index[name] for name in names], np.int32)

    def draw(self) -> graphviz.Digraph:
        """A Graphviz picture of the automaton, or of its first part if it is large."""
        edges = ((a, f"{event} {p:.3g}", b) for a, event, b, p in self.transitions)
        return draw_graph(self.states, edges, [self.states[i] for i in self.initial.nonzero()[0]])

    def __repr__(self) -> str:
        return (
            f"<Automaton: {len(self.states):,} states, {len(self.events):,} events, "
            f"{len(self.source):,} transitions>"
        )

    def _check_probabilities(self) -> None:
        """Equation (1). Traced values cannot be seen here, and the diagnoser checks them."""
        if is_traced(self.probability):
            return
        for row in np.flatnonzero(~(self.probability >= 0))[:1]:
            raise AutomatonError(
                f"state {self.states[self.source[row]]!r} has the probability "
                f"{self.probability[row]} for {self.events[self.event[row]]!r}. "
                "Give a number from 0 to 1",
                int(row),
            )
        totals = group_sums(self.probability, self.source, len(self.states))
        for row in np.flatnonzero(np.abs(totals - 1)[self.source] > SUM_TOLERANCE)[:1]:
            raise AutomatonError(
                f"the probabilities out of state {self.states[self.source[row]]!r} sum to "
                f"{totals[self.source[row]]:.8g}. Make them sum to 1",
                int(row),
            )


def _store(
    transitions: Any, initial: Any, unobservable: tuple[str, ...], alphabet: tuple[str, ...]
) -> Storage:
    """Number the names in rows, or in a data frame's rows, in order of appearance."""
    if hasattr(transitions, "itertuples"):
        columns = ["source", "event", "target", "probability"]
        named = set(columns) <= set(transitions.columns)
        transitions = (transitions[columns] if named else transitions).itertuples(index=False)
    rows = [_read_row(row, number) for number, row in enumerate(transitions)]
    if not rows:
        raise AutomatonError("an automaton needs at least one transition")
    sources, labels, targets, probability = zip(*rows, strict=True)
    states = {name: i for i, name in enumerate(dict.fromkeys(sources))}
    events = {name: i for i, name in enumerate(dict.fromkeys(labels + alphabet))}
    for number, name in enumerate(targets):
        if name not in states:
            raise AutomatonError(
                f"state {name!r} is a dead end: no transition leaves it. Check its spelling, or "
                "give it a transition, such as a silent loop",
                number,
            )
    for name in unobservable:
        if name not in events:
            raise AutomatonError(
                f"the unobservable event {name!r} is on no transition. "
                f"{suggest(name, list(events))}"
            )
    return Storage(
        states=tuple(states),
        events=tuple(events),
        source=np.array([states[name] for name in sources], np.int32),
        event=np.array([events[name] for name in labels], np.int32),
        target=np.array([states[name] for name in targets], np.int32),
        probability=as_floats(probability),
        initial=_initial_vector(sources[0] if initial is None else initial, states),
        unobservable=frozenset(unobservable),
        urgent=np.zeros(len(states), bool),
    )


def _read_row(row: Any, number: int) -> tuple[str, str, str, Any]:
    try:
        source, event, target, probability = row
        names = source, event, target
        if isinstance(probability, jax.core.Tracer):
            probability = probability.reshape(())
        else:
            probability = float(probability)
    except (TypeError, ValueError):
        raise AutomatonError(
            f"a transition is (source, event, target, probability), not {row!r}", number
        ) from None
    if not all(name if isinstance(name, str) else pd.notna(name) is not False for name in names):
        raise AutomatonError(f"the transition {tuple(row)!r} lacks a name. Fill it in", number)
    return str(source), str(event), str(target), probability


def _initial_vector(initial: Any, states: dict[str, int]) -> Any:
    shares = initial if isinstance(initial, Mapping) else {initial: 1.0}
    for name in map(str, shares):
        if name not in states:
            raise AutomatonError(
                f"the initial state {name!r} is not a state. {suggest(name, list(states))}"
            )
    values = as_floats(list(shares.values()))
    if not is_traced(values) and not (
        (values >= 0).all() and abs(values.sum() - 1) <= SUM_TOLERANCE
    ):
        raise AutomatonError(
            f"the initial probabilities sum to {values.sum():.8g}. "
            "Give numbers from 0 to 1 that sum to 1"
        )
    return group_sums(values, np.array([states[str(name)] for name in shares]), len(states))


def can_happen(probability: Any) -> np.ndarray:
    """Where a probability may be above 0: everywhere, if it is traced."""
    return np.ones(probability.shape, bool) if is_traced(probability) else probability > 0
