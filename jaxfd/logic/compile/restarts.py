"""A monitor that goes on after a violation, and forgets only what the violated conjunct owed.

Sent back to its start, it would take a signal that is still on for one that has just risen, ask
again for what was due only at first, and drop what other conjuncts had counted. So each conjunct
has an idle copy beside it, which asks for nothing and only keeps the past. At a violation the
conjunct takes over that copy's state, and holds from the next step on.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from jaxfd.logic.compile.bounds import Scale
from jaxfd.logic.compile.normal import all_of, always, as_bounds, denied, horizon, normal, steps
from jaxfd.logic.compile.prefixes import monitors
from jaxfd.logic.compile.products import Factor, side_by_side
from jaxfd.logic.compile.translate import letters_for, trees_of
from jaxfd.logic.machine import BROKEN, FAULT, Causes, Machine, with_sinks
from jaxfd.logic.tables import distinct_rows, explore, minimise
from jaxfd.logic.tree import PAST, Node, walk

_ARMED = Node("condition", (Node("flag"),))  # no signal has an empty name
_DONE = -1  # in place of a state: the conjunct has had its one violation
LONG = 1000  # steps; a conjunct that looks further is armed step by step, which is quicker to build


def is_forgetful(machine: Machine, trees: Sequence[Node]) -> bool:
    """Whether all conjuncts hold always and look only a bounded way ahead, so the start will do."""
    scale = Scale.of(machine.source, machine.constants)
    formulas = [normal(tree, scale) for tree in (*trees, *trees_of(machine.source)[1:])]
    return all(
        _is_always(each)
        and not _is_unbounded(each.args[1])
        and not any(node.op in PAST for node in walk(each))
        for each in formulas
    )


def going_on(machine: Machine, texts: Sequence[str], trees: Sequence[Node]) -> Causes:
    """The conjuncts' monitors side by side, or a ValueError if that is too large."""
    source, constants = machine.source, machine.constants
    scale = Scale.of(source, constants)
    formulas = [normal(tree, scale) for tree in trees]
    assumed = [normal(tree, scale) for tree in trees_of(source)[1:]]
    given = constants, source["exclusive"], machine.alphabet.predicates
    alphabet, truth = letters_for([*formulas, *assumed], *given)

    # Each letter comes twice: for a conjunct that is in force, and for its idle copy.
    size = alphabet.size
    twice = {name: np.tile(holds, 2) for name, holds in truth.items()}
    twice[_ARMED] = np.arange(2 * size) < size
    once_armed = [all_of(_from_when_armed(each), *assumed) for each in formulas]
    parts = list(map(_recurring, monitors(once_armed, twice), map(_is_unbounded, formulas)))
    factors = [factor for factor, _ in parts] + (monitors(assumed, truth) if assumed else [])
    product, column = side_by_side(factors)

    states, letters = np.array(product.states), np.unique(column, return_index=True)[1]
    flags = [own[states[:, i]][:, factor.column[letters]] for i, (factor, own) in enumerate(parts)]
    flags = [own & (product.table >= 0) for own in flags]
    nothing = np.zeros((1, len(parts)), bool)
    sets, index = distinct_rows(np.vstack([nothing, np.stack(flags, -1).reshape(-1, len(parts))]))
    least = _minimised(product.table.clip(-1), index[1:].reshape(product.table.shape))
    columns, letter = distinct_rows(np.vstack(least).T)
    onward, marks = np.vsplit(columns.T, 2)

    sinks = [name for name in (FAULT, BROKEN) if name in machine.locations]
    locations, table = with_sinks(np.where(marks > 0, -len(sinks), onward), sinks)
    below = [(0, len(sinks)), (0, 0)]
    outcome = np.pad(marks - 1, below, constant_values=-1)
    return Causes(
        tuple(texts),
        alphabet.renamed(letter[column]),
        tuple(locations),
        table,
        sets[1:],
        outcome,
        np.pad(onward, below) * (outcome >= 0),
    )


def _is_always(formula: Node) -> bool:
    return formula.op == "R" and formula == always(formula.args[1])


def _is_unbounded(formula: Node) -> bool:
    return any(node.op in ("U", "W", "R") and steps(node)[1] is None for node in walk(formula))


def _from_when_armed(formula: Node) -> Node:
    """It must hold at the first step that is armed, and counts only those."""

    def counting(node: Node) -> Node:
        if node.op == "condition":
            return node
        args = tuple(map(counting, node.args))
        return node._replace(args=(all_of(*args, _ARMED),) if node.op == "count" else args)

    if _is_always(formula) and horizon(formula) > LONG:
        return always(Node("|", (denied(_ARMED), counting(formula.args[1]))))
    parts = denied(_ARMED), all_of(_ARMED, counting(formula))
    return Node("W", parts, bounds=as_bounds(0, None))


def _recurring(doubled: Factor, again: bool) -> tuple[Factor, np.ndarray]:
    """A monitor that never ends, and its entries at which there is a violation.

    Unless it holds `again`, it is done after the first.
    """
    pairs, column = distinct_rows(doubled.column.reshape(2, -1).T)
    armed, idle = (doubled.table[:, own] for own in pairs.T)

    def successors(state: tuple[int, int]) -> Iterator[tuple[int, int]]:
        if state[0] == _DONE:
            return iter([state] * len(pairs))
        # The idle copy ends only with the assumption, and then so does all else.
        both = zip(armed[state[0]].tolist(), idle[state[1]].clip(0).tolist(), strict=True)
        if again:
            return ((kept if own < 0 else own, kept) for own, kept in both)
        return ((_DONE if own < 0 else own, 0) for own, _ in both)

    table, states, _ = explore([(0, 0)], successors, lambda _: False)
    own = np.array(states)[:, 0]
    table, marks = _minimised(table, (armed[own] < 0) & (own != _DONE)[:, None])
    return Factor(table, column), marks > 0


def _minimised(table: np.ndarray, marks: np.ndarray) -> list[np.ndarray]:
    """A table and a number for each of its entries, with no two states that give the same ones."""
    table, coded = np.hsplit(minimise(np.hstack([table, -1 - marks]))[0], 2)
    return [table, -1 - coded]
