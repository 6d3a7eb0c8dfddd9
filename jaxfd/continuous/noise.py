"""What kind of thing a NumPyro distribution is: what it is made of, and whether it is smooth.

These are first guesses from the family alone. A wrong one costs time, since the grid measures.
"""

from collections.abc import Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from numpyro.distributions import Distribution as Noise
from numpyro.distributions import constraints
from numpyro.distributions.transforms import AbsTransform, AffineTransform, Transform

from jaxfd.continuous.functions import Function

Sensors: TypeAlias = Noise | Sequence[Noise]
Mixture: TypeAlias = dist.MixtureSameFamily | dist.MixtureGeneral
Censored: TypeAlias = (
    dist.LeftCensoredDistribution
    | dist.RightCensoredDistribution
    | dist.IntervalCensoredDistribution
)
Truncated: TypeAlias = (
    dist.LeftTruncatedDistribution
    | dist.RightTruncatedDistribution
    | dist.TwoSidedTruncatedDistribution
)

_GAUSSIAN = (dist.Normal, dist.MultivariateNormal)
SMOOTH = (
    *_GAUSSIAN,
    dist.Cauchy,
    dist.Gumbel,
    dist.Logistic,
    dist.MultivariateStudentT,
    dist.SoftLaplace,
    dist.StudentT,
)
"""The families on the whole line whose densities have every derivative."""

_KINKED = (dist.Laplace, dist.AsymmetricLaplace, dist.AsymmetricLaplaceQuantile)


def bare(noise: Noise) -> Noise:
    """The distribution without the wrappers that only change its shape, in its plainest family."""
    while isinstance(noise, dist.Independent | dist.ExpandedDistribution):
        noise = noise.base_dist
    if isinstance(noise, dist.LowRankMultivariateNormal):
        return dist.MultivariateNormal(noise.loc, scale_tril=noise.scale_tril)
    if isinstance(noise, dist.HurdleProbs) and not noise.is_discrete:
        gate = jnp.broadcast_to(noise.gate, noise.batch_shape)
        which = dist.Categorical(jnp.stack([gate, 1 - gate], -1))
        parts = [dist.Delta(jnp.zeros(noise.batch_shape)), noise.base_dist]
        return dist.MixtureGeneral(which, parts, support=constraints.real)
    return noise


def drawn(noise: Noise) -> Noise:
    """What `sample` draws from. A mask or censoring changes only what a value tells."""
    plain = bare(noise)
    if not isinstance(plain, dist.MaskedDistribution | Censored):
        return noise
    inner = drawn(plain.base_dist)
    if isinstance(plain, dist.IntervalCensoredDistribution):
        return inner.expand(noise.shape()[:-1])
    return inner.expand(noise.shape()[: len(noise.shape()) - inner.event_dim])


def support(noise: Noise) -> constraints.Constraint:
    """Its support, which a class of the user's own may leave unsaid."""
    if isinstance(noise, dist.Levy):  # which loses it on its way through a pytree
        return constraints.greater_than(noise.loc)
    return noise.support or constraints.independent(constraints.real, noise.event_dim)


def is_discrete(noise: Noise) -> bool:
    """Whether it takes whole numbers only."""
    plain = bare(noise)
    if isinstance(plain, Mixture | dist.TransformedDistribution):
        return is_counted(plain) and not has_density(plain)
    return bool(support(plain).is_discrete)


def is_elementwise(noise: Noise) -> bool:
    """Whether the components are independent by construction."""
    return bare(noise).event_shape == () or isinstance(bare(noise), dist.Delta)


def as_transformed(noise: Noise) -> tuple[Noise, list[Transform]] | None:
    """The base and the one-to-one transforms of a distribution that is made so, if it is scalar."""
    if not isinstance(noise, dist.TransformedDistribution) or noise.event_shape != ():
        return None
    if type(noise).log_prob is not dist.TransformedDistribution.log_prob:
        return None
    if isinstance(noise.transforms[0], AbsTransform):  # NumPyro takes a shifted fold apart.
        return dist.FoldedDistribution(noise.base_dist), noise.transforms[1:]
    return noise.base_dist, noise.transforms


