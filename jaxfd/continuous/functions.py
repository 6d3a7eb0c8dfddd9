"""Users' model functions as pytrees.

A Python function hides what it depends on: traced values that it closes over, and variables that
may change after it was given. So each is recorded once, as a jaxpr. The traced values become
leaves, and all else is static and is compared by what it computes. The same model written again
then shares compiled code, and a changed one never does.
"""

import copy
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, Literal
from jax.tree_util import PyTreeDef

from jaxfd.core.arrays import default_float, digest, full_precision, is_traced
from jaxfd.core.pytrees import Frozen
from jaxfd.core.types import Array, PyTree

Function = Callable[..., PyTree]
"""One of a model's functions, of (x, u) or of (x, u, params)."""

_UNSEEN = "unseen"


@dataclass(frozen=True)
class _Recording:
    """What a function did with arguments like `example`. Only the `signature` is compared.

    Attributes:
        dtype: the floats that JAX was set to.
        jaxpr: None if the function gives a distribution of the user's own, which may hold more
            than it shows. The function is then called each time, and shares no compiled code.
        constants: the jaxpr's first arguments, with None in place of each traced value.
        result: the structure of the result.
    """

    signature: str
    dtype: np.dtype
    function: Function = field(compare=False)
    example: PyTree = field(compare=False)
    jaxpr: Jaxpr | None = field(compare=False, default=None)
    constants: tuple[Array | None, ...] = field(compare=False, default=())
    result: PyTreeDef | None = field(compare=False, default=None)

    def __reduce__(self) -> tuple[object, ...]:
        return _record_again, (self.function, self.example, self.dtype, self.signature)


class ModelFunction(Frozen):
    """A function that is called as it stood when it was given.

    Attributes:
        captured: the traced values that it closes over.
    """

    captured: list[Array]
    _recordings: tuple[_Recording, ...] = eqx.field(static=True)

    def __init__(self, function: Function, *example: PyTree) -> None:
        recording, self.captured = _record(original(function), _shapes(example))
        self._recordings = (recording, *([] if self.captured else _in_float64(recording)))

    def __call__(self, *args: PyTree) -> PyTree:
        """The function's result."""
        recording = next((each for each in self._recordings if self._fits(each, args)), None)
        # Under `disable_jit` loops are to be unrolled, which only the function itself can do.
        if not (recording and recording.jaxpr and recording.result) or jax.config.jax_disable_jit:  # type: ignore[attr-defined]
            return self.function(*args)
        captured = iter(self.captured)
        constants = [next(captured) if value is None else value for value in recording.constants]
        given = jax.tree.map(lambda x, like: jnp.asarray(x, like.dtype), args, recording.example)
        leaves = jax.core.eval_jaxpr(recording.jaxpr, [], *constants, *jax.tree.leaves(given))
        return jax.tree.unflatten(recording.result, leaves)

    def _fits(self, recording: _Recording, args: PyTree) -> bool:
        given, example = _shapes(args), recording.example
        if self.captured:  # They may have changed, so the recording serves the other precision too.
            return jax.tree.map(np.shape, given) == jax.tree.map(np.shape, example)
        return recording.dtype == default_float() and given == example

    @property
    def function(self) -> Function:
        """The function as it was given."""
        return self._recordings[0].function

    def __repr__(self) -> str:
        return repr(self.function)


def original(function: Function) -> Function:
    """The user's own function, unless the traced values that it closed over have moved on."""
    if isinstance(function, ModelFunction) and not function.captured:
        return function.function
    return function


def classes_in(structure: PyTreeDef) -> Iterator[type]:
    """The class of every node of a pytree."""
    if node := structure.node_data():
        yield node[0]
    for child in structure.children():
        yield from classes_in(child)


def is_standard(kind: type) -> bool:
    """Whether it is Python's or NumPyro's own. A user's class may hold more than it declares."""
    return kind.__module__.partition(".")[0] in ("builtins", "collections", "numpyro")


def _shapes(tree: PyTree) -> PyTree:
    def shape(leaf: PyTree) -> jax.ShapeDtypeStruct:
        kind = leaf if isinstance(leaf, jax.ShapeDtypeStruct) else jax.typeof(leaf)
        return jax.ShapeDtypeStruct(kind.shape, jax.dtypes.canonicalize_dtype(kind.dtype))

    return jax.tree.map(shape, tree)


