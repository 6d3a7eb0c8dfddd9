"""How far a requirement reaches in time, and where its signals' limits lie."""

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from jaxfd.logic.compile.outlines import as_outline, horizon
from jaxfd.logic.groups import Constants, by_subject
from jaxfd.logic.machine import FAULT, Machine
from jaxfd.logic.syntax import names, parse


def span(machine: Machine) -> int:
    """The longest bound of a formula, or what stands for it in a monitor that has none."""
    if "formula" in machine.source:
        return horizon(as_outline(parse(machine.source["formula"]), {}, machine.constants))
    table, fault = machine.table, machine.locations.index(FAULT)
    letters = np.arange(table.shape[1])
    held, longest = np.zeros_like(letters), None
    for step in range(len(table)):
        before, held = held, table[held, letters]
        if (held == before).all():
            break
        if ((held == fault) & (before != fault)).any():
            longest = step
    if longest is not None:
        return longest
    edges = np.repeat(np.arange(len(table)), len(letters)), table.ravel()
    graph = sparse.csr_array((np.ones(table.size), edges), shape=(len(table),) * 2)
    shortest = csgraph.dijkstra(graph, indices=0, unweighted=True)[fault]
    return int(shortest) - 1 if np.isfinite(shortest) else 0


def limits(machine: Machine, constants: Constants) -> dict[str, list[float]]:
    """The known thresholds of each signal that is compared, alone, with constants."""
    known = {name: value for name, value in constants.items() if value is not None}
    found: dict[str, set[float]] = {}
    for family in by_subject(machine.alphabet.predicates, known, False):
        for cut in family.values():
            terms = [term for term, _ in cut.subject]
            if [term.op for term in terms] == ["name"] and names(*terms)[0] not in constants:
                text = terms[0].name + (str(list(terms[0].indices)) if terms[0].indices else "")
                found.setdefault(text, set()).add(float(cut.threshold(known)))
    return {text: sorted(thresholds) for text, thresholds in found.items()}
