"""The comparisons and Boolean signals that a monitor reads, and the signals behind them."""

from collections.abc import Container, Mapping, Sequence
from functools import reduce
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxfd.core.arrays import default_float, namespace, transforming, unmasked
from jaxfd.core.types import Numbers, Scalar, Shape
from jaxfd.logic.syntax import hint
from jaxfd.logic.tree import ZERO, Node, names, show, walk

_FUNCTIONS = {
    **{"+": "add", "-": "subtract", "*": "multiply", "/": "divide", "**": "power"},
    **{"neg": "negative", "min": "minimum", "max": "maximum"},
}
Signals = Mapping[str, Numbers]  # as users pass them
Values = Mapping[str, Scalar]  # of signals and constants, by name
Extents = dict[str, Shape]  # for each signal, the least shape that its indices need


def evaluate(node: Node, values: Values) -> Scalar:
    """The value of an expression: a Python float if it holds only those, else a JAX array."""
    if node.op == "number":
        return node.number
    if node.op == "name":
        value = values[node.name]
        return jnp.asarray(value)[..., *node.indices] if node.indices else value
    args = [evaluate(arg, values) for arg in node.args]
    on_host = all(isinstance(arg, float) for arg in args)
    function = getattr(np if on_host else jnp, _FUNCTIONS.get(node.op, node.op))
    with np.errstate(all="ignore"):
        result = function(*args) if len(args) == 1 else reduce(function, args)
    return float(result) if on_host else result


class Predicate(NamedTuple):
    """`left > right`, `left == right`, or with the operator "flag" the Boolean signal `left`."""

    operator: Literal[">", "==", "flag"]
    left: Node
    right: Node = ZERO

    def __repr__(self) -> str:
        if self.operator == "flag":
            return show(self.left)
        return show(Node(self.operator, (self.left, self.right)))

    def truth(self, values: Values) -> jax.Array:
        """Whether it holds."""
        compare = {">": jnp.greater, "==": jnp.equal, "flag": jnp.not_equal}[self.operator]
        return compare(evaluate(self.left, values), evaluate(self.right, values))

    def margin(self, values: Values) -> jax.Array:
        """Left minus right side, or ±1 for a Boolean signal. NaN stays NaN."""
        difference = jnp.subtract(evaluate(self.left, values), evaluate(self.right, values))
        return 2 * jnp.abs(jnp.sign(difference)) - 1 if self.operator == "flag" else difference


def as_predicate(node: Node, constants: Container[str]) -> tuple[Predicate, bool]:
    """The predicate of a comparison or flag, and whether the node affirms or denies it."""
    if node.op == "flag":
        name = node._replace(op="name")
        if node.name in constants:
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
    for node in (n for p in predicates for n in walk(p.left, p.right)):
        if node.op == "name" and node.name not in constants:
            before = zip(extents.get(node.name, node.indices), node.indices, strict=True)
            extents[node.name] = tuple(max(size, index + 1) for size, index in before)
    return extents


def read_signals(signals: Signals, extents: Extents, constants: Values) -> tuple[Values, Shape]:
    """The value of each name, with signals as float arrays, and their shape less indexed axes."""
    if not hasattr(signals, "keys"):
        raise ValueError(f"signals are a dict of arrays by name, not {type(signals).__name__}")
    given = [str(name) for name in signals]
    for name in constants:
        if name in given:
            raise ValueError(f"'{name}' is both a constant and a signal: rename one of them")
    values, shapes = dict(constants), {}
    for name, extent in extents.items():
        if name not in given:
            raise ValueError(
                f"the requirement reads '{name}'{hint(name, given)}, but the signals are "
                f"{given}: add it to them, or give it as a constant"
            )
        value = unmasked(signals[name])
        array = value if isinstance(value, jax.Array) else namespace(value).asarray(value)
        if array.dtype.kind in "cOSUMm":
            raise ValueError(f"the signal '{name}' must hold real numbers, not {array.dtype}")
        # A float32 stays one, so that it still equals the constant that it was rounded from.
        narrow = array.dtype == np.float32 and not transforming()
        values[name] = value = jnp.asarray(array, np.float32 if narrow else default_float())
        split = value.ndim - len(extent)
        if split < 0 or np.less(value.shape[split:], extent).any():
            raise ValueError(
                f"the requirement reads {name}{[n - 1 for n in extent]}, which a signal of shape "
                f"{value.shape} does not have: indices start at 0 and take the last axes"
            )
        shapes[name] = value.shape[:split]
    if not extents:
        shapes = {name: np.shape(signals[name]) for name in given[:1]}
    try:
        return values, np.broadcast_shapes(*shapes.values())
    except ValueError:
        raise ValueError(
            f"the signals' shapes {shapes} do not broadcast: a vector needs an index, as in x[0]"
        ) from None
