"""The density, the distribution function and the atoms of a NumPyro distribution, on all the line.

NumPyro's own methods may give anything outside the support, and lose the far tails in float32.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.scipy.special import log_ndtr
from numpyro.distributions.transforms import AffineTransform, ComposeTransform, Transform

from jaxfd.continuous.noise import (
    SMOOTH,
    Censored,
    Mixture,
    Noise,
    Truncated,
    as_transformed,
    bare,
    by_component,
    has_atoms,
    has_density,
    is_counted,
    is_discrete,
    is_elementwise,
    is_known,
    support,
)
from jaxfd.continuous.outline import WRITTEN_OUT, centre, typical
from jaxfd.core.arrays import default_float
from jaxfd.core.types import Scalar

_SYMMETRIC = (dist.Normal, dist.Cauchy, dist.Laplace, dist.Logistic, dist.StudentT)


def log_density(noise: Noise, value: jax.Array) -> jax.Array:
    """The log density, or at an atom the log of its probability, with finite gradients everywhere.

    Where `is_elementwise`, the components are not summed.
    """
    rest = log_density_between_atoms(noise, value)
    if not (has_atoms(noise) and is_elementwise(noise)):
        return rest
    chances, places = atoms(noise)
    hit = safe_log(jnp.where(value[..., None] == places, chances, 0.0).sum(-1))
    return jnp.logaddexp(hit, rest) if is_counted(noise) else jnp.where(hit > -np.inf, hit, rest)


def log_density_between_atoms(noise: Noise, value: jax.Array) -> jax.Array:
    """The same without the `atoms`."""
    noise = bare(noise)
    if isinstance(noise, dist.Delta):
        return jnp.full(jnp.broadcast_shapes(jnp.shape(value), noise.shape()), -np.inf)
    if isinstance(noise, dist.MultivariateNormal):
        return _normal_log_density(value - noise.loc, noise.scale_tril)
    if type(noise) in SMOOTH:
        return noise.log_prob(value)
    if isinstance(noise, dist.MaskedDistribution):
        return jnp.where(noise._mask, log_density_between_atoms(noise.base_dist, value), 0.0)
    if isinstance(noise, Censored):
        return _censored_log_density(noise, value)
    if isinstance(noise, Mixture) and noise.event_shape == ():
        logs = by_component(log_density_between_atoms, noise, value, axis=-1)
        logs += jax.nn.log_softmax(noise.mixing_distribution.logits)
        possible = (logs != -np.inf).any(-1)
        mixed = jax.nn.logsumexp(jnp.where(possible[..., None], logs, 0.0), -1)
        return jnp.where(possible, mixed, -np.inf)
    if made := as_transformed(noise):
        inside, base, log_slope = _pull_back(*made, value)
        return jnp.where(inside, log_density_between_atoms(made[0], base) - log_slope, -np.inf)

    inside = support(noise)(value)
    mask = inside.reshape(inside.shape + (1,) * len(noise.event_shape))
    value = jnp.where(mask, value, typical(noise))
    if isinstance(noise, Truncated):
        logs = noise.base_dist.log_prob(value) - _log_between(noise.base_dist, *ends(noise))
    else:
        logs = noise.log_prob(value.astype(int) if is_discrete(noise) else value)
    return jnp.where(inside, logs, -np.inf)


def safe_log(values: jax.Array) -> jax.Array:
    """The log, with a finite gradient at 0."""
    return jnp.where(values > 0, jnp.log(jnp.where(values > 0, values, 1.0)), -np.inf)


def _normal_log_density(offset: jax.Array, scale_tril: jax.Array) -> jax.Array:
    if offset.shape[-1] > WRITTEN_OUT:
        return dist.MultivariateNormal(scale_tril=scale_tril, validate_args=False).log_prob(offset)
    whitened: list[jax.Array] = []
    for i in range(offset.shape[-1]):
        explained = sum(scale_tril[..., i, j] * z for j, z in enumerate(whitened))
        whitened.append((offset[..., i] - explained) / scale_tril[..., i, i])
    log_scale = jnp.log(jnp.diagonal(scale_tril, axis1=-2, axis2=-1)).sum(-1)
    return -log_scale - sum(z**2 + math.log(2 * math.pi) for z in whitened) / 2


def _censored_log_density(noise: Censored, value: jax.Array) -> jax.Array:
    if isinstance(noise, dist.IntervalCensoredDistribution):
        left, right = noise.left_censored, noise.right_censored
        value, last = value[..., 0], value[..., 1]
        low, high = jnp.where(left & ~right, -np.inf, value), jnp.where(right & ~left, np.inf, last)
        exact, outside = (value == last) & ~(left | right), left & right
    else:
        below = isinstance(noise, dist.LeftCensoredDistribution)
        far = jnp.full_like(value, np.inf)
        low, high = (-far, value) if below else (value, far)
        exact, outside = ~noise.censored, False
    logs = _log_between(noise.base_dist, jnp.where(exact, -np.inf, low), high)
    logs = jnp.where(outside, safe_log(-jnp.expm1(logs)), logs)
    return jnp.where(
        exact, log_density(noise.base_dist, jnp.where(exact, value, typical(noise))), logs
    )


def _log_between(noise: Noise, low: Scalar, high: Scalar) -> jax.Array:
    """log P(low < value ≤ high). A symmetric family takes it from the more exact lower tail."""
    noise = bare(noise)
    if isinstance(noise, _SYMMETRIC):
        flip = (low > noise.loc) | (high == np.inf)
        low, high = (jnp.where(flip, 2 * noise.loc - a, b) for a, b in ((high, low), (low, high)))

    def log_below(end: Scalar) -> jax.Array:
        finite = jnp.where(jnp.isfinite(end), end, jax.lax.stop_gradient(centre(noise)))
        if isinstance(noise, dist.Normal):
            logs = log_ndtr((finite - noise.loc) / noise.scale)
        else:
            logs = safe_log(cdf(noise, finite))
        return jnp.where(jnp.isfinite(end), logs, jnp.where(end > 0, 0.0, -np.inf))

    lower, upper = log_below(low), log_below(high)
    some = upper > lower
    share = -jnp.expm1(jnp.where(some, lower, -1.0) - jnp.where(some, upper, 0.0))
    return jnp.where(some, upper + jnp.log(share), -np.inf)


def _pull_back(
    base: Noise, transforms: list[Transform], value: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Whether a value is in the transforms' range, what it comes from, and their log slope."""
    inside, log_slope = jnp.array(True), jnp.zeros(())
    for count in range(len(transforms), 0, -1):
        transform = transforms[count - 1]
        if not isinstance(transform, AffineTransform):
            inside &= transform.codomain(value)
            value = jnp.where(inside, value, ComposeTransform(transforms[:count])(typical(base)))
        before = transform.inv(value)
        log_slope, value = log_slope + transform.log_abs_det_jacobian(before, value), before
    return inside & jnp.isfinite(value), value, log_slope