def by_component(function: Function, mixture: Mixture, *value: jax.Array, axis: int) -> jax.Array:
    """`function` of each component of a mixture, stacked on `axis`."""
    if isinstance(mixture, dist.MixtureSameFamily):
        spread_out = [jnp.expand_dims(v, mixture.mixture_dim) for v in value]
        return function(mixture.component_distribution, *spread_out)
    results = [function(part, *value) for part in mixture.component_distributions]
    return jnp.stack(jnp.broadcast_arrays(*results), axis)


def ingredients(noise: Noise) -> list[Noise]:
    """The distribution, and all that it is mixed, transformed, masked or censored from."""
    noise = bare(noise)
    inner: list[Noise] = []
    if isinstance(noise, dist.MixtureSameFamily):
        inner = [noise.component_distribution]
    elif isinstance(noise, dist.MixtureGeneral):
        inner = noise.component_distributions
    elif made := as_transformed(noise):
        inner = [made[0]]
    elif type(noise) is dist.TransformedDistribution or drawn(noise) is not noise:
        inner = [noise.base_dist]  # type: ignore[attr-defined]
    return [noise, *(each for part in inner for each in ingredients(part))]


def sources(noise: Noise) -> list[Noise]:
    """The plain distributions among its `ingredients`."""
    return [each for each in ingredients(noise) if len(ingredients(each)) == 1]


def _is_bent(noise: Noise) -> bool:
    """Whether a transform takes part of the line away, as the exponential does."""
    transforms = [t for each in ingredients(noise) for t in getattr(each, "transforms", ())]
    ranges = [t.codomain for t in transforms if not isinstance(t, AffineTransform)]
    return any(getattr(each, "base_constraint", each) is not constraints.real for each in ranges)


def is_gaussian(noise: Noise) -> bool:
    """Whether it is normal, jointly or in each component."""
    return type(bare(noise)) in _GAUSSIAN


def is_smooth(noise: Noise) -> bool:
    """Whether the density, but for any atoms, has no edge or kink on the whole line."""
    if type(bare(noise)) is dist.LogNormal:  # it fades out at 0 with all its derivatives
        return True
    return not _is_bent(noise) and all(type(source) in SMOOTH for source in sources(noise))


def is_known(noise: Noise) -> bool:
    """Whether it is made of NumPyro's own families."""
    return all(type(each).__module__.startswith("numpyro.") for each in ingredients(noise))


def is_kinked(noise: Noise) -> bool:
    """Whether its density has a kink, as Laplace's has."""
    plain = [s.base_dist if isinstance(s, Truncated) else s for s in sources(noise)]
    return any(isinstance(source, _KINKED) for source in plain)


def is_smooth_inside(noise: Noise) -> bool:
    """Whether the density is smooth and bounded from the one end of its support to the other."""
    if len(sources(noise)) > 1 or any(isinstance(each, Mixture) for each in ingredients(noise)):
        return is_smooth(noise)
    may_pile_up = isinstance(sources(noise)[0], dist.Gamma | dist.Beta | dist.Weibull)
    return is_known(noise) and not (is_kinked(noise) or may_pile_up)


def is_one_sided(noise: Noise) -> bool:
    """Whether it is made from a distribution on a half-line, such as a gamma."""
    supports = [support(source) for source in sources(noise)]
    return _is_bent(noise) or any(
        hasattr(each, "lower_bound") != hasattr(each, "upper_bound") for each in supports
    )


def has_atoms(noise: Noise) -> bool:
    """Whether it is a point, or a mixture with one."""
    return any(isinstance(source, dist.Delta) for source in sources(noise))


def has_density(noise: Noise) -> bool:
    """Whether some part of it is continuous."""
    return not all(isinstance(s, dist.Delta) or support(s).is_discrete for s in sources(noise))


def is_counted(noise: Noise) -> bool:
    """Whether some part of it takes whole numbers only."""
    return any(support(s).is_discrete and not isinstance(s, dist.Delta) for s in sources(noise))
