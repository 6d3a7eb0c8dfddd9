"""Whether a monitor's table is right for constants that were not known when it was built."""

import math
import operator
from collections.abc import Mapping
from functools import reduce
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxfd.logic.alphabet import Group
from jaxfd.logic.limits import MAX_LETTERS
from jaxfd.logic.machine import FAULT, Machine
from jaxfd.logic.predicates import as_cut


def is_exact(machine: Machine, constants: Mapping[str, Any]) -> Any:
    """Whether the thresholds keep their order, and no location has lost its last way on."""
    groups = machine.alphabet.groups
    finite = [abs(value) < math.inf for value in constants.values()]
    exact = reduce(operator.and_, [*finite, *(g.keeps_order(constants) for g in groups)], True)
    if (families := unordered_families(machine)) is None:
        return exact
    truth = jnp.zeros((1, len(machine.alphabet.predicates)), bool)
    for members, cells in (_outcomes(machine, family, constants) for family in families):
        truth = jnp.repeat(truth, len(cells), axis=0)
        truth = truth.at[:, members].set(jnp.tile(cells, (len(truth) // len(cells), 1)))
    possible = jnp.zeros(machine.table.shape[1], bool).at[machine.alphabet.letter(truth)].set(True)
    onward = machine.table != machine.locations.index(FAULT)
    entered = np.unique(machine.table[onward])
    return exact & (onward[entered] & possible).any(axis=1).all()


def unordered_families(machine: Machine) -> list[list[Group]] | None:
    """The groups by the expression that they compare, or None if no two share one.

    Thresholds in an unknown order fall in separate groups, so the machine takes each combination
    of them for a way out of a fault. It is right as long as each location has a way that is real.
    """
    if None not in machine.constants.values() or "edges" in machine.source:
        return None
    families: dict[Any, list[Group]] = {}
    for i, group in enumerate(machine.alphabet.groups):
        first = machine.alphabet.predicates[group.members[0]]
        key = as_cut(first, machine.constants).subject if group.cuts else i
        families.setdefault(key, []).append(group)
    if len(families) == len(machine.alphabet.groups) and () not in families:
        return None
    sizes = (2 * sum(len(g.members) for g in family) + 1 for family in families.values())
    if machine.source.get("assume") is not None or math.prod(sizes) > MAX_LETTERS:
        raise ValueError(
            "this monitor depends on the order of thresholds that are traced: build it with "
            "typical numbers, and give the traced values to with_constants"
        )
    return list(families.values())


def _outcomes(
    machine: Machine, family: list[Group], constants: Mapping[str, Any]
) -> tuple[Any, Any]:
    """A family's predicates, and their truth at, just under and just over each threshold."""
    members = np.array([member for group in family for member in group.members])
    if not family[0].cuts:
        return members, family[0].cells
    predicates = [machine.alphabet.predicates[member] for member in members]
    cuts = [as_cut(predicate, constants) for predicate in predicates]
    signs = np.array([c.sign * (p.operator == ">") for c, p in zip(cuts, predicates, strict=True)])
    thresholds = jnp.array([cut.threshold(constants) for cut in cuts])
    sides = jnp.sign(thresholds[:, None] - thresholds)
    sides = jnp.concatenate([sides, jnp.where(sides == 0, 1, sides), -jnp.ones_like(sides[:1])])
    if not cuts[0].subject:
        sides = jnp.sign(-thresholds)[None]
    return members, jnp.where(signs == 0, sides == 0, sides * signs.astype(sides.dtype) > 0)
