"""Where a model's functions jump or bend, read from the comparisons in their jaxprs.

Quadrature is only accurate on smooth pieces. Reading the code is a first guess at where they end,
and what it misses is found from the model's values: see `roughness`. It pays because it gives a
margin, which shows a band however narrow, and says how a switch moves under `grad`.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from jaxfd.continuous.dependence import (
    Dependence,
    Depends,
    Program,
    called_by,
    live_equations,
    union,
)
from jaxfd.continuous.functions import Function
from jaxfd.core.arrays import default_float
from jaxfd.core.types import Array, Inputs, Shape

Sides = tuple[jax.Array, jax.Array]
"""A label, which changes at a switch, and a margin, which is zero there."""


def _sides(margin: jax.Array) -> Sides:
    return margin > 0, margin


def _levels(value: jax.Array) -> Sides:
    return jnp.floor(value), value - jnp.round(value)


_SIGMOIDS = ("tanh", "logistic", "erf", "erfc", "atan")

# For each primitive: whether it jumps, and its sides from its operands.
_RULES: dict[str, tuple[bool, Function]] = {
    **dict.fromkeys(("lt", "le", "gt", "ge"), (True, lambda a, b: _sides(a - b))),
    **dict.fromkeys(("max", "min"), (False, lambda a, b: _sides(a - b))),
    **dict.fromkeys(("floor", "ceil", "convert_element_type"), (True, _levels)),
    "abs": (False, _sides),
    **dict.fromkeys(("sign", "bitcast_convert_type"), (True, _sides)),  # the second is `copysign`
    "atan2": (True, lambda a, b: _sides(a + 0 * b)),
    **dict.fromkeys(_SIGMOIDS, (True, _sides)),
    "round": (True, lambda a: _levels(a + 0.5)),
    "rem": (True, lambda a, b: _levels(a / b)),
    "clamp": (False, lambda low, a, high: _sides((a - low) * (high - a))),
}
_ONCE = {"lt", "le", "gt", "ge", "max", "min", "abs", "sign", "bitcast_convert_type", *_SIGMOIDS}
_SEARCHES = {"scan", "while", "argmax", "argmin", "searchsorted"}
_CALLS = {"jit", "cond", "checkpoint", "remat2", "closed_call", "custom_jvp_call"}
_REGULAR_CALLS = {"logaddexp", "softplus", "log_sigmoid", "sinc", "log_ndtr", "ndtr"}


class Switch(NamedTuple):
    """One comparison: what it depends on, and whether the function jumps there or only bends."""

    depends: Depends
    jumps: bool
    primitive: str

    @property
    def soft(self) -> bool:
        """Whether it is a sigmoid, which counts only if it is steep enough to pass for a jump."""
        return self.primitive in _SIGMOIDS


def hides_switches(program: Program) -> bool:
    """Whether it compares the state inside a loop, which has to be unrolled for that to be seen."""

    def within(jaxpr: Jaxpr, given: list[Depends]) -> bool:
        depends, live = Dependence(jaxpr, given), live_equations(jaxpr)
        used = {id(var) for var in (*jaxpr.outvars, *(var for eqn in live for var in eqn.invars))}
        for eqn in _on_the_state(live, depends):
            floats = any(id(var) in used and _is(jnp.floating, var) for var in eqn.outvars)
            if eqn.primitive.name in _SEARCHES and floats and _hides(eqn):
                return True
            own = [depends[var] for var in eqn.invars]
            if any(within(inner, on) for inner, _, _, on in _calls(eqn, own)):
                return True
        return False

    return within(program.code.jaxpr, program.code.given)


def switches_in(program: Program, shape: Shape, u: Inputs) -> list[Switch]:
    """The comparisons on a state of this shape that a program's results depend on."""
    found: list[Switch] = []

    def note(program: Program, x: jax.Array, u: Inputs) -> None:
        for switch, _, margin in _walk_program(program, x, u):
            found.extend([switch] * math.prod(margin.shape))

    jax.eval_shape(note, program, np.zeros(shape, default_float()), u)
    return found


