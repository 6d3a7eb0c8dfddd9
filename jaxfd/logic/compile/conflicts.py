"""Which conjuncts of a formula are broken when it is, alone or by ruling each other out."""

from collections.abc import Sequence
from functools import cache

import numpy as np

from jaxfd.logic import limits
from jaxfd.logic.compile.bounds import Scale
from jaxfd.logic.compile.normal import all_of, normal
from jaxfd.logic.compile.prefixes import monitors
from jaxfd.logic.compile.products import Factor, joint_columns, side_by_side
from jaxfd.logic.compile.translate import letters_for, trees_of
from jaxfd.logic.machine import BROKEN, FAULT, Causes, Machine, with_sinks
from jaxfd.logic.tables import can_go_on, distinct_rows, minimise, with_ends
from jaxfd.logic.tree import Node

_SINKS = {FAULT: -1, BROKEN: -2}


def of_conjuncts(machine: Machine, texts: Sequence[str], trees: Sequence[Node]) -> Causes:
    """Run the monitor of each conjunct beside a formula's own, or raise a ValueError."""
    source, constants = machine.source, machine.constants
    scale = Scale.of(source, constants)
    assumed = [normal(tree, scale) for tree in trees_of(source)[1:]]
    formulas = [all_of(normal(tree, scale), *assumed) for tree in trees]
    predicates = machine.alphabet.predicates
    alphabet, truth = letters_for(formulas, constants, source["exclusive"], predicates)
    own = monitors(formulas, truth)
    entry = np.array([_SINKS.get(name, i) for i, name in enumerate(machine.locations)], np.int32)
    factors = [Factor(entry[machine.table], alphabet.letters_in(machine.alphabet)), *own]
    limits.check_size(len(entry), len(joint_columns(factors)[0]))
    product, column = side_by_side(factors)

    ends = np.array(product.ends, np.int32).reshape(-1, len(factors))
    faults = ends[:, 0] == _SINKS[FAULT]
    broken, sets = distinct_rows(_blamed(own, ends[faults, 1:]))
    code = np.full(len(ends), -1)  # for a broken assumption, and from -2 down for the sets
    code[faults] = -2 - sets
    coded, _ = minimise(with_ends(product.table, code))
    coded, column = Factor(coded, column).merged()

    sinks = [name for name in _SINKS if name in machine.locations]
    locations, table = with_sinks(np.where(coded < -1, -len(sinks), coded), sinks)
    outcome = np.full_like(table, -1)
    outcome[: len(coded)] = np.where(coded < -1, -2 - coded, -1)
    return Causes(
        tuple(texts),
        alphabet.renamed(column),
        tuple(locations),
        table,
        broken,
        outcome,
        np.zeros_like(table),
    )


def _blamed(factors: Sequence[Factor], states: np.ndarray) -> np.ndarray:
    """The conjuncts to blame, given the states (cases, conjuncts) of their monitors at a fault."""
    blamed = states < 0
    if (joint := ~blamed.any(axis=1)).any():
        blamed[joint] = _conflicts(factors, states[joint])
    return blamed


def _conflicts(factors: Sequence[Factor], states: np.ndarray) -> np.ndarray:
    """In each case, the members of every least set of monitors that cannot go on together."""
    budget = limits.Budget()

    @cache
    def stuck(members: frozenset[int]) -> np.ndarray:
        if len(members) < 2:
            return np.zeros(len(states), bool)
        starts, case = distinct_rows(states[:, sorted(members)])
        chosen = [factors[i] for i in sorted(members)]
        table = side_by_side(chosen, map(tuple, starts.tolist()))[0].table
        budget.spend(2000 + table.size + len(states))
        return ~can_go_on(table)[case]

    @cache
    def conflicting(members: frozenset[int]) -> np.ndarray:
        """Find one least set by dropping members. Any other lacks one of that set (Reiter)."""
        least = np.zeros(states.shape, bool)
        if not (cases := stuck(members)).any():
            return least
        least[np.ix_(cases, sorted(members))] = True
        for dropped in sorted(members):
            rows, row = distinct_rows(least)
            for i in np.flatnonzero(rows[:, dropped]):
                rest = frozenset(np.flatnonzero(rows[i]).tolist()) - {dropped}
                least[(row == i) & stuck(rest), dropped] = False
        budget.spend(200 * len(members) + least.size)
        others = [conflicting(members - {i}) for i in np.flatnonzero(least.any(axis=0)).tolist()]
        return np.any([least, *others], axis=0)

    everything = frozenset(range(len(factors)))
    if not stuck(everything).all():
        raise ValueError("the conjuncts rule each other out only by what must happen in the end")
    return conflicting(everything)
