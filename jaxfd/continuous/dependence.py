"""What a function of a model depends on, read from its jaxpr."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Flag, auto
from functools import cached_property, reduce
from operator import or_

import equinox as eqx
import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from jaxfd.continuous.functions import signature
from jaxfd.core.arrays import default_float, full_precision, is_traced
from jaxfd.core.pytrees import Frozen
from jaxfd.core.types import Array, Inputs, PyTree, Shape, T

_LINEAR = {"add", "sub", "neg", "convert_element_type", "broadcast_in_dim", "reshape"}
_LINEAR |= {"slice", "squeeze", "dynamic_slice", "concatenate", "stack", "unstack", "split"}
_JUMPS = {"lt", "le", "gt", "ge", "eq", "ne", "rem", "floor", "ceil", "round", "sign"}


class Depends(Flag):
    """What a value depends on."""

    NOTHING = 0
    STATE = auto()
    CURVED = auto()  # on the state, and not linearly
    INPUT = auto()
    PARAMETER = auto()  # on a leaf of the model, or on any other number that may change
    TRACED = auto()  # on such a number that is not known now


@dataclass(frozen=True, eq=False)
class _Code:
    """A jaxpr, and what its arguments depend on. Equal ones share compiled code."""

    jaxpr: Jaxpr
    given: list[Depends]

    @cached_property
    def _value(self) -> tuple[str | Depends, ...]:
        return signature(self.jaxpr), *self.given

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Code) and self._value == other._value

    def __hash__(self) -> int:
        return hash(self._value)


class Program(Frozen):
    """A function of (model, x, u), traced so that it can be read.

    Attributes:
        constants: what the function closes over, and then the model's leaves.
        code: its jaxpr takes the `constants`, the state and the leaves of the input.
        depends: what its results depend on.
    """

    constants: list[Array]
    code: _Code = eqx.field(static=True)
    depends: Depends = eqx.field(static=True)

    def __init__(
        self, function: Callable[[T, jax.Array, Inputs], PyTree], model: T, shape: Shape, u: Inputs
    ) -> None:
        flat = full_precision(lambda *at: jax.tree.leaves(function(*at)))
        closed = jax.make_jaxpr(flat)(model, np.zeros(shape, default_float()), u)
        leaves, unknown = jax.tree.leaves(model), Depends.PARAMETER | Depends.TRACED
        given = [unknown if is_traced(c) else Depends.NOTHING for c in closed.consts]
        given += [unknown if is_traced(leaf) else Depends.PARAMETER for leaf in leaves]
        given += [Depends.STATE] + [Depends.INPUT] * len(jax.tree.leaves(u))
        found = Dependence(closed.jaxpr, given)
        self.constants, self.code = [*closed.consts, *leaves], _Code(closed.jaxpr, given)
        self.depends = union([found[var] for var in closed.jaxpr.outvars])

    def known_results(self, xs: np.ndarray, u: Inputs) -> list[np.ndarray]:
        """The results at each of some states, as far as no traced value bears on them."""
        with jax.core.eval_context():
            return jax.device_get(_results(with_stand_ins(self), xs, u))


@jax.jit
def _results(program: Program, xs: jax.Array, u: Inputs) -> list[jax.Array]:
    jaxpr, constants = program.code.jaxpr, program.constants
    own, leaves = constants[: len(jaxpr.constvars)], constants[len(jaxpr.constvars) :]
    return jax.vmap(lambda x: jax.core.eval_jaxpr(jaxpr, own, *leaves, x, *jax.tree.leaves(u)))(xs)


def with_stand_ins(tree: T) -> T:
    """The same with arbitrary numbers in place of the traced leaves."""
    rng = np.random.default_rng(0)
    return jax.tree.map(lambda x: arbitrary(rng, x, 1)[0, ...] if is_traced(x) else x, tree)


def arbitrary(
    rng: np.random.Generator | np.random.RandomState, like: Array, count: int
) -> np.ndarray:
    """`count` values like this one, of many magnitudes and both signs."""
    shape = (count, *like.shape)
    values = rng.choice([-1, 1, 1, 1], shape) * 10 ** rng.uniform(-2, 4, shape)
    return values > 1 if like.dtype == bool else values.astype(like.dtype)


class Dependence:
    """What each variable of a jaxpr depends on, given what its arguments do."""

    def __init__(self, jaxpr: Jaxpr, given: list[Depends]) -> None:
        self._known = dict(zip([*jaxpr.constvars, *jaxpr.invars], given, strict=True))
        for eqn in jaxpr.eqns:
            operands = [self[var] for var in eqn.invars]
            name, varying = eqn.primitive.name, sum(Depends.STATE in each for each in operands)
            linear = name in _LINEAR or (name in ("mul", "dot_general") and varying == 1)
            linear |= name == "div" and Depends.STATE not in operands[1]
            curved = Depends.CURVED if varying and not linear else Depends.NOTHING
            self._known.update(dict.fromkeys(eqn.outvars, union(operands) | curved))

    def __getitem__(self, var: Var | Literal) -> Depends:
        return Depends.NOTHING if isinstance(var, Literal) else self._known[var]


def union(each: list[Depends]) -> Depends:
    """What any of them depends on."""
    return reduce(or_, each, Depends.NOTHING)


def live_equations(jaxpr: Jaxpr) -> list[JaxprEqn]:
    """The equations that the results need, which NumPyro's argument checks are not."""
    needed, live = {id(var) for var in jaxpr.outvars}, []
    for eqn in reversed(jaxpr.eqns):
        if any(id(var) in needed for var in eqn.outvars):
            needed.update(map(id, eqn.invars))
            live.append(eqn)
    return live[::-1]


def called_by(eqn: JaxprEqn) -> list[Jaxpr]:
    """The jaxprs that an equation calls."""
    return [value for value in jax.tree.leaves(list(eqn.params.values())) if hasattr(value, "eqns")]


def compares_input(program: Program) -> bool:
    """Whether its results can jump with the input, so that a rounding of it may change them."""

    def jumps(eqn: JaxprEqn) -> bool:
        inside = (part for jaxpr in called_by(eqn) for part in jaxpr.eqns)
        return eqn.primitive.name in _JUMPS or any(map(jumps, inside))

    jaxpr = program.code.jaxpr
    depends = Dependence(jaxpr, program.code.given)
    on_input = (eqn for eqn in live_equations(jaxpr) if Depends.INPUT in depends[eqn.outvars[0]])
    return any(map(jumps, on_input))
