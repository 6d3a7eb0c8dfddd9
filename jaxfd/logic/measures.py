"""How far a requirement reaches in time, and where its signals' limits lie."""

import numpy as np

from jaxfd.logic.compile.bounds import Scale
from jaxfd.logic.compile.normal import horizon, normal
from jaxfd.logic.groups import Constants, by_subject
from jaxfd.logic.machine import FAULT, Machine
from jaxfd.logic.syntax import parse
from jaxfd.logic.tables import distances, reversed_graph


def span(machine: Machine) -> int:
    """The longest bound of a formula, or what stands for it in a monitor that has none."""
    if "formula" in machine.source:
        scale = Scale.of(machine.source, machine.constants)
        return horizon(normal(parse(machine.source["formula"]), scale))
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
    return max(int(distances(reversed_graph(table), np.array([fault]))[0]) - 1, 0)


def limits(machine: Machine, constants: Constants) -> dict[str, list[float]]:
    """The known thresholds of each signal that is compared, alone, with constants."""
    known = {name: value for name, value in constants.items() if value is not None}
    found: dict[str, set[float]] = {}
    for family in by_subject(machine.alphabet.predicates, known, False):
        for cut in family.values():
            terms = [term for term, _ in cut.subject]
            if [term.op for term in terms] == ["name"] and terms[0].name not in constants:
                text = terms[0].name + (str(list(terms[0].indices)) if terms[0].indices else "")
                found.setdefault(text, set()).add(float(cut.threshold(known)))
    return {text: sorted(thresholds) for text, thresholds in found.items()}