def sides(programs: list[Program], x: jax.Array, u: Inputs) -> Sides:
    """The label and the margin of each switch of some programs."""
    labels, margins = [jnp.zeros(0)], [jnp.zeros(0)]
    for program in programs:
        for _, label, margin in _walk_program(program, x, u):
            labels.append(jnp.ravel(label).astype(float))
            margins.append(jnp.ravel(margin).astype(float))
    return jnp.nan_to_num(jnp.concatenate(labels)), jnp.concatenate(margins)


_Found = Iterator[tuple[Switch, jax.Array, jax.Array]]


def _walk_program(program: Program, x: jax.Array, u: Inputs) -> _Found:
    values = [*program.constants, x, *jax.tree.leaves(u)]
    return _walk(program.code.jaxpr, values, program.code.given)


def _is(kind: type, var: Var | Literal) -> bool:
    return jnp.issubdtype(var.aval.dtype, kind)  # type: ignore[attr-defined]


def _on_the_state(eqns: list[JaxprEqn], depends: Dependence) -> list[JaxprEqn]:
    on_it = [eqn for eqn in eqns if any(Depends.STATE in depends[var] for var in eqn.invars)]
    return [eqn for eqn in on_it if eqn.params.get("name") not in _REGULAR_CALLS]


def _calls(
    eqn: JaxprEqn, own: list[Depends]
) -> Iterator[tuple[Jaxpr, list[Array], slice, list[Depends]]]:
    """Each jaxpr that it calls, with its constants, its operands and what all those depend on."""
    for inner in called_by(eqn) if eqn.primitive.name in _CALLS else ():
        constants, jaxpr = list(getattr(inner, "consts", ())), getattr(inner, "jaxpr", inner)
        last = slice(len(own) - len(jaxpr.invars), None)  # not the index of a `cond`
        yield jaxpr, constants, last, [Depends.NOTHING] * len(constants) + own[last]


def _walk(jaxpr: Jaxpr, values: list[Array], given: list[Depends]) -> _Found:
    depends, live = Dependence(jaxpr, given), live_equations(jaxpr)
    eqns = _on_the_state(live, depends)
    used = {id(var) for var in (*jaxpr.outvars, *(var for eqn in live for var in eqn.invars))}
    wanted = [var for eqn in eqns for var in (*eqn.invars, *eqn.outvars)]
    exposed = jaxpr.replace(
        eqns=live, outvars=wanted, debug_info=jaxpr.debug_info.with_unknown_names()
    )
    split = len(jaxpr.constvars)
    results = jax.core.eval_jaxpr(exposed, values[:split], *values[split:])
    value = dict(zip(map(id, wanted), results, strict=True))
    for eqn in eqns:
        name = eqn.primitive.name
        operands = [jnp.asarray(value[id(var)]) for var in eqn.invars]
        own = [depends[var] for var in eqn.invars]
        if name in _SEARCHES:
            for var in eqn.outvars:
                if id(var) in used and _is(jnp.integer, var):
                    label = value[id(var)]
                    yield Switch(depends[var], True, name), label, jnp.nan * label
        elif _compares(eqn):
            jumps, rule = _RULES[name]
            curved = Depends.NOTHING if name in _ONCE else Depends.CURVED
            label, margin = rule(*operands)
            yield Switch(union(own) | curved, jumps, name), label, margin
        for inner, constants, last, inner_given in _calls(eqn, own):
            yield from _walk(inner, constants + operands[last], inner_given)


def _compares(eqn: JaxprEqn) -> bool:
    name = eqn.primitive.name
    truncates = name != "convert_element_type" or _is(jnp.integer, eqn.outvars[0])
    return name in _RULES and truncates and _is(jnp.floating, eqn.invars[0])


def _hides(eqn: JaxprEqn) -> bool:
    parts = [part for inner in called_by(eqn) for part in inner.eqns]
    return any((_compares(p) and p.primitive.name not in _SIGMOIDS) or _hides(p) for p in parts)
