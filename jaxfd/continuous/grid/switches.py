"""Where a model's functions jump or bend, read from the comparisons in their jaxprs.

Quadrature is only accurate on smooth pieces, so the grid must know every place where a
predicate, a guard, a `jnp.where` or a `jnp.clip` changes sides.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from jaxfd.continuous.dependence import Dependence, Depends, Program, union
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
    "sign": (True, _sides),
    "atan2": (True, lambda a, b: _sides(a + 0 * b)),
    **dict.fromkeys(_SIGMOIDS, (True, _sides)),
    "round": (True, lambda a: _levels(a + 0.5)),
    "rem": (True, lambda a, b: _levels(a / b)),
    "clamp": (False, lambda low, a, high: _sides((a - low) * (high - a))),
}
_SEARCHES = {"scan", "while", "argmax", "argmin", "searchsorted"}
_CALLS = {"jit", "cond", "checkpoint", "remat2", "closed_call", "custom_jvp_call"}
_REGULAR_CALLS = {"logaddexp", "softplus", "log_sigmoid", "sinc", "log_ndtr", "ndtr"}


class Switch(NamedTuple):
    """One comparison: what it depends on, and whether the function jumps there or only bends.

    A sigmoid is `soft`: it counts only if it is steep enough to pass for a jump.
    """

    depends: Depends
    jumps: bool
    soft: bool = False


class HiddenSwitchError(ValueError):
    """A comparison inside a loop, which has to be unrolled for it to be seen."""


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


def _live(jaxpr: Jaxpr) -> list[JaxprEqn]:
    """The equations that the results need, which NumPyro's argument checks are not."""
    needed, live = {id(var) for var in jaxpr.outvars}, []
    for eqn in reversed(jaxpr.eqns):
        if any(id(var) in needed for var in eqn.outvars):
            needed.update(map(id, eqn.invars))
            live.append(eqn)
    return live[::-1]


def _is(kind: type, var: Var | Literal) -> bool:
    return jnp.issubdtype(var.aval.dtype, kind)  # type: ignore[attr-defined]


def _walk(jaxpr: Jaxpr, values: list[Array], given: list[Depends]) -> _Found:
    depends, live = Dependence(jaxpr, given), _live(jaxpr)
    eqns = [eqn for eqn in live if any(Depends.STATE in depends[var] for var in eqn.invars)]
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
        if eqn.params.get("name") in _REGULAR_CALLS:
            continue
        if name == "custom_vjp_call":
            raise ValueError(
                "the model calls a function with no forward derivative, such as an adaptive ODE "
                "solver, so no grid can be sized for it: take fixed steps, or use a ParticleFilter"
            )
        if name in _SEARCHES:
            results = [var for var in eqn.outvars if id(var) in used]
            if any(_is(jnp.floating, var) for var in results) and _hides(eqn):
                raise HiddenSwitchError(
                    "the model makes a comparison inside a while_loop, where a grid cannot find "
                    "it: give the loop a fixed length, or use a ParticleFilter"
                )
            for var in results:
                if _is(jnp.integer, var):
                    yield Switch(depends[var], True), (label := value[id(var)]), jnp.nan * label
        elif _compares(eqn):
            jumps, rule = _RULES[name]
            once = name in ("lt", "le", "gt", "ge", "max", "min", "abs", "sign", *_SIGMOIDS)
            curved = Depends.NOTHING if once else Depends.CURVED
            label, margin = rule(*operands)
            yield Switch(union(own) | curved, jumps, name in _SIGMOIDS), label, margin
        elif name in _CALLS:
            for inner in _inner(eqn):
                constants = list(getattr(inner, "consts", ()))
                inner = getattr(inner, "jaxpr", inner)
                last = slice(len(operands) - len(inner.invars), None)  # not the index of a `cond`
                fixed = [Depends.NOTHING] * len(constants)
                yield from _walk(inner, constants + operands[last], fixed + own[last])


def _compares(eqn: JaxprEqn) -> bool:
    name = eqn.primitive.name
    truncates = name != "convert_element_type" or _is(jnp.integer, eqn.outvars[0])
    return name in _RULES and truncates and _is(jnp.floating, eqn.invars[0])


def _inner(eqn: JaxprEqn) -> list[Jaxpr]:
    return [value for value in jax.tree.leaves(list(eqn.params.values())) if hasattr(value, "eqns")]


def _hides(eqn: JaxprEqn) -> bool:
    parts = [part for inner in _inner(eqn) for part in inner.eqns]
    return any((_compares(p) and p.primitive.name not in _SIGMOIDS) or _hides(p) for p in parts)


def crossings(
    along: Callable[[jax.Array], Sides],
    low: float,
    high: float,
    scan: int,
    most: int,
) -> tuple[jax.Array, jax.Array]:
    """The places in (low, high) where a label changes, and how many there are.

    Args:
        along: the labels and margins at one place on a line.
        low: where the line starts, and what fills the places left over.
        high: where it ends.
        scan: the evenly spaced places to look at first.
        most: how many places to return. They follow their margins under `grad`.
    """
    labels_at = jax.vmap(lambda place: jax.lax.stop_gradient(along(place)[0]))
    even = np.linspace(low, high, scan, dtype=default_float())
    rows = np.arange(most)

    def search(found: jax.Array, _: None) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
        places = _merge(even, found)
        labels = labels_at(places)
        changes = labels[1:] != labels[:-1]
        gap, switch = jnp.nonzero(changes, size=most)

        def halve(_: int, bracket: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            middle = sum(bracket) / 2
            same = labels_at(middle)[rows, switch] == labels[gap, switch]
            return jnp.where(same, middle, bracket[0]), jnp.where(same, bracket[1], middle)

        digits = np.finfo(even.dtype).nmant
        left, _right = jax.lax.fori_loop(0, digits, halve, (places[gap], places[gap + 1]))
        count = changes.sum()
        return jnp.where(rows < count, left, low), (switch, count)

    # The second pass also looks at what the first found: a narrow band lies around its kink.
    found, (switches, counts) = jax.lax.scan(search, jnp.full(most, low, even.dtype), length=2)

    def follow(place: jax.Array, switch: jax.Array) -> jax.Array:
        margin, slope = jax.jvp(lambda t: along(t)[1][switch], (place,), (jnp.ones_like(place),))
        slope = jax.lax.stop_gradient(slope)
        usable = jnp.isfinite(margin) & (jnp.abs(slope) > 0)
        change = margin - jax.lax.stop_gradient(margin)
        return place - jnp.where(usable, change / jnp.where(usable, slope, 1), 0)

    moved = jax.vmap(follow)(jax.lax.stop_gradient(found), switches[-1])
    return jnp.where(rows < counts[-1], moved, low), counts[-1]


def _merge(even: np.ndarray, found: jax.Array) -> jax.Array:
    """Evenly spaced places, with the nearest inner ones moved onto those found."""
    nearest = jnp.round((found - even[0]) / (even[-1] - even[0]) * (len(even) - 1)).astype(int)
    inner = (nearest > 0) & (nearest < len(even) - 1)
    return jnp.asarray(even).at[jnp.where(inner, nearest, len(even))].set(found, mode="drop")
