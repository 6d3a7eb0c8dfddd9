"""Calling a small compiled function with few arrays, since each one costs microseconds to pass."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from jaxfd.core.arrays import default_float
from jaxfd.core.types import Array, PyTree, T


class _Packing:
    """Where each leaf of a pytree lies in one vector. Integers and Booleans keep their bits."""

    def __init__(self, example: PyTree) -> None:
        leaves, self._structure = jax.tree.flatten(jax.eval_shape(lambda tree: tree, example))
        self._float = default_float()
        self._int = np.dtype(f"i{self._float.itemsize}")
        ends = np.cumsum([leaf.size for leaf in leaves]).tolist()
        self._leaves = [
            (slice(end - leaf.size, end), leaf.shape, leaf.dtype, leaf.dtype == self._float)
            for leaf, end in zip(leaves, ends, strict=True)
        ]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Packing) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return len(self._leaves)

    def pack(self, tree: PyTree) -> np.ndarray:
        bits = np.empty(self._leaves[-1][0].stop, self._int)
        views = bits, bits.view(self._float)
        leaves = self._structure.flatten_up_to(tree)  # type: ignore[attr-defined]
        for leaf, (place, _, _, real) in zip(leaves, self._leaves, strict=True):
            views[real][place] = np.asarray(leaf).ravel()
        return bits

    def unpack(self, bits: Array) -> PyTree:
        views = bits, bits.view(self._float)
        leaves = [
            views[real][place].reshape(shape).astype(dtype, copy=False)
            for place, shape, dtype, real in self._leaves
        ]
        return jax.tree.unflatten(self._structure, leaves)

    def pack_traced(self, tree: PyTree) -> jax.Array:
        leaves = [jnp.ravel(leaf) for leaf in jax.tree.leaves(tree)]
        return jnp.concatenate(
            [x.view(self._int) if x.dtype == self._float else x.astype(self._int) for x in leaves]
        )


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Packed:
    bits: jax.Array
    packing: _Packing = field(metadata={"static": True})


@partial(jax.jit, static_argnums=(0, 1, 2))
def _call(
    function: Callable[[PyTree, PyTree, PyTree], PyTree],
    structure: jax.tree_util.PyTreeDef,
    given: _Packing,
    leaves: list[jax.Array],
    fixed: PyTree,
    bits: jax.Array,
) -> _Packed:
    result = function(jax.tree.unflatten(structure, leaves), fixed, given.unpack(bits))
    returned = _Packing(result)
    return _Packed(returned.pack_traced(result), returned)


def packed(
    function: Callable[[PyTree, PyTree, PyTree], T], first: PyTree, example: PyTree
) -> Callable[[PyTree, PyTree], T]:
    """`function(first, fixed, varying)` compiled, as a function of the last two. It gives NumPy.

    `fixed` stays on the device. `varying`, which is like `example`, and the result each travel as
    one vector.
    """
    leaves, structure = jax.tree.flatten(jax.device_put(first))
    given = _Packing(example)

    def call(fixed: PyTree, varying: PyTree) -> T:
        result = _call(function, structure, given, leaves, fixed, given.pack(varying))
        return result.packing.unpack(np.asarray(result.bits))

    return call
