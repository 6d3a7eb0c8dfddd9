"""Which part of a requirement was broken when its monitor entered the fault."""

import math
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jaxfd.logic.compile.conflicts import of_conjuncts
from jaxfd.logic.guards import guard_text
from jaxfd.logic.limits import MAX_CAUSES
from jaxfd.logic.machine import FAULT, Causes, Machine
from jaxfd.logic.syntax import parse, written_conjuncts
from jaxfd.logic.tree import Node

if TYPE_CHECKING:
    from jaxfd.logic.monitor import Monitor


class Blame(NamedTuple):
    """The causes of a requirement's violations, and a monitor that tells them apart.

    Attributes:
        causes: The text of each conjunct, in order, or of each edge into the fault.
        monitor: Ends at the same steps as the original, but keeps apart the locations and the
            letters that differ in their causes.
        broken: (sets, causes): each distinct set of causes that can break together.
        outcome: (locations, letters) of that monitor's table: the row of `broken` where a live
            location enters the fault, and elsewhere -1.
        origin: (locations,): the original monitor's location for each of that monitor's.
    """

    causes: tuple[str, ...]
    monitor: "Monitor"
    broken: np.ndarray
    outcome: np.ndarray
    origin: np.ndarray


def causes_of(machine: Machine) -> Causes:
    """The causes of a machine, which are worked out once."""
    if not machine.causes:
        formula = "formula" in machine.source and not machine.parent
        machine.causes.append(_of_formula(machine) if formula else _of_edges(machine))
    return machine.causes[0]


def _of_formula(machine: Machine) -> Causes:
    """One cause for each conjunct. While that is too much, neighbours are merged in pairs."""
    alike: dict[str, list[Node]] = {}
    for text, tree in written_conjuncts(machine.source["formula"]):
        alike.setdefault(text, []).append(tree)
    texts = list(alike)
    if len(texts) == 1:
        return _one(machine, texts[0])
    size = math.ceil(len(texts) / MAX_CAUSES)
    while size < len(texts):
        groups = [texts[i : i + size] for i in range(0, len(texts), size)]
        trees = [
            Node("&", tuple(tree for text in group for tree in alike[text])) for group in groups
        ]
        try:
            return of_conjuncts(machine, list(map(_joined, groups)), trees)
        except ValueError:
            size *= 2
        except ImportError:  # a file of version 1, and no Spot
            break
    return _one(machine, machine.source["formula"].strip())


def _joined(texts: list[str]) -> str:
    if len(texts) == 1:
        return texts[0]
    loose = "|", "xor", "->", "<->"
    return " & ".join(f"({text})" if parse(text).op in loose else text for text in texts)


def _unrefined(machine: Machine, texts: list[str], cause: np.ndarray) -> Causes:
    """Causes that break one at a time, given the one of each location."""
    outcome = np.where(machine.violations, cause[:, None], -1).astype(np.int32)
    broken = np.eye(len(texts), dtype=bool)[: outcome.max() + 1]
    origin = np.arange(len(outcome), dtype=np.int32)
    return Causes(
        tuple(texts), machine.alphabet, machine.locations, machine.table, broken, outcome, origin
    )


def _one(machine: Machine, text: str) -> Causes:
    return _unrefined(machine, [text], np.zeros(len(machine.table), int))


def _of_edges(machine: Machine) -> Causes:
    leaves = machine.violations.any(axis=1)
    if leaves.sum() > MAX_CAUSES:
        return _one(machine, f"any edge into {FAULT}")
    texts = [
        f"{machine.locations[i]}: "
        + guard_text(machine.alphabet, machine.violations[i], machine.constants)
        for i in np.flatnonzero(leaves)
    ]
    return _unrefined(machine, texts, leaves.cumsum() - 1)