def cdf(noise: Noise, value: jax.Array) -> jax.Array:
    """The mass below a value in each component, without the `atoms`, or `NotImplementedError`."""
    return _below_and_whole(noise, value)[0]


def _below_and_whole(noise: Noise, value: jax.Array) -> jax.Array:
    noise = bare(noise)
    if isinstance(noise, dist.Delta):
        return jnp.zeros((2, *jnp.broadcast_shapes(jnp.shape(value), noise.shape())))
    if isinstance(noise, Mixture):
        parts = by_component(_below_and_whole, noise, value, axis=-1)
        return (parts * noise.mixing_distribution.probs).sum(-1)
    if made := as_transformed(noise):
        inside, base, _ = _pull_back(*made, value)
        below, whole = _below_and_whole(made[0], base)
        below = jnp.where(ComposeTransform(made[1]).sign < 0, whole - below, below)
    else:
        inside, whole = support(noise)(value), jnp.ones(())
        below = _plain_cdf(noise, jnp.where(inside, value, typical(noise)))
    below = jnp.where(inside, jnp.clip(below, 0, 1), whole * (value > typical(noise)))
    return jnp.stack(jnp.broadcast_arrays(below, whole))


def _plain_cdf(noise: Noise, value: jax.Array) -> jax.Array:
    if isinstance(noise, dist.FoldedDistribution):
        return cdf(noise.base_dist, value) - cdf(noise.base_dist, -value)
    if isinstance(noise, Truncated):
        base, (low, high) = noise.base_dist, ends(noise)
        return jnp.exp(_log_between(base, low, value) - _log_between(base, low, high))
    if isinstance(noise, dist.Kumaraswamy):
        return 1 - (1 - value**noise.concentration1) ** noise.concentration0
    return noise.cdf(value)


