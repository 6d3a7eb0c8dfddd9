"""The diagnoser's belief φ, and equations (7), (8) and (10)-(13) on it, in pure JAX."""

import math
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import lax

from jaxfd.core.arrays import default_float
from jaxfd.core.types import Array

ABSENT = -(2**30)
"""An exponent below all others."""

STEEPEST = 40
"""Derivatives through a state or move of probability 0 are capped near 2 to this power."""

COUNTED = 32
"""The most symbols whose numbers the check of a model tests."""

_ROUNDING = {4: 1e-6, 8: 1e-12}


class Belief(NamedTuple):
    """φ of equation (7), for all special events and tolerances.

    The sum pᴺ + pᶠ depends on no tolerance, so it is held once. Each state has a binary exponent
    of its own, so one that has become far less likely than a float can hold may still recover.
    It covers only the *candidates*: a list of fixed length with the states that the last symbol
    can have entered.

    Attributes:
        mass: (special events, candidates, 1 + tolerances): pᴺ + pᶠ, then pᶠ for each tolerance.
            An event filter has pᴺ + pᶠ, pᶠ and two moments of the count.
        exponent: (candidates,): the probabilities are `mass * 2**exponent`.
        last: the last symbol, which may decide which state each candidate is.
    """

    mass: jax.Array
    exponent: jax.Array
    last: jax.Array


