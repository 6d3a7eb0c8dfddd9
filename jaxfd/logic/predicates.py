"""The comparisons and Boolean signals that a monitor reads."""

import math
from collections.abc import Callable, Container, Mapping, Sequence
from functools import reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxfd.logic.syntax import ZERO, Node, names, show, walk

_FUNCTIONS = {
    **{"+": "add", "-": "subtract", "*": "multiply", "/": "divide", "**": "power"},
    **{"neg": "negative", "min": "minimum", "max": "maximum"},
}
_ONE = Node("number", (), 1.0)
Linear = dict[Node, float]  # a sum of terms, each with its coefficient
Extents = dict[str, tuple[int, ...]]  # for each signal, the least shape that its indices need


def evaluate(node: Node, values: Mapping[str, Any]) -> Any:
    """The value of an expression: a Python float if it holds only those, else a JAX array."""
    if node.op == "number":
        return node.value
    if node.op == "name":
        name, indices = node.value
        return values[name][(..., *indices)] if indices else values[name]
    args = [evaluate(arg, values) for arg in node.args]
    on_host = all(isinstance(arg, float) for arg in args)
    function: Callable[..., Any] = getattr(np if on_host else jnp, _FUNCTIONS.get(node.op, node.op))
    with np.errstate(all="ignore"):
        result = function(*args) if len(args) == 1 else reduce(function, args)
    return float(result) if on_host else result


class Predicate(NamedTuple):
    """`left > right`, `left == right`, or with the operator "flag" the Boolean signal `left`."""

    operator: str
    left: Node
    right: Node = ZERO

    def __repr__(self) -> str:
        if self.operator == "flag":
            return show(self.left)
        return show(Node(self.operator, (self.left, self.right)))

    def truth(self, values: Mapping[str, Any]) -> jax.Array:
        """Whether it holds."""
        compare = {">": jnp.greater, "==": jnp.equal, "flag": jnp.not_equal}[self.operator]
        return compare(evaluate(self.left, values), evaluate(self.right, values))

    def margin(self, values: Mapping[str, Any]) -> jax.Array:
        """Left minus right side, or ±1 for a Boolean signal. NaN stays NaN."""
        difference = jnp.subtract(evaluate(self.left, values), evaluate(self.right, values))
        return 2 * jnp.abs(jnp.sign(difference)) - 1 if self.operator == "flag" else difference


def as_predicate(node: Node, constants: Container[str]) -> tuple[Predicate, bool]:
    """The predicate of a comparison or flag, and whether the node affirms or denies it."""
    if node.op == "flag":
        name = node._replace(op="name")
        if node.value[0] in constants:
            return Predicate("==", name), False
        return Predicate("flag", name), True
    if node.op in ("==", "!="):
        sides = sorted(node.args, key=lambda side: (is_constant(side, constants), show(side)))
        return Predicate("==", *sides), node.op == "=="
    sides = list(node.args if node.op in (">", "<=") else node.args[::-1])
    return Predicate(">", *sides), node.op in (">", "<")


def is_constant(node: Node, constants: Container[str]) -> bool:
    """Whether an expression reads no signal."""
    return all(name in constants for name in names(node))


def signal_extents(predicates: Sequence[Predicate], constants: Container[str]) -> Extents:
    """The signals that predicates read, in order of appearance."""
    extents: Extents = {}
    for node in (n for p in predicates for side in (p.left, p.right) for n in walk(side)):
        if node.op == "name" and node.value[0] not in constants:
            name, indices = node.value
            before = extents.get(name, indices)
            extents[name] = tuple(max(a, i + 1) for a, i in zip(before, indices, strict=True))
    return extents


class Cut(NamedTuple):
    """A comparison rearranged as `sign * (subject - threshold)` against zero."""

    subject: tuple[tuple[Node, float], ...]
    sign: int
    terms: tuple[tuple[Node, float], ...]

    def threshold(self, constants: Mapping[str, Any]) -> Any:
        """The value of the subject at which the two sides are equal."""
        total = sum((weight * evaluate(term, constants) for term, weight in self.terms), 0.0)
        # Rounding must not open a gap between 0.1 + 0.2 and 0.3.
        return float(f"{total:.14g}") if isinstance(total, float) else total


def as_cut(predicate: Predicate, constants: Container[str]) -> Cut:
    """Move the signals to one side, so that `x > y + 2` and `2 * y > 2 * x` share a subject."""
    form = _linear(Node("-", (predicate.left, predicate.right)))
    if not all(map(math.isfinite, form.values())):
        raise ValueError(f"'{predicate}' holds a number that is not finite")
    terms = sorted(((t, w) for t, w in form.items() if w), key=lambda pair: show(pair[0]))
    subject = [(t, w) for t, w in terms if not is_constant(t, constants)]
    lead = subject[0][1] if subject else 1.0
    return Cut(
        tuple((t, w / lead) for t, w in subject),
        1 if lead > 0 else -1,
        tuple((t, -w / lead) for t, w in terms if is_constant(t, constants)),
    )


def _linear(node: Node) -> Linear:
    """An expression as a weighted sum of terms that are not themselves sums."""
    if not names(node):
        return {_ONE: evaluate(node, {})}
    match node.op, node.args:
        case "neg", (operand,):
            return _scaled(operand, -1.0)
        case "+" | "-", (left, right):
            total = _linear(left)
            for term, weight in _scaled(right, 1.0 if node.op == "+" else -1.0).items():
                total[term] = total.get(term, 0.0) + weight
            return total
        case "*", (left, right) if not names(left):
            return _scaled(right, evaluate(left, {}))
        case "*" | "/", (left, right) if not names(right):
            return _scaled(left, evaluate(Node(node.op, (_ONE, right)), {}))
    return {node: 1.0}


def _scaled(node: Node, factor: float) -> Linear:
    return {term: factor * weight for term, weight in _linear(node).items()}
