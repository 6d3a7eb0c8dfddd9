"""Whether a model's function is affine in the state, and which directions of the state it reads.

Both are read from its jaxpr, so neither can miss a bend between two probes. An operation that is
not listed here counts as curved.
"""

from enum import IntEnum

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
    with_stand_ins,
)
from jaxfd.core.arrays import default_float
from jaxfd.core.types import Inputs, PyTree, Shape

_SUMS = {"add", "add_any", "sub", "neg", "reduce_sum", "cumsum", "convert_element_type", "copy"}
_SUMS |= {"broadcast_in_dim", "reshape", "squeeze", "transpose", "rev", "tile", "slice", "pad"}
_SUMS |= {"concatenate", "stack", "unstack", "split", "optimization_barrier"}
_PICKS = {"select_n", "gather", "dynamic_slice", "dynamic_update_slice"}
_PICKS |= {"scatter", "scatter-add", "scatter-sub"}
_PRODUCTS = {"mul", "dot_general", "conv_general_dilated", "scatter-mul"}
_CALLS = {"jit", "closed_call", "checkpoint", "remat2", "custom_jvp_call", "cond", "scan"}


class Degree(IntEnum):
    """How a value depends on the state."""

    CONSTANT = 0
    AFFINE = 1
    CURVED = 2


class _Degrees:
    """That of each variable of a jaxpr, given those of its constants and arguments."""

    def __init__(self, jaxpr: Jaxpr, given: list[Degree], fixed: Dependence | None = None) -> None:
        """With `fixed`, a slope that an input or a parameter can change counts as a curve."""
        variables = [*jaxpr.constvars, *jaxpr.invars]
        given = [Degree.CONSTANT] * (len(variables) - len(given)) + given
        self._known = dict(zip(variables, given, strict=True))
        for eqn in jaxpr.eqns:
            operands = [self[var] for var in eqn.invars]
            found = _of_equation(eqn, operands)
            if fixed and eqn.primitive.name not in _SUMS and any(operands):
                varies = union([fixed[var] for var in eqn.invars]) & (
                    Depends.INPUT | Depends.PARAMETER
                )
                found = [Degree.CURVED] * len(found) if varies else found
            for var, degree in zip(eqn.outvars, found, strict=True):
                real = jnp.issubdtype(getattr(var.aval, "dtype", bool), jnp.floating)
                self._known[var] = degree if real or not degree else Degree.CURVED
        self.results = [self[var] for var in jaxpr.outvars]

    def __getitem__(self, var: Var | Literal) -> Degree:
        return Degree.CONSTANT if isinstance(var, Literal) else self._known[var]


def _of_equation(eqn: JaxprEqn, operands: list[Degree]) -> list[Degree]:
    name, most = eqn.primitive.name, max(operands, default=Degree.CONSTANT)
    if most and name in _CALLS:
        return _of_call(eqn, operands)
    # An index or a condition that depends on the state is no float, so it is curved already.
    affine = name in _SUMS or name in _PICKS
    affine |= name in _PRODUCTS and sum(map(bool, operands)) == 1
    affine |= name == "div" and not operands[1]
    affine |= name == "integer_pow" and eqn.params["y"] == 1
    affine |= name == "triangular_solve" and not operands[0]
    affine |= name == "custom_linear_solve" and not any(operands[: -len(eqn.outvars)])
    return [most if affine or not most else Degree.CURVED] * len(eqn.outvars)


def _of_call(eqn: JaxprEqn, operands: list[Degree]) -> list[Degree]:
    inner = [getattr(each, "jaxpr", each) for each in called_by(eqn)]
    if eqn.primitive.name == "cond":
        branches = [_Degrees(each, operands[1:]).results for each in inner]
        return [max(operands[0], *each) for each in zip(*branches, strict=True)]
    found = _Degrees(inner[0], operands).results
    if eqn.primitive.name != "scan":
        return found
    # What a loop carries has one shape inside and out. It comes first of the results, and last of
    # the arguments that are not scanned over.
    carried, end = _alike(eqn.outvars, inner[0].outvars), _alike(eqn.invars, inner[0].invars)
    again = list(operands)
    again[end - carried : end] = map(max, operands[end - carried : end], found)
    return found if again == operands else _of_call(eqn, again)


def _alike(outer: PyTree, inner: PyTree) -> int:
    return sum(a.aval.shape == b.aval.shape for a, b in zip(outer, inner, strict=True))


def _degrees(program: Program, fixed: bool) -> _Degrees:
    jaxpr, given = program.code.jaxpr, program.code.given
    degrees = [Degree(Depends.STATE in each) for each in given]
    return _Degrees(jaxpr, degrees, Dependence(jaxpr, given) if fixed else None)


def degree_of(program: Program) -> Degree:
    """The highest among its results."""
    return max(_degrees(program, False).results, default=Degree.CONSTANT)


def directions_of(program: Program, shape: Shape, u: Inputs) -> np.ndarray:
    """Rows whose products with a flat state settle its results, under any input and parameters."""
    jaxpr, degrees = program.code.jaxpr, _degrees(program, True)
    live = live_equations(jaxpr)
    bends = [eqn for eqn in live if any(degrees[var] == Degree.CURVED for var in eqn.outvars)]
    read = [*jaxpr.outvars, *(var for eqn in bends for var in eqn.invars)]
    read = list(dict.fromkeys(var for var in read if degrees[var] == Degree.AFFINE))
    states = int(np.prod(shape))
    if not read:
        return np.zeros((0, states))
    exposed = jaxpr.replace(
        eqns=live, outvars=read, debug_info=jaxpr.debug_info.with_unknown_names()
    )
    exposed = exposed.replace(eqns=live_equations(exposed))
    split = len(jaxpr.constvars)

    @jax.jit
    def slopes(constants: PyTree, x: jax.Array, u: PyTree) -> jax.Array:
        def values(x: jax.Array) -> jax.Array:
            found = jax.core.eval_jaxpr(exposed, constants[:split], *constants[split:], x, *u)
            return jnp.concatenate(list(map(jnp.ravel, found)))

        return jax.jacfwd(values)(x).reshape(-1, states)

    with jax.core.eval_context():
        x = np.zeros(shape, default_float())
        return np.asarray(slopes(with_stand_ins(program).constants, x, jax.tree.leaves(u)), float)