class Matrices(Protocol):
    """The diagnoser's matrices Φ(y) of equation (9), in some form. It is a pytree."""

    @property
    def valid(self) -> Array:
        """Whether the model's numbers, which may be traced, are probabilities."""

    @property
    def support(self) -> Array | None:
        """The state that each candidate is, by the last symbol. With None, all are candidates."""

    def initial(self) -> tuple[jax.Array, int]:
        """π₀ for each special event, by candidate, and the `last` that goes with it."""

    def advance(self, belief: Belief, symbol: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The mass and the exponents of φ Φ(y)."""

    def forecast(self, weights: jax.Array, last: jax.Array) -> jax.Array:
        """The probability that each symbol comes next, given that of each candidate."""

    def by_state(self, values: jax.Array, last: jax.Array) -> jax.Array:
        """Plain floats with the axes (candidates, columns), as (states, columns)."""


def start(matrices: Matrices, columns: int) -> Belief:
    """Equation (8): φ(0) = [π₀, 0], with so many columns after the first."""
    initial, last = matrices.initial()
    mass = jnp.pad(initial[..., None], ((0, 0), (0, 0), (0, columns)))
    mass, exponent, _ = _normalise(mass, jnp.zeros(mass.shape[1], jnp.int32))
    return Belief(mass, exponent, jnp.int32(last))


def update(
    matrices: Matrices, belief: Belief, symbol: jax.Array
) -> tuple[Belief, jax.Array, jax.Array]:
    """Equation (10): φ Φ(y), normalised.

    Returns:
        The belief, log P(symbol | those before), and whether the symbol is possible. After -1 or
        an impossible symbol the belief is unchanged and the logarithm is 0.
    """
    known = jnp.maximum(symbol, 0).astype(jnp.int32)
    guarded = belief._replace(mass=_cap_cotangent(belief.mass))
    mass, exponent, log_norm = _normalise(*matrices.advance(guarded, known))
    used = (symbol >= 0) & (log_norm > -jnp.inf)
    belief = jax.tree.map(lambda a, b: jnp.where(used, a, b), Belief(mass, exponent, known), belief)
    return belief, jnp.where(used, log_norm, 0), used | (symbol < 0)


def tails(matrices: Matrices, belief: Belief, symbol: jax.Array) -> jax.Array:
    """The chances of a symbol that was less likely than this one, and of a likelier.

    Then come the `tails` of whether it was each of the first symbols, as a reading of 0 or 1.
    """
    chances = matrices.forecast(candidate_probabilities(belief), belief.last)
    chances /= chances.sum()
    own, first = chances[jnp.maximum(symbol, 0)], chances[:COUNTED]
    rank = (jnp.stack([chances < own, chances > own]) * chances).sum(1)
    came = jnp.arange(len(first)) == symbol
    each = jnp.stack([came * (1 - first), ~came * first], 1)
    return jnp.where(symbol < 0, jnp.nan, jnp.vstack([rank, each]))


def p_fault(belief: Belief) -> jax.Array:
    """The left side of equation (11), of shape (special events, tolerances)."""
    faulty, total = _sums(belief)
    return faulty / total


def is_counted(belief: Belief, tolerance: jax.Array) -> jax.Array:
    """Equation (11), as P(no fault) < α, since 1 - α would round a small tolerance away."""
    faulty, total = _sums(belief)
    return total - faulty < strict(tolerance) * total


def strict(tolerance: Array) -> Array:
    """α less a rounding error. With round numbers P(fault) can equal 1 - α, which is no count."""
    return tolerance - (tolerance / 100).clip(max=_ROUNDING[tolerance.dtype.itemsize])


def reset(belief: Belief, amount: jax.Array) -> Belief:
    """Equations (12)-(13): move a share of pᶠ to pᴺ, for each special event and tolerance."""
    kept = 1 - jnp.pad(amount.astype(belief.mass.dtype), ((0, 0), (1, 0)))
    return belief._replace(mass=belief.mass * kept[:, None, :])


def candidate_probabilities(belief: Belief) -> jax.Array:
    """pᴺ + pᶠ of each candidate, as plain floats."""
    return belief.mass[0, :, 0] * power_of_two(belief.exponent)


def power_of_two(exponent: Array) -> jax.Array:
    """2**exponent exactly, and 0 where that is too small for a float."""
    info = jnp.finfo(default_float())
    biased = jnp.clip(exponent, 1 - info.maxexp, info.maxexp - 1) + (info.maxexp - 1)
    return lax.bitcast_convert_type(biased.astype(f"int{info.bits}") << info.nmant, info.dtype)


def exponent_of(value: jax.Array) -> jax.Array:
    """floor(log2(value)), for values above 0."""
    info = jnp.finfo(value.dtype)
    bits = lax.bitcast_convert_type(lax.stop_gradient(value), f"int{info.bits}")
    return (bits >> info.nmant).astype(jnp.int32) - (info.maxexp - 1)


def _sums(belief: Belief) -> tuple[jax.Array, jax.Array]:
    """Σ pᶠ, and Σ (pᴺ + pᶠ), which is 1 but for rounding."""
    sums = (belief.mass * power_of_two(belief.exponent)[:, None]).sum(1)
    return jnp.where(sums > sums[:, :1], sums[:, :1], sums)[:, 1:], sums[:, :1]


def _normalise(mass: jax.Array, exponent: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Scale to a sum of 1, with each candidate's mass near 1. Also gives the sum's logarithm.

    An empty candidate gets the exponent 0, which is where derivatives through it belong.
    """
    total = mass[0, :, 0]
    held, own = total > 0, exponent_of(total)
    top = jnp.where(held, exponent + own, ABSENT).max()
    shift = jnp.where(held, -own, jnp.minimum(exponent - top, STEEPEST))
    exponent = jnp.where(held, jnp.maximum(exponent + own - top, ABSENT // 2), 0)
    scale = power_of_two(shift)
    norm = jnp.where(top > ABSENT, (total * scale * power_of_two(exponent)).sum(), 1)
    log_norm = jnp.log(norm) + top.astype(norm.dtype) * math.log(2)
    return mass * (scale / norm)[:, None], exponent, jnp.where(top > ABSENT, log_norm, -jnp.inf)


def _cap_cotangent(mass: jax.Array) -> jax.Array:
    """The identity, with a cap on what flows back through it.

    A state of probability 0 that explains the log better has a cotangent that grows without
    bound. Once infinite it would turn every gradient to NaN, as 0 times infinity.
    """
    return lax.custom_linear_solve(
        lambda x: x,
        mass,
        solve=lambda _, x: x,
        transpose_solve=lambda _, x: jnp.clip(x, -(2.0**STEEPEST), 2.0**STEEPEST),
    )