def atoms(noise: Noise) -> jax.Array:
    """The probabilities and the places of each component's single points: (2, *shape, points)."""
    plain = bare(noise)
    if not has_atoms(plain):
        found = jnp.zeros((2, 0))
    elif isinstance(plain, dist.Delta):
        found = jnp.stack(jnp.broadcast_arrays(1.0, plain.v), dtype=default_float())[..., None]
    elif isinstance(plain, dist.MixtureSameFamily):
        chances, places = atoms(plain.component_distribution)
        found = jnp.stack(jnp.broadcast_arrays(chances * _chances(plain)[..., None], places))
        found = found.reshape(*found.shape[:-2], -1)
    elif isinstance(plain, dist.MixtureGeneral):
        parts = [_spread_atoms(atoms(part), plain) for part in plain.component_distributions]
        shares = [_chances(plain)[..., i, None] for i in range(len(parts))]
        found = jnp.concatenate(
            [p.at[0].multiply(s) for p, s in zip(parts, shares, strict=True)], -1
        )
    elif made := as_transformed(plain):
        found = _spread_atoms(atoms(made[0]), plain)
        found = found.at[1].set(jax.vmap(ComposeTransform(made[1]), -1, -1)(found[1]))
    else:
        found = atoms(plain.base_dist)  # type: ignore[attr-defined]
    return _spread_atoms(found, noise)


def _chances(mixture: Mixture) -> jax.Array:
    return jnp.asarray(mixture.mixing_distribution.probs)


def _spread_atoms(found: jax.Array, noise: Noise) -> jax.Array:
    return jnp.stack([jnp.broadcast_to(part, (*noise.shape(), part.shape[-1])) for part in found])


def ends(noise: Noise) -> tuple[Scalar, Scalar]:
    """The least and the greatest value of each component, infinite where unknown."""
    noise = bare(noise)
    if made := as_transformed(noise):
        forward = ComposeTransform(made[1])

        def carried(end: Scalar) -> jax.Array:
            far = jax.lax.stop_gradient(forward(jnp.asarray(end, default_float())))
            near = forward(jnp.where(jnp.isfinite(end), end, typical(made[0])))
            return jnp.where(jnp.isfinite(end), near, far)

        first, last = map(carried, ends(made[0]))
        return jnp.where(first < last, first, last), jnp.where(first < last, last, first)
    limits = None if isinstance(noise, Mixture) else support(noise)
    return getattr(limits, "lower_bound", -np.inf), getattr(limits, "upper_bound", np.inf)


def has_known_density(noise: Noise, example: jax.Array) -> bool:
    """Whether it is NumPyro's own and has a density. A user's class may only pretend to."""
    if not (is_known(noise) and has_density(noise)) or has_atoms(noise) or is_counted(noise):
        return False
    try:
        log_density(noise, example)
    except NotImplementedError:
        return False
    return True
