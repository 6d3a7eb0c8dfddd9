"""Random keys as plain arrays, one for each run, so that results do not depend on chunks."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxfd.core.arrays import transforming
from jaxfd.core.types import Array


def key_data(key: jax.Array) -> jax.Array:
    """Two numbers that stand for a key of any style and generator, for `as_key`."""
    typed = hasattr(key, "dtype") and jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
    if not (typed and key.shape == ()) and (typed or np.ndim(key) != 1):
        raise ValueError(f"`key` must be one random key, such as jax.random.key(0), not {key!r}")
    data = jax.random.key_data(key) if typed else jnp.asarray(key)
    return data if data.shape == (2,) else jax.random.bits(key, (2,), jnp.uint32)


def as_key(data: Array) -> jax.Array:
    """Keys from their numbers. This generator gives a run the same draws in every batch."""
    return jax.random.wrap_key_data(jnp.asarray(data), impl="threefry2x32")


@jax.jit
def _fold(key: jax.Array, runs: jax.Array) -> jax.Array:
    fold = jax.vmap(jax.random.fold_in, (None, 0))
    return jax.random.key_data(fold(as_key(key), runs))


def run_keys(key: Array, runs: np.ndarray) -> Array:
    """The key data of each numbered run. Batches of many sizes share a few compilations."""
    padded = np.resize(runs, max(1 << (len(runs) - 1).bit_length(), 1024)).astype(np.uint32)
    keys = _fold(key, padded)
    return (keys if transforming() else np.asarray(keys))[: len(runs)]
