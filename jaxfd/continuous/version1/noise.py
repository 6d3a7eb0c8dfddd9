"""What version 1 made of a NumPyro distribution."""

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from numpyro.distributions import Distribution as Noise
from numpyro.distributions import constraints

from jaxfd.continuous import densities
from jaxfd.continuous.noise import Mixture, by_component
from jaxfd.core.arrays import default_float
from jaxfd.core.types import Scalar

_GAUSSIAN = (dist.Normal, dist.MultivariateNormal)
_REGULAR = (
    *_GAUSSIAN,
    dist.Cauchy,
    dist.Gumbel,
    dist.Logistic,
    dist.LowRankMultivariateNormal,
    dist.MultivariateStudentT,
    dist.SoftLaplace,
    dist.StudentT,
)
_KINKED = (dist.Laplace, dist.AsymmetricLaplace, dist.AsymmetricLaplaceQuantile, dist.Delta)


def bare(noise: Noise) -> Noise:
    """The distribution without the wrappers that only change its shape."""
    while isinstance(noise, dist.Independent | dist.ExpandedDistribution):
        noise = noise.base_dist
    if isinstance(noise, dist.LowRankMultivariateNormal):
        return dist.MultivariateNormal(noise.loc, scale_tril=noise.scale_tril)
    return noise


def is_elementwise(noise: Noise) -> bool:
    """Whether the components are independent by construction."""
    return bare(noise).event_shape == () or isinstance(bare(noise), dist.Delta)


def _is_transformed(noise: Noise) -> bool:
    return type(noise) is dist.TransformedDistribution and noise.event_shape == ()


def _sources(noise: Noise) -> list[Noise]:
    """The plain distributions that this one is mixed or transformed from."""
    noise = bare(noise)
    if isinstance(noise, dist.MixtureSameFamily):
        return _sources(noise.component_distribution)
    if isinstance(noise, dist.MixtureGeneral):
        return [source for part in noise.component_distributions for source in _sources(part)]
    if type(noise) is dist.TransformedDistribution:
        return _sources(noise.base_dist)
    return [noise]


def is_gaussian(noise: Noise) -> bool:
    """Whether it is normal, jointly or in each component."""
    return type(bare(noise)) in _GAUSSIAN


def is_regular(noise: Noise) -> bool:
    """Whether the density is known to have no edge or kink on the whole line."""
    if type(bare(noise)) is dist.LogNormal:  # it fades out at 0 with all its derivatives
        return True
    support = bare(noise).support
    whole_line = getattr(support, "base_constraint", support) is constraints.real
    return whole_line and all(type(source) in _REGULAR for source in _sources(noise))


def is_regular_inside(noise: Noise) -> bool:
    """Whether the density is known to have no edge or kink between its `ends`."""
    sources = _sources(noise)
    if len(sources) > 1 or isinstance(bare(noise), Mixture):
        return is_regular(noise)
    return type(sources[0]).__module__.startswith("numpyro.") and not isinstance(
        sources[0], _KINKED
    )


def is_regular_in_parameters(noise: Noise) -> bool:
    """Whether the density of a fixed value is known to have no edge or kink in the parameters."""
    noise = bare(noise)
    if all(type(source) in _REGULAR for source in _sources(noise)):
        return True
    fixed_support = not constraints.is_dependent(type(noise).support)
    known = type(noise).__module__.startswith("numpyro.") and not isinstance(noise, _KINKED)
    return known and (fixed_support or noise.is_discrete)


def is_point(noise: Noise) -> bool:
    """Whether it is one point."""
    return isinstance(bare(noise), dist.Delta)


def centre(noise: Noise) -> jax.Array:
    """A value in the bulk: the mean, or something like it where there is none."""
    return _summary(noise)[0]


def spread(noise: Noise) -> jax.Array:
    """The width of the bulk in each component: the standard deviation, or something like it."""
    return _summary(noise)[1]


