"""Calling a small compiled function with few arrays, since each one costs microseconds to pass."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxfd.core.arrays import default_float


class _Packing:
    """Where each leaf of a pytree lies in one vector. Integers and Booleans keep their bits."""

    def __init__(self, example: Any) -> None:
        leaves = jax.tree.leaves(example)
        self._structure: Any = jax.tree.structure(example)
        self._float = default_float()
        self._int = np.dtype(f"i{self._float.itemsize}")
        ends = np.cumsum([leaf.size for leaf in leaves]).tolist()
        self._leaves = [
            (slice(end - leaf.size, end), leaf.shape, leaf.dtype, leaf.dtype == self._float)
            for leaf, end in zip(leaves, ends, strict=True)
        ]

    def pack(self, tree: Any) -> np.ndarray:
        bits = np.empty(self._leaves[-1][0].stop, self._int)
        views = bits, bits.view(self._float)
        leaves = self._structure.flatten_up_to(tree)
        for leaf, (place, _, _, real) in zip(leaves, self._leaves, strict=True):
            views[real][place] = np.asarray(leaf).ravel()
        return bits

    def unpack(self, bits: Any) -> Any:
        views = bits, bits.view(self._float)
        return self._structure.unflatten(
            views[real][place].reshape(shape).astype(dtype, copy=False)
            for place, shape, dtype, real in self._leaves
        )

    def pack_traced(self, tree: Any) -> jax.Array:
        leaves = [jnp.ravel(leaf) for leaf in jax.tree.leaves(tree)]
        return jnp.concatenate(
            [x.view(self._int) if x.dtype == self._float else x.astype(self._int) for x in leaves]
        )


def packed(function: Callable[[Any, Any], Any], fixed: Any, varying: Any) -> Callable:
    """Compile `function(fixed, varying)` for arguments like these, to give NumPy arrays.

    `fixed` stays on the device. `varying` and the result each travel as one vector.
    """
    given = _Packing(jax.eval_shape(lambda tree: tree, varying))
    traced = jax.jit(lambda fixed, bits: function(fixed, given.unpack(bits)))
    returned = _Packing(jax.eval_shape(traced, fixed, given.pack(varying)))
    compiled = jax.jit(lambda fixed, bits: returned.pack_traced(traced(fixed, bits)))
    return lambda fixed, varying: returned.unpack(np.asarray(compiled(fixed, given.pack(varying))))
