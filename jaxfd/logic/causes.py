"""Which part of a requirement was broken when its monitor entered the fault."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jaxfd.logic.compile.conflicts import of_conjuncts
from jaxfd.logic.compile.restarts import going_on, is_forgetful
from jaxfd.logic.guards import guard_text
from jaxfd.logic.limits import MAX_CAUSES, SPLIT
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
            letters that differ in their causes. One that is to go on after a violation also keeps
            the past, and sees conjuncts that only rule each other out when one of them breaks.
        broken: (sets, causes): each distinct set of causes that can break together.
        outcome: (locations, letters) of that monitor's table: the row of `broken` where a live
            location enters the fault, and elsewhere -1.
        onward: In the same shape: the location to go on from after such a violation.
    """

    causes: tuple[str, ...]
    monitor: "Monitor"
    broken: np.ndarray
    outcome: np.ndarray
    onward: np.ndarray


def causes_of(machine: Machine, restarts: bool = False) -> Causes:
    """The causes of a machine, which are worked out once. It may be to go on after a violation."""
    if restarts not in machine.causes:
        if "formula" not in machine.source or machine.parent:
            found = causes_of(machine) if restarts else _of_edges(machine)
        else:
            found = (_restarting if restarts else _of_formula)(machine)
        machine.causes[restarts] = found
    return machine.causes[restarts]


def _of_formula(machine: Machine) -> Causes:
    if len(alike := _conjuncts(machine)) == 1:
        return _one(machine, *alike)
    found = _merged(machine, alike, of_conjuncts, fewest=2)
    return found or _one(machine, machine.source["formula"].strip())


def _restarting(machine: Machine) -> Causes:
    alike = _conjuncts(machine)
    if is_forgetful(machine, [tree for own in alike.values() for tree in own]):
        return causes_of(machine)
    if found := _merged(machine, alike, going_on, fewest=1):
        return found
    raise ValueError(
        "this requirement remembers the past, and a monitor that goes on after a violation could "
        f"not be built. That needs Spot, and about twice the locations: {SPLIT}"
    )


def _conjuncts(machine: Machine) -> dict[str, list[Node]]:
    alike: dict[str, list[Node]] = {}
    for text, tree in written_conjuncts(machine.source["formula"]):
        alike.setdefault(text, []).append(tree)
    return alike


def _merged(
    machine: Machine,
    alike: dict[str, list[Node]],
    build: Callable[[Machine, list[str], list[Node]], Causes],
    fewest: int,
) -> Causes | None:
    """One cause for each conjunct. While that is too much, neighbours are merged in pairs."""
    texts, size = list(alike), math.ceil(len(alike) / MAX_CAUSES)
    while len(groups := [texts[i : i + size] for i in range(0, len(texts), size)]) >= fewest:
        trees = [Node("&", tuple(tree for text in own for tree in alike[text])) for own in groups]
        try:
            return build(machine, list(map(_joined, groups)), trees)
        except ValueError:
            size *= 2
        except ImportError:  # a file of version 1, and no Spot
            break
        if len(groups) == 1:
            break
    return None


def _joined(texts: list[str]) -> str:
    if len(texts) == 1:
        return texts[0]
    loose = "|", "xor", "->", "<->"
    return " & ".join(f"({text})" if parse(text).op in loose else text for text in texts)


def _unrefined(machine: Machine, texts: list[str], cause: np.ndarray) -> Causes:
    """Causes that break one at a time, given the one of each location."""
    outcome = np.where(machine.violations, cause[:, None], -1).astype(np.int32)
    broken = np.eye(len(texts), dtype=bool)[: outcome.max() + 1]
    onward = np.zeros_like(outcome)
    return Causes(
        tuple(texts), machine.alphabet, machine.locations, machine.table, broken, outcome, onward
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
