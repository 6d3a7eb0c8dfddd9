"""Where a distribution lies and how wide it is, whatever its family, with a mean or without."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.scipy.linalg import solve_triangular
from numpyro.distributions.transforms import ComposeTransform

from jaxfd.continuous.noise import (
    Mixture,
    Noise,
    Truncated,
    as_transformed,
    bare,
    drawn,
    ingredients,
    is_discrete,
    is_gaussian,
    support,
)
from jaxfd.core.arrays import default_float
from jaxfd.core.types import Scalar

_BY_QUANTILES = (
    dist.Dagum,
    dist.DoublyTruncatedPowerLaw,
    dist.Gompertz,
    dist.HalfCauchy,
    dist.Levy,
    dist.LowerTruncatedPowerLaw,
)
_CUT_GAMMAS = (dist.LeftTruncatedGamma, dist.RightTruncatedGamma, dist.TwoSidedTruncatedGamma)
_CATEGORICAL = (dist.CategoricalProbs, dist.CategoricalLogits)

RARE = 1e-4
"""The shape of a probability does not matter where it is smaller than this."""

WRITTEN_OUT = 4
"""Up to this size, a triangular system is solved term by term, which fuses with what follows."""

HEAVY = 1.6
"""A density that is not normal counts as this many times narrower than it is."""


def humps(noise: Noise) -> jax.Array:
    """The centre and the width of each part of a mixture, of shape (2, parts, *shape).

    They are the mean and the standard deviation, or something like them.
    """
    noise = drawn(noise)
    plain = bare(noise)
    if isinstance(plain, dist.MixtureGeneral):
        parts = [_widen(humps(part), noise) for part in plain.component_distributions]
        found = jnp.concatenate(parts, 1)
    elif isinstance(plain, dist.MixtureSameFamily):
        found = jnp.moveaxis(humps(plain.component_distribution), plain.mixture_dim, 1)
        found = found.reshape(2, -1, *found.shape[3:])
    elif made := as_transformed(plain):
        middle, width = _widen(humps(made[0]), noise)
        found = jnp.stack(jax.jvp(ComposeTransform(made[1]), (middle,), (width,)))
        found = found.at[1].set(jnp.abs(found[1]))
    else:
        found = jnp.stack(jnp.broadcast_arrays(*_hump(plain)), dtype=default_float())[:, None]
    return _widen(found, noise)


def _widen(found: jax.Array, noise: Noise) -> jax.Array:
    ones = (1,) * (len(noise.shape()) + 2 - found.ndim)
    found = found.reshape(found.shape[:2] + ones + found.shape[2:])
    return jnp.broadcast_to(found, found.shape[:2] + noise.shape())


def _hump(plain: Noise) -> tuple[Scalar, Scalar]:
    if isinstance(plain, (Truncated, *_CUT_GAMMAS)):
        middle, width = _hump(plain.base_dist)
        return middle, jnp.minimum(width, _room(plain) / 3)
    if isinstance(plain, dist.FoldedDistribution):
        return centre(plain.base_dist), spread(plain.base_dist)
    if type(plain) is dist.TransformedDistribution:
        forward, middle = ComposeTransform(plain.transforms), centre(plain.base_dist)
        half = spread(plain.base_dist) / 2
        return forward(middle), jnp.abs(forward(middle + half) - forward(middle - half))
    if isinstance(plain, dist.Cauchy | dist.StudentT):
        return plain.loc, plain.scale
    if isinstance(plain, dist.MultivariateStudentT):
        return plain.loc, jnp.linalg.norm(plain.scale_tril, axis=-1)
    if isinstance(plain, _CATEGORICAL):
        return (plain.probs * np.arange(plain.probs.shape[-1])).sum(-1), 1.0
    if isinstance(plain, dist.VonMises):
        return plain.loc, jnp.minimum(plain.concentration**-0.5, 2.0)
    if isinstance(plain, dist.BetaNegativeBinomial):
        middle = plain.n * plain.concentration1 / plain.concentration0
        return middle, 1 + middle
    if isinstance(plain, dist.Kumaraswamy):  # Its moments take long to compile.
        a, b = plain.concentration1, plain.concentration0
        low, middle = ((1 - above ** (1 / b)) ** (1 / a) for above in (0.9, 0.6))
        return middle, middle - low
    if isinstance(plain, _BY_QUANTILES):
        low, middle = (plain.icdf(jnp.asarray(share)) for share in (0.1, 0.4))
        return middle, middle - low
    try:
        return plain.mean, jnp.sqrt(plain.variance)
    except NotImplementedError:
        pass
    try:
        draws = jnp.sort(jax.vmap(plain.sample)(jax.random.split(jax.random.key(0), 17)), 0)
        return draws[8], (draws[14] - draws[2]) / 2
    except NotImplementedError:  # A sensor of the user's own may have only a density.
        return _feasible(plain), np.inf


def _room(plain: Noise) -> Scalar:
    return getattr(plain, "high", np.inf) - getattr(plain, "low", -np.inf)


def _feasible(noise: Noise) -> jax.Array:
    return jnp.asarray(support(noise).feasible_like(jnp.zeros(noise.shape())), default_float())


def centre(noise: Noise) -> jax.Array:
    """A value in the bulk."""
    return humps(noise)[0].mean(0)


def spread(noise: Noise) -> jax.Array:
    """The width of the bulk in each component."""
    return humps(noise)[1].max(0)


def typical(noise: Noise) -> jax.Array:
    """A value that could be drawn, and is constant to `grad`."""
    noise = drawn(noise)
    value, plain = humps(noise)[0, -1], bare(noise)
    if not (isinstance(plain, Mixture) or as_transformed(plain) or is_gaussian(plain)):
        value = jnp.round(value) if is_discrete(noise) else value
        inside = support(plain)(value)
        inside = inside.reshape(inside.shape + (1,) * (value.ndim - inside.ndim))
        value = jnp.where(inside, value, _feasible(plain))
    return jax.lax.stop_gradient(value)


class Outline(NamedTuple):
    """Numbers that describe something, and for each the change in it that makes a difference."""

    values: jax.Array
    scales: jax.Array


def join(outlines: list[Outline]) -> Outline:
    """Several outlines as one, with flat arrays."""
    pairs = [jnp.broadcast_arrays(*each) for each in outlines]
    return Outline(*(jnp.concatenate([pair[i].ravel() for pair in pairs]) for i in (0, 1)))


def outline_of_chances(chances: jax.Array) -> Outline:
    """That of some probabilities, which sees a rare one as sharply as a common one."""
    return Outline(chances, jnp.sqrt(jnp.abs(chances * (1 - chances)) + RARE) / HEAVY)


def outline(noise: Noise, heavy: bool) -> Outline:
    """That of a distribution, with a row for each of its humps.

    Args:
        noise: the distribution.
        heavy: whether to count it as `HEAVY`.
    """
    noise = drawn(noise)
    plain = bare(noise)
    if isinstance(plain, _CATEGORICAL):
        return outline_of_chances(plain.probs.reshape(1, -1))
    middles, widths = humps(noise)[0], narrowest(noise)
    middles, widths = (part.reshape(len(part), -1) for part in (middles, widths))
    widths = jnp.where(
        widths > 0, widths, widths.max(0)
    )  # An atom is measured by what is beside it.
    if is_discrete(noise):
        return Outline(middles, jnp.sqrt(widths**2 + RARE) / HEAVY)
    logs = jnp.log(jnp.where((widths > 0) & (widths < np.inf), widths, 1.0))
    columns = [Outline(middles, widths / HEAVY**heavy), Outline(logs, jnp.full_like(logs, 0.5))]
    for mixture in (each for each in ingredients(noise) if isinstance(each, Mixture)):
        chances = jnp.tile(mixture.mixing_distribution.probs.ravel(), (len(middles), 1))
        columns.append(outline_of_chances(chances))
    return Outline(*(jnp.concatenate(part, 1) for part in zip(*columns, strict=True)))


def narrowest(noise: Noise) -> jax.Array:
    """The widths of its `humps`, or for a joint normal that of each component given the others."""
    plain = bare(noise)
    if not isinstance(plain, dist.MultivariateNormal | dist.MultivariateStudentT):
        return humps(noise)[1]
    factor = plain.scale_tril
    if factor.shape[-1] > WRITTEN_OUT:
        units = jnp.broadcast_to(jnp.eye(factor.shape[-1], dtype=factor.dtype), factor.shape)
        squares = (solve_triangular(factor, units, lower=True) ** 2).sum(-2)
        return jnp.broadcast_to(squares**-0.5, (1, *noise.shape()))
    rows: list[jax.Array] = []
    for i, unit in enumerate(np.eye(factor.shape[-1], dtype=factor.dtype)):
        explained = sum(factor[..., i, j, None] * row for j, row in enumerate(rows))
        rows.append((unit - explained) / factor[..., i, i, None])  # a row of the inverse
    return jnp.broadcast_to(sum(row**2 for row in rows) ** -0.5, (1, *noise.shape()))