def _summary(noise: Noise) -> jax.Array:
    plain = bare(noise)
    if isinstance(plain, Mixture):
        axis = plain.mixture_dim
        middles, widths = by_component(_summary, plain, axis=axis)
        weights = jnp.expand_dims(plain.mixing_distribution.probs, tuple(range(axis + 1, 0)))
        middle = (weights * middles).sum(axis)
        offsets = middles - jnp.expand_dims(middle, axis)
        width = jnp.sqrt((weights * (widths**2 + offsets**2)).sum(axis))
    elif type(plain) is dist.TransformedDistribution:
        middle, width = _carried(plain, *_summary(plain.base_dist))
    elif type(plain) in (dist.Cauchy, dist.StudentT):
        middle, width = plain.loc, plain.scale
    elif type(plain) is dist.MultivariateStudentT:
        middle, width = plain.loc, jnp.linalg.norm(plain.scale_tril, axis=-1)
    elif isinstance(plain, dist.CategoricalProbs | dist.CategoricalLogits):
        middle, width = jnp.argmax(plain.probs, -1), jnp.ones(())
    else:
        try:
            middle, width = plain.mean, jnp.sqrt(plain.variance)
        except NotImplementedError:
            middle, width = _sampled_summary(plain)
        if isinstance(plain, dist.HalfCauchy):
            middle = width = plain.scale
    both = [jnp.broadcast_to(part, noise.shape()) for part in (middle, width)]
    return jnp.stack(both).astype(default_float())


def humps(noise: Noise) -> jax.Array:
    """The centre and the width of each part of a mixture, of shape (2, parts, *shape)."""
    plain = bare(noise)
    if isinstance(plain, dist.MixtureGeneral):
        return jnp.concatenate([_widen(humps(p), noise) for p in plain.component_distributions], 1)
    if isinstance(plain, dist.MixtureSameFamily):
        found = jnp.moveaxis(humps(plain.component_distribution), plain.mixture_dim, 1)
        return _widen(found.reshape(2, -1, *found.shape[3:]), noise)
    if _is_transformed(plain):
        return _widen(jnp.stack(_carried(plain, *humps(plain.base_dist))), noise)
    return _summary(noise)[:, None]


def _widen(found: jax.Array, noise: Noise) -> jax.Array:
    return jax.vmap(jax.vmap(lambda one: jnp.broadcast_to(one, noise.shape())))(found)


def _carried(
    transformed: dist.TransformedDistribution, middle: jax.Array, width: jax.Array
) -> tuple[jax.Array, jax.Array]:
    forward = dist.transforms.ComposeTransform(transformed.transforms)
    return forward(middle), jnp.abs(forward(middle + width / 2) - forward(middle - width / 2))


def _sampled_summary(noise: Noise) -> tuple[jax.Array, jax.Array]:
    draws = noise.sample(jax.random.key(0), (32,))
    return draws.mean(0), draws.std(0)


def typical(noise: Noise, offset: Scalar = 0.0) -> jax.Array:
    """A value that could be drawn, `offset` widths from the centre, and constant to `grad`."""
    middle, width = jax.lax.stop_gradient(_summary(noise))
    value = middle + offset * width
    return jnp.round(value) if noise.is_discrete else value


def log_density(noise: Noise, value: jax.Array) -> jax.Array:
    """The log density, minus infinity outside the support, with finite gradients there.

    Where `is_elementwise`, the components are not summed.
    """
    noise = bare(noise)
    if isinstance(noise, dist.Delta):
        return jnp.where(value == noise.v, 0.0, -jnp.inf)
    if isinstance(noise, dist.MultivariateNormal):
        return densities.log_density(noise, value)
    if isinstance(noise, Mixture) and noise.event_shape == ():
        logs = by_component(log_density, noise, value, axis=-1)
        possible = (logs != -jnp.inf).any(-1)
        logs = jnp.where(possible[..., None], logs, 0.0)
        mixed = jax.nn.logsumexp(logs + jax.nn.log_softmax(noise.mixing_distribution.logits), -1)
        return jnp.where(possible, mixed, -jnp.inf)
    if type(noise) in _REGULAR:
        return noise.log_prob(value)
    inside = noise.support(value)
    mask = inside.reshape(inside.shape + (1,) * len(noise.event_shape))
    value = jnp.where(mask, value, typical(noise))
    if _is_transformed(noise):
        forward = dist.transforms.ComposeTransform(noise.transforms)
        base = forward.inv(value)
        logs = log_density(noise.base_dist, base) - forward.log_abs_det_jacobian(base, value)
    else:
        logs = noise.log_prob(value.astype(int) if noise.is_discrete else value)
    return jnp.where(inside, logs, -jnp.inf)


def ends(noise: Noise) -> tuple[Scalar, Scalar]:
    """The least and the greatest value of each component, infinite where unknown."""
    noise = bare(noise)
    if _is_transformed(noise) and all(
        isinstance(part, dist.transforms.AffineTransform) for part in noise.transforms
    ):
        first, last = map(dist.transforms.ComposeTransform(noise.transforms), ends(noise.base_dist))
        return jnp.minimum(first, last), jnp.maximum(first, last)
    support = constraints.real if isinstance(noise, Mixture) else noise.support
    return getattr(support, "lower_bound", -jnp.inf), getattr(support, "upper_bound", jnp.inf)
