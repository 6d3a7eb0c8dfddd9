"""The structure of a monitor, worked out on the host: locations, letters and a table."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from jaxfd.core.pytrees import Structure
from jaxfd.core.types import Json
from jaxfd.logic.alphabet import Alphabet, build_alphabet
from jaxfd.logic.groups import Constants
from jaxfd.logic.guards import guard_text
from jaxfd.logic.limits import check_size
from jaxfd.logic.predicates import Extents, signal_extents
from jaxfd.logic.syntax import hint, parse
from jaxfd.logic.tables import distinct_rows
from jaxfd.logic.tree import Node, is_temporal, names, walk

FAULT, BROKEN = "fault", "assumption_broken"
Source = dict[str, Json]  # what the user wrote: a formula, edges or HOA text, and any period


class Causes(NamedTuple):
    """A `causes.Blame`, with the structure of its monitor in place of that monitor."""

    texts: tuple[str, ...]
    alphabet: Alphabet
    locations: tuple[str, ...]
    table: np.ndarray
    broken: np.ndarray
    outcome: np.ndarray
    onward: np.ndarray


@dataclass(frozen=True, eq=False)
class Machine(Structure):
    """A complete deterministic automaton that starts in location 0.

    Of the constants that it was built for, only the order of the thresholds tells it from another.
    """

    source: Source
    constants: Constants = field(compare=False)
    alphabet: Alphabet
    locations: tuple[str, ...]
    table: np.ndarray
    parent: "Machine | None" = None  # the one that the source describes, if that is another
    # By whether the monitor goes on after a violation, once they are worked out or loaded. Copies
    # for other constants share the dict.
    causes: dict[bool, Causes] = field(default_factory=dict, compare=False)

    def __post_init__(self) -> None:
        self.table.flags.writeable = False

    def rewired(self, alphabet: Alphabet, locations: Sequence[str], table: np.ndarray) -> "Machine":
        """A machine over the same predicates, which is right for the same constants."""
        parent = self.parent or self
        return Machine(self.source, self.constants, alphabet, tuple(locations), table, parent)

    @cached_property
    def violations(self) -> np.ndarray:
        """The entries of the table where another location enters the fault."""
        fault = self.locations.index(FAULT)
        return (self.table == fault) & (np.arange(len(self.table)) != fault)[:, None]

    @cached_property
    def extents(self) -> Extents:
        """The signals that it reads."""
        return signal_extents(self.alphabet.predicates, self.constants)

    @cached_property
    def guarded_table(self) -> np.ndarray:
        """The table with one more letter, which leads to the fault."""
        fault = self.locations.index(FAULT)
        last = [i if name == BROKEN else fault for i, name in enumerate(self.locations)]
        return np.column_stack([self.table, last]).astype(np.int32)


def assemble(
    source: Source,
    constants: Constants,
    alphabet: Alphabet,
    locations: Sequence[str],
    table: np.ndarray,
) -> Machine:
    """A machine in which letters that every location treats alike are one."""
    columns, letters = distinct_rows(table.T)
    table = np.array(columns.T, np.int32, order="C")
    return Machine(source, constants, alphabet.renamed(letters), tuple(locations), table)


def check_names(trees: Sequence[Node], constants: Constants) -> None:
    """Refuse constants that are not used, and names that are indexed in different ways."""
    used = names(*trees)
    for name in constants:
        if name not in used:
            meant = hint(name, (other for other in used if other not in constants))
            if name == "period":
                meant = '. For the length of a step, give its unit, as in period="60s"'
            raise ValueError(f"the constant '{name}' is not in the requirement{meant}")
    ranks = dict.fromkeys(constants, 0)
    for node in (n for n in walk(*trees) if n.op in ("name", "flag")):
        if ranks.setdefault(node.name, len(node.indices)) != len(node.indices):
            raise ValueError(
                f"'{node.name}' is used both as a number and as a vector: a constant takes no "
                "index, and a vector signal takes one everywhere"
            )


def parse_guard(text: str) -> Node:
    """The tree of a condition on one step."""
    if is_temporal(guard := parse(text)):
        raise ValueError(f"'{text}' has a temporal operator: a guard speaks of one step only")
    return guard


def choose_edges(
    edges: Sequence[tuple[int, Node, Hashable]],
    locations: Sequence[str],
    constants: Constants,
    exclusive: bool,
) -> tuple[Alphabet, np.ndarray]:
    """The edge that each location takes on each letter, or -1, from (source, guard, outcome)."""
    guards = {guard: i for i, guard in enumerate(dict.fromkeys(edge[1] for edge in edges))}
    check_names(list(guards), constants)
    alphabet, truth = build_alphabet(list(guards), constants, exclusive)
    check_size(len(locations), len(truth))
    chosen = np.full((len(locations), len(truth)), -1, np.int32)
    first: dict[Hashable, int] = {}
    for number, (location, guard, outcome) in enumerate(edges):
        same, enabled = first.setdefault(outcome, number), truth[:, guards[guard]]
        clash = enabled & (chosen[location] >= 0) & (chosen[location] != same)
        if clash.any():
            traced = None in constants.values()
            raise ValueError(
                f"edges out of '{locations[location]}' overlap where "
                f"{guard_text(alphabet, clash, constants)}: a monitor must be deterministic, so "
                "make their guards exclude each other"
                + ", or give typical constants first and traced ones to with_constants"
                * traced
            )
        chosen[location, enabled] = same
    return alphabet, chosen


def from_edges(source: Source, constants: Constants) -> Machine:
    """The machine of edges written by hand. What no edge covers is a fault."""
    rows, initial, sinks = source["edges"], source["initial"], (FAULT, BROKEN)
    if not rows or not all(len(r) == 3 and all(isinstance(x, str) for x in r) for r in rows):
        raise ValueError("give a monitor as rows of three strings: (source, guard, target)")
    initial = rows[0][0] if initial is None else initial
    sources = dict.fromkeys(row[0] for row in rows if row[0] not in sinks)
    if initial not in list(sources):
        raise ValueError(f"the initial location {initial!r} must have edges, and not be a fault")
    for start, _, target in rows:
        if start in sinks and target != start:
            raise ValueError(f"'{start}' is absorbing: remove its edge to '{target}'")
        if target not in sources and target not in sinks:
            meant = hint(target, [*sources, *sinks])
            raise ValueError(f"no edge leaves '{target}'{meant}: add one, or go to '{FAULT}'")
    sinks_used = sinks if any(BROKEN in row[::2] for row in rows) else sinks[:1]
    index = {name: i for i, name in enumerate(dict.fromkeys([initial, *sources, *sinks_used]))}
    edges = [(index[start], parse_guard(guard), index[target]) for start, guard, target in rows]
    alphabet, chosen = choose_edges(edges, list(index), constants, source["exclusive"])
    table = np.array([*(edge[2] for edge in edges), index[FAULT]])[chosen]
    table[len(sources) :] = np.arange(len(sources), len(index))[:, None]
    return assemble(source, constants, alphabet, list(index), table)


def with_sinks(table: np.ndarray, sinks: Sequence[str]) -> tuple[list[str], np.ndarray]:
    """Name the rows l0, l1, ..., and add absorbing ones for the ends. The last sink is -1."""
    rows = np.broadcast_to(np.arange(-len(sinks), 0)[:, None], (len(sinks), table.shape[1]))
    locations = [*(f"l{i}" for i in range(len(table))), *sinks]
    return locations, (np.concatenate([table, rows]) % len(locations)).astype(np.int32)
