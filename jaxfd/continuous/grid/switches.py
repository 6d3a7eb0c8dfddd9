"""Where a model's functions jump or bend, read from the comparisons in their jaxprs.

Quadrature is only accurate on smooth pieces, so the grid must know every place where a
predicate, a guard, a `jnp.where` or a `jnp.clip` changes sides.
"""

import math
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from jaxfd.core.arrays import default_float, full_precision, is_traced

STATE, INPUT, TRACED, CURVED = "state", "input", "traced", "curved"
Tags = frozenset[str]


def _sides(margin: jax.Array) -> tuple[jax.Array, jax.Array]:
    return margin > 0, margin


def _levels(value: jax.Array) -> tuple[jax.Array, jax.Array]:
    return jnp.floor(value), value - jnp.round(value)


_SIGMOIDS = ("tanh", "logistic", "erf", "erfc", "atan")

# For each primitive: whether it jumps, and a label and a margin from its operands. The label
# changes where the margin is zero.
_RULES: dict[str, tuple[bool, Callable[..., tuple[jax.Array, jax.Array]]]] = {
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
_LINEAR = {"add", "sub", "neg", "convert_element_type", "broadcast_in_dim", "reshape"}
_LINEAR |= {"slice", "squeeze", "dynamic_slice", "concatenate", "stack", "unstack", "split"}


class Switch(NamedTuple):
    """One comparison: what it depends on, and whether the function jumps there or only bends.

    A sigmoid is `soft`: it counts only if it is steep enough to pass for a jump.
    """

    tags: Tags
    jumps: bool
    soft: bool = False


class HiddenSwitchError(ValueError):
    """A comparison inside a loop that cannot be unrolled."""


class Program:
    """A function of (x, u), traced once so that its dependencies and switches can be read.

    Attributes:
        tags: which of the state, the input and traced parameters its result depends on.
        constants: the values that it closes over.
    """

    def __init__(self, function: Callable[[jax.Array, Any], Any], x: Any, u: Any) -> None:
        self._function, self._example = full_precision(function), (x, u)
        self._trace()
        tags = _propagate(self._jaxpr, self._tags)
        self.tags: Tags = frozenset().union(*(_get(tags, var) for var in self._jaxpr.outvars))

    def _trace(self) -> None:
        closed = jax.make_jaxpr(lambda *at: jax.tree.leaves(self._function(*at)))(*self._example)
        self._jaxpr, self.constants = closed.jaxpr, list(closed.consts)
        self._tags = [frozenset([TRACED] * is_traced(constant)) for constant in self.constants]
        self._tags += [frozenset([STATE])]
        self._tags += [frozenset([INPUT])] * len(jax.tree.leaves(self._example[1]))

    @cached_property
    def switches(self) -> list[Switch]:
        """The comparisons on the state that the result depends on."""
        try:
            return self._list()
        except HiddenSwitchError:
            with jax.disable_jit():  # which unrolls loops of a fixed length
                self._trace()
            return self._list()

    def _list(self) -> list[Switch]:
        found: list[Switch] = []

        def note(constants: list, x: jax.Array, u: Any) -> None:
            for switch, _, margin in self._walk(constants, x, u):
                found.extend([switch] * math.prod(margin.shape))

        jax.eval_shape(note, self.constants, *self._example)
        return found

    def _walk(self, constants: list, x: jax.Array, u: Any) -> Iterator[tuple[Switch, Any, Any]]:
        return _walk(self._jaxpr, [*constants, x, *jax.tree.leaves(u)], self._tags)

    def evaluate(
        self, x: jax.Array, u: Any, constants: list | None = None
    ) -> tuple[jax.Array, jax.Array]:
        """The label and the margin of each switch."""
        found: list[Any] = list(
            self._walk(self.constants if constants is None else constants, x, u)
        )
        labels, margins = (
            jnp.concatenate([jnp.zeros(0)] + [jnp.ravel(row[i]).astype(float) for row in found])
            for i in (1, 2)
        )
        return jnp.nan_to_num(labels), margins

    def untraced_results(self, x: Any, u: Any) -> list[jax.Array]:
        """The results, as far as they do not depend on the traced values that it closes over."""
        constants = [rows[0] for rows in self.stand_ins(np.random.default_rng(0), 1)]
        with jax.core.eval_context():
            evaluate = jax.jit(partial(jax.core.eval_jaxpr, self._jaxpr))
            return evaluate(constants, x, *jax.tree.leaves(u))

    def stand_ins(self, rng: np.random.Generator, count: int) -> list:
        """`count` rows of constants, with arbitrary numbers in place of the traced ones."""
        return [
            arbitrary(rng, c, count) if is_traced(c) else np.broadcast_to(c, (count, *np.shape(c)))
            for c in self.constants
        ]


def arbitrary(rng: Any, like: Any, count: int) -> np.ndarray:
    """`count` values like this one, of many magnitudes and both signs."""
    shape = (count, *like.shape)
    values = rng.choice([-1, 1, 1, 1], shape) * 10 ** rng.uniform(-2, 4, shape)
    return values > 1 if like.dtype == bool else values.astype(like.dtype)


def _get(tags: dict, var: Any) -> Tags:
    return frozenset() if isinstance(var, Literal) else tags[var]


def _propagate(jaxpr: Any, given: list[Tags]) -> dict:
    tags = dict(zip([*jaxpr.constvars, *jaxpr.invars], given, strict=True))
    for eqn in jaxpr.eqns:
        operands = [_get(tags, var) for var in eqn.invars]
        name, varying = eqn.primitive.name, sum(STATE in operand for operand in operands)
        linear = name in _LINEAR or (name in ("mul", "dot_general") and varying == 1)
        linear |= name == "div" and STATE not in operands[1]
        merged = frozenset([CURVED] * bool(varying and not linear)).union(*operands)
        tags.update(dict.fromkeys(eqn.outvars, merged))
    return tags


def _live(jaxpr: Any) -> list:
    """The equations that the results need, which NumPyro's argument checks are not."""
    needed, live = {id(var) for var in jaxpr.outvars}, []
    for eqn in reversed(jaxpr.eqns):
        if any(id(var) in needed for var in eqn.outvars):
            needed.update(map(id, eqn.invars))
            live.append(eqn)
    return live[::-1]


def _is(kind: Any, var: Any) -> bool:
    return jnp.issubdtype(var.aval.dtype, kind)


def _walk(jaxpr: Any, values: list, given: list[Tags]) -> Iterator[tuple[Switch, Any, Any]]:
    tags, live = _propagate(jaxpr, given), _live(jaxpr)
    eqns = [eqn for eqn in live if any(STATE in _get(tags, var) for var in eqn.invars)]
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
        own = [_get(tags, var) for var in eqn.invars]
        if eqn.params.get("name") in _REGULAR_CALLS:
            continue
        if name == "custom_vjp_call":
            raise ValueError(
                "the model calls a function with no forward derivative, such as an adaptive ODE "
                "solver, so no grid can be sized for it: take fixed steps, or use a ParticleFilter"
            )
        if name in _SEARCHES:
            if any(_is(jnp.floating, var) for var in eqn.outvars if id(var) in used) and _hides(
                eqn
            ):
                raise HiddenSwitchError(
                    "the model makes a comparison inside a while_loop, where a grid cannot find "
                    "it: give the loop a fixed length, or use a ParticleFilter"
                )
            for var in eqn.outvars:
                if id(var) in used and _is(jnp.integer, var):
                    yield Switch(tags[var], True), value[id(var)], jnp.full(var.aval.shape, jnp.nan)
        elif _compares(eqn):
            jumps, rule = _RULES[name]
            once = name in ("lt", "le", "gt", "ge", "max", "min", "abs", "sign", *_SIGMOIDS)
            curved = frozenset([CURVED] * (not once))
            yield Switch(curved.union(*own), jumps, name in _SIGMOIDS), *rule(*operands)
        elif name in _CALLS:
            for inner in _inner(eqn):
                constants, inner = (
                    list(getattr(inner, "consts", ())),
                    getattr(inner, "jaxpr", inner),
                )
                last = slice(len(operands) - len(inner.invars), None)  # not the index of a `cond`
                fixed = [frozenset[str]()] * len(constants)
                yield from _walk(inner, constants + operands[last], fixed + own[last])


def _compares(eqn: Any) -> bool:
    name = eqn.primitive.name
    truncates = name != "convert_element_type" or _is(jnp.integer, eqn.outvars[0])
    return name in _RULES and truncates and _is(jnp.floating, eqn.invars[0])


def _inner(eqn: Any) -> list:
    return [value for value in jax.tree.leaves(list(eqn.params.values())) if hasattr(value, "eqns")]


def _hides(eqn: Any) -> bool:
    parts = [part for inner in _inner(eqn) for part in inner.eqns]
    return any((_compares(p) and p.primitive.name not in _SIGMOIDS) or _hides(p) for p in parts)


def crossings(
    along: Callable[[jax.Array], tuple[jax.Array, jax.Array]],
    low: float,
    high: float,
    scan: int,
    slots: int,
) -> tuple[jax.Array, jax.Array]:
    """The places in (low, high) where a label changes, and how many there are.

    Args:
        along: the labels and margins at one place on a line.
        low: where the line starts, and what fills the slots left over.
        high: where it ends.
        scan: the evenly spaced places to look at first.
        slots: the most crossings to return. They follow their margins under `grad`.
    """
    labels_at = jax.vmap(lambda place: jax.lax.stop_gradient(along(place)[0]))
    even = np.linspace(low, high, scan, dtype=default_float())
    rows = np.arange(slots)

    def search(found: jax.Array, _: None) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
        places = _merge(even, found)
        labels = labels_at(places)
        changes = labels[1:] != labels[:-1]
        gap, switch = jnp.nonzero(changes, size=slots)

        def halve(_: int, bracket: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            middle = sum(bracket) / 2
            same = labels_at(middle)[rows, switch] == labels[gap, switch]
            return jnp.where(same, middle, bracket[0]), jnp.where(same, bracket[1], middle)

        digits = np.finfo(even.dtype).nmant
        left, _right = jax.lax.fori_loop(0, digits, halve, (places[gap], places[gap + 1]))
        count = changes.sum()
        return jnp.where(rows < count, left, low), (switch, count)

    # The second pass also looks at what the first found: a narrow band lies around its kink.
    found, (switches, counts) = jax.lax.scan(search, jnp.full(slots, low, even.dtype), length=2)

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