@full_precision
def _record(function: Function, example: PyTree) -> tuple[_Recording, list[Array]]:
    """The recording, and the traced values that the function closes over."""
    found = []

    def arrays(*args: PyTree) -> list[Array]:
        leaves, structure = jax.tree.flatten(function(*args))
        found.append((structure, all(map(eqx.is_array_like, leaves))))
        return list(filter(eqx.is_array_like, leaves))

    closed = jax.make_jaxpr(arrays)(*example)
    ((result, numeric),) = found
    if not (numeric and all(map(is_standard, classes_in(result)))):
        return _Recording(_unique(), default_float(), function, example), []

    captured = [constant for constant in closed.consts if is_traced(constant)]
    constants = tuple(None if is_traced(c) else copy.copy(c) for c in closed.consts)
    name = signature(closed.jaxpr, constants, str(result))
    if captured and "scan" in str(closed.jaxpr):  # Unrolling it will call these very tracers.
        name = _unique()
    # While JAX's float32 copy of a NumPy array lives, it serves that copy in float64 too. So the
    # jaxpr that is kept must not hold it.
    jaxpr = closed.jaxpr.replace(
        constvars=[],
        invars=[*closed.jaxpr.constvars, *closed.jaxpr.invars],
        debug_info=closed.jaxpr.debug_info.with_unknown_names(),
    )
    return _Recording(name, default_float(), function, example, jaxpr, constants, result), captured


def _in_float64(narrow: _Recording) -> list[_Recording]:
    """The same function with all the digits of its numbers, for when float32 proves too coarse."""
    if narrow.dtype == np.float64 or narrow.jaxpr is None:
        return []

    def widen(leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(leaf.shape, float if leaf.dtype == narrow.dtype else leaf.dtype)

    with jax.enable_x64(True), suppress(TypeError):  # It may insist on float32 somewhere.
        wide = _record(narrow.function, jax.tree.map(widen, narrow.example))[0]
        # The user's own JAX code may hold such a copy.
        stale = [isinstance(c, np.ndarray) and c.dtype == np.float32 for c in wide.constants]
        pairs = zip(wide.constants, stale, strict=True)
        return [replace(wide, constants=tuple(np.array(c, float) if s else c for c, s in pairs))]
    return []


def signature(jaxpr: Jaxpr, constants: Sequence[Array | None] = (), note: str = "") -> str:
    """A hash of what a jaxpr computes, or a new one each time if that cannot be seen."""
    text = f"{jaxpr} {note}"
    if "callback" in text or " at 0x" in text:
        return _unique()
    return digest(text.encode(), [*known_numbers(jaxpr, constants)])


def _record_again(function: Function, example: PyTree, dtype: np.dtype, before: str) -> _Recording:
    """A pickle holds only a function's name, and the variables that it reads may differ here."""
    with jax.enable_x64(dtype == np.float64):
        recording = _record(function, _shapes(example))[0]
    if recording.signature != before and not before.startswith(_UNSEEN):
        raise ValueError(
            f"{function!r} does not compute what it did in the model that was pickled. A variable "
            "that it reads has changed, or JAX's version: give its numbers as `params`"
        )
    return recording


def _unique() -> str:
    return f"{_UNSEEN} {uuid.uuid4()}"


def known_numbers(jaxpr: Jaxpr, constants: Sequence[Array | None]) -> Iterator[Array]:
    """The numbers in a jaxpr and in those that it calls, which its text may leave out."""
    atoms = [
        *getattr(jaxpr, "jaxpr", jaxpr).outvars,
        *(var for eqn in jaxpr.eqns for var in eqn.invars),
    ]
    settings = jax.tree.leaves([list(eqn.params.values()) for eqn in jaxpr.eqns])
    literals = [atom.val for atom in atoms if isinstance(atom, Literal)]
    for value in jax.tree.leaves([constants, literals, settings]):
        if hasattr(value, "eqns"):
            yield from known_numbers(value, getattr(value, "consts", ()))
        elif eqx.is_array_like(value) and not is_traced(value):
            is_key = jnp.issubdtype(getattr(value, "dtype", float), jax.dtypes.prng_key)
            with jax.core.eval_context():
                numbers = jax.random.key_data(value) if is_key else value
            yield numbers
