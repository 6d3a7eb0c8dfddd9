"""A monitor's named constants, and whether its table is right for values that came later."""

import math
import operator
from collections.abc import Mapping
from functools import reduce
from typing import cast

import jax.numpy as jnp
import numpy as np

from jaxfd.core.arrays import default_float, is_traced, namespace, violated
from jaxfd.core.durations import Duration, as_period, duration_text, is_duration
from jaxfd.core.types import Array, Numbers, Scalar
from jaxfd.logic.groups import Constants, Cut, by_subject, outcomes
from jaxfd.logic.limits import MAX_LETTERS
from jaxfd.logic.machine import FAULT, Machine
from jaxfd.logic.predicates import Values


def as_constants(
    mapping: Mapping[str, Numbers] | None, keywords: Mapping[str, Numbers]
) -> dict[str, Scalar]:
    """Constants as Python floats or traced scalars."""
    if twice := sorted(set(mapping or {}) & set(keywords)):
        raise ValueError(f"the constant '{twice[0]}' is given twice")
    constants = {}
    for name, value in {**(mapping or {}), **keywords}.items():
        number = namespace(value).asarray(value)
        if number.shape or number.dtype.kind not in "biuf" or violated(abs(number) < math.inf):
            raise ValueError(
                f"the constant '{name}' must be one finite number, not {value!r}: "
                "to try many values, use jax.vmap"
            )
        constants[name] = number.astype(default_float()) if is_traced(number) else float(number)
    return constants


def read_keywords(
    period: Duration | Numbers | None,
    mapping: Mapping[str, Numbers] | None,
    keywords: Mapping[str, Numbers],
) -> tuple[dict[str, str], dict[str, Scalar]]:
    """A source's field for the period, and the constants. A period that is a number is one."""
    if is_duration(period):
        return {"period": duration_text(as_period(period))}, as_constants(mapping, keywords)
    number = {} if period is None else {"period": cast(Numbers, period)}
    return {}, as_constants(mapping, {**keywords, **number})


def untraced(constants: Values) -> Constants:
    """The constants, with None in place of each traced one."""
    return {name: None if is_traced(v) else np.asarray(v).tolist() for name, v in constants.items()}


def is_exact(machine: Machine, constants: Values) -> bool | Array:
    """Whether the thresholds keep their order, and no location has lost its last way on."""
    checks = [namespace(value).isfinite(value) for value in constants.values()]
    checks += [c for group in machine.alphabet.groups for c in group.order_checks(constants)]
    if families := unordered_families(machine):
        checks.append(_has_ways_on(machine, families, constants))
    return reduce(operator.and_, checks, True)


def unordered_families(machine: Machine) -> list[dict[int, Cut]]:
    """The predicates `by_subject`, or none if the machine's groups are already those.

    Thresholds in an unknown order fall in separate groups, so the machine takes each combination
    of them for a way out of a fault. It is right as long as each location has a way that is real.
    """
    if None not in machine.constants.values() or "edges" in machine.source:
        return []
    exclusive = machine.source["exclusive"]
    families = by_subject(machine.alphabet.predicates, machine.constants, exclusive)
    read_signals = all(cut.subject for family in families for cut in family.values())
    if read_signals and len(families) == len(machine.alphabet.groups):
        return []
    combinations = math.prod(2 * len(family) + 1 for family in families)
    if machine.source.get("assume") is not None or combinations > MAX_LETTERS:
        raise ValueError(
            "this monitor depends on the order of thresholds that are traced: build it with "
            "typical numbers, and give the traced values to with_constants"
        )
    return families


def _has_ways_on(machine: Machine, families: list[dict[int, Cut]], constants: Values) -> Array:
    """Whether each location that can be entered has a possible letter that is no fault."""
    truth = jnp.zeros((1, len(machine.alphabet.predicates)), bool)
    for family in families:
        cells = outcomes(list(family.values()), constants)
        truth = jnp.repeat(truth, len(cells), axis=0)
        truth = truth.at[:, list(family)].set(jnp.tile(cells, (len(truth) // len(cells), 1)))
    possible = jnp.zeros(machine.table.shape[1], bool).at[machine.alphabet.letter(truth)].set(True)
    onward = machine.table != machine.locations.index(FAULT)
    entered = np.unique(machine.table[onward])
    return (onward[entered] & possible).any(axis=1).all()
