"""A monitor as rows of text, and as a picture."""

from collections.abc import Iterator
from functools import cache
from itertools import islice

import graphviz
import numpy as np

from jaxfd.core.drawing import draw_graph
from jaxfd.logic.guards import guard_text
from jaxfd.logic.machine import BROKEN, FAULT, Machine
from jaxfd.logic.predicates import Values


def edges(machine: Machine) -> Iterator[tuple[str, str, str]]:
    """Rows (source, guard, target), those nearest the start first."""

    @cache
    def text(letters: bytes) -> str:
        return guard_text(machine.alphabet, np.frombuffer(letters, bool), machine.constants)

    for source, row in zip(machine.locations, machine.table, strict=True):
        for target in sorted(set(row.tolist())):
            yield source, text((row == target).tobytes()), machine.locations[target]


def picture(machine: Machine) -> graphviz.Digraph:
    """The graph, with a line for each alternative of a guard."""
    rows = ((s, guard.replace(" | ", "\n| "), t) for s, guard, t in edges(machine))
    return draw_graph(machine.locations, rows, machine.locations[0], [FAULT, BROKEN])


def summary(machine: Machine, constants: Values) -> str:
    """What the user gave, and the first edges."""
    source = machine.source
    given = {key: source[key] for key in ("assume", "exclusive", "period") if source.get(key)}
    parts = [repr(source["formula"])] if "formula" in source else []
    parts += [f"{name}={value!r}" for name, value in (*given.items(), *constants.items())]
    rows = [f"\n  {s} -> {t}: {guard}" for s, guard, t in islice(edges(machine), 13)]
    listed = "".join(rows[:12]) + "\n  ..." * (len(rows) > 12)
    return f"Monitor({', '.join(parts)}) with {len(machine.locations):,} locations{listed}"
