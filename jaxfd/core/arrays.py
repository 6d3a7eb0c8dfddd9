"""Small array tools that every layer uses."""

import hashlib
from collections.abc import Callable
from functools import cache, partial, wraps
from typing import Any

import jax
import jax.extend.core
import jax.numpy as jnp
import numpy as np

# Recent NVIDIA cards multiply float32 in TF32, with 10 bits, unless each product asks for more.
matmul = partial(jnp.matmul, precision=jax.lax.Precision.HIGHEST)
einsum = partial(jnp.einsum, precision=jax.lax.Precision.HIGHEST)


def full_precision(function: Callable) -> Callable:
    """Wrap a function that calls a user's model, so that its products ask for the most too."""

    @wraps(function)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        with jax.default_matmul_precision("highest"):
            return function(*args, **kwargs)

    return wrapped


def is_traced(*trees: Any) -> bool:
    """Whether any leaf is a tracer of `jit`, `vmap` or `grad`."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def on_device(tree: Any) -> Any:
    """A result as JAX arrays. Unlike `jnp.asarray`, this compiles nothing for a new shape."""
    return jax.tree.map(jnp.asarray, tree) if transforming() else jax.device_put(tree)


def default_float() -> np.dtype:
    """float32, or float64 where the user has switched JAX to it."""
    return np.dtype(jax.dtypes.canonicalize_dtype(np.float64))


def digest(*parts: Any) -> str:
    """A hash of nested strings, numbers and arrays that is the same in every process."""
    leaves, structure = jax.tree.flatten(parts)
    hasher = hashlib.sha256(str(structure).encode())
    for leaf in map(np.asarray, leaves):
        hasher.update(f"{leaf.dtype.str}{leaf.shape}".encode() + leaf.tobytes())
    return hasher.hexdigest()


def transforming() -> bool:
    """Whether this call runs inside `jit`, `vmap`, `grad` or another JAX transformation.

    Unlike `is_traced`, this also covers tracers that a user's function closes over.
    """
    return jax.extend.core.get_opaque_trace_state() != _untransformed()


@cache
def _untransformed() -> Any:
    with jax.core.eval_context():
        return jax.extend.core.get_opaque_trace_state()
