"""Square roots of covariances that may be singular.

JAX's own Cholesky and QR factors have no derivative there, and the first has no value either.
"""

import jax
import jax.numpy as jnp
import numpy as np

from jaxfd.core.arrays import matmul

UNROLLED = 4
"""Up to this many rows are written out, which XLA fuses."""

NOT_A_COVARIANCE = 1e-4
"""The most that a root may leave unexplained of any correlation."""


def orthogonalise(rows: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A lower triangle and orthonormal rows whose product is `rows`, by modified Gram-Schmidt.

    A row that the earlier ones explain gets a column of zeros in the one, and a row in the other.
    """
    scales = jax.lax.stop_gradient(jnp.abs(rows).max(1, keepdims=True))
    scales = jnp.where(scales > 1e-30, scales, 1.0)
    least = (32 * np.finfo(rows.dtype).eps) ** 2

    def one(rest: jax.Array, k: jax.Array) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
        unit = rest[k] * _inverse_root((rest[k] ** 2).sum(), least)
        column = (rest * unit).sum(1)
        return rest - column[:, None] * unit, (column, unit)

    steps = jnp.arange(len(rows))
    columns, basis = jax.lax.scan(one, rows / scales, steps, unroll=len(rows) <= UNROLLED)[1]
    return scales * jnp.tril(columns.T), basis


def root_of(covariance: jax.Array) -> jax.Array:
    """A lower triangle whose square is a covariance, or NaN if that is none.

    The pivots are taken largest first, since rounding would otherwise pass for noise.
    """
    scales = jax.lax.stop_gradient(safe_sqrt(jnp.abs(jnp.diag(covariance))))
    scales = jnp.where(scales > 0, scales, 1e-15)[:, None]
    least = 2 * len(covariance) * np.finfo(covariance.dtype).eps

    def one(rest: jax.Array, _: None) -> tuple[jax.Array, jax.Array]:
        k = jnp.argmax(jnp.diag(rest))
        most = jax.lax.stop_gradient(2 * safe_sqrt(jnp.abs(rest[k, k])))
        column = jnp.clip(rest[k] * _inverse_root(rest[k, k], least), -most, most)
        return rest - column[:, None] * column, column

    rest, columns = jax.lax.scan(one, covariance / scales / scales.T, length=len(covariance))
    root = orthogonalise(scales * columns.T)[0]
    return root + jnp.where(jnp.abs(rest).max() < NOT_A_COVARIANCE, 0.0, np.nan)


def square(root: jax.Array) -> jax.Array:
    """The covariance that a root stands for."""
    return matmul(root, root.T)


def safe_sqrt(values: jax.Array) -> jax.Array:
    """The square root, with a finite gradient at 0."""
    return jnp.where(values == 0, 0.0, jnp.sqrt(jnp.where(values == 0, 1.0, values)))


def _inverse_root(value: jax.Array, least: float) -> jax.Array:
    return jnp.where(value <= least, 0.0, jax.lax.rsqrt(jnp.where(value <= least, 1.0, value)))
