"""Moving copies of particles apart, in those directions in which the swarm looks normal.

A step toward a fresh draw from the swarm's own normal fit leaves a normal belief as it was, and
needs no noise in the plant. Any other belief it would bend. So the islands vote: a direction is
renewed only as far as they agree on no skew, no tails and no tie to a monitor's location in it.
What bias is left is no larger than their noise, and falls with it.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from jaxfd.continuous.particles.swarm import moments, select

STRENGTH = 0.8
"""The share of its variance that is drawn afresh, in a direction that is wholly open."""

HUMPED = 0.7
"""Kurtosis less squared skew less 1 is 0 for two points, 0.8 for a flat belief and 2 for a normal.
Under this in any variable, nothing is moved: the least slip in a direction would blur the humps."""

OUTLYING = 3.5
"""A particle is left alone if it is this many standard deviations further out than is usual."""

CLASSES, NEIGHBOURS = 13, 6
"""The classes that labels are hashed into, and the variables that each is multiplied with."""


def renew(
    key: jax.Array,
    states: jax.Array,
    weights: jax.Array,
    chances: jax.Array | None,
    marks: jax.Array,
    label: Callable[[jax.Array], jax.Array],
) -> tuple[jax.Array, jax.Array | None]:
    """New flat states for the particles that have any weight here, and new chances of each row.

    Where the rows have no tie to the state at all, their chances are evened out, so that no later
    resampling can shift P(fault).

    Args:
        key: for the moves.
        states: of shape (islands, particles of one, variables).
        weights: 0 for those that are to be left alone. They need not be normalised.
        chances: as in `Swarm`.
        marks: a few numbers that describe each particle's rows, on a last axis.
        label: whole numbers for some states. No move may change one, so what follows from a label,
            such as a limit on a constant, is no tie.
    """
    n = states.shape[-1]
    reach = (n**0.5 + OUTLYING) ** 2
    rough = _whitened(states, _normalised(weights))[0]
    weights = _normalised(jnp.where((rough**2).sum(-1) < reach, weights, 0.0))
    z, colouring = _whitened(states, weights)
    z = jnp.where(weights[..., None] > 0, z, 0.0)
    labels = label(states)

    classes = ((labels % CLASSES)[..., None] == np.arange(CLASSES)) * (weights[..., None] > 0)
    unusual = partial(_less_by_class, weights=weights, classes=classes.astype(z.dtype))
    openness, directions, untied = _openness(z, weights, unusual(marks))
    if chances is not None:
        chances -= STRENGTH * untied * unusual(chances)
    fresh = STRENGTH * openness * ~_is_humped(z @ colouring, weights)
    pull, scatter = (
        directions * s @ directions.T for s in (jnp.sqrt(1 - fresh) - 1, jnp.sqrt(fresh))
    )
    noise = jax.random.normal(key, z.shape)
    noise -= weights[:, None] @ noise  # so that an island's mean stays where it is
    step = z @ pull + noise @ scatter
    moved = states + step @ colouring
    allowed = (weights > 0) & (((z + step) ** 2).sum(-1) < reach) & (label(moved) == labels)
    return select(allowed & jnp.isfinite(moved).all(-1), moved, states), chances


def _normalised(weights: jax.Array) -> jax.Array:
    return jnp.nan_to_num(weights / weights.sum(1, keepdims=True))


def _whitened(states: jax.Array, weights: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Offsets from each island's mean that have a unit covariance, and the matrix that undoes it.

    A direction with no spread keeps none.
    """
    mean, variance, own = moments(weights, states)
    scales = jnp.sqrt(variance)
    inverse = jnp.where(scales > 0, 1 / scales, 0.0)
    offsets = (states - mean - own[:, None]) * inverse
    scaled = offsets.reshape(weights.size, -1)
    correlation = (weights.reshape(-1, 1) * scaled).T @ scaled / len(weights)
    values, vectors = jnp.linalg.eigh(jnp.nan_to_num(correlation))
    spread = values > 100 * np.finfo(values.dtype).eps * len(values)
    roots = jnp.sqrt(jnp.where(spread, values, 1.0))
    whitening, colouring = (vectors * (spread * each) @ vectors.T for each in (1 / roots, roots))
    return offsets @ whitening, colouring * scales


def _is_humped(offsets: jax.Array, weights: jax.Array) -> jax.Array:
    def mean(values: jax.Array) -> jax.Array:
        return (weights[..., None] * values).sum(1).mean(0)

    unit = offsets * jax.lax.rsqrt(mean(offsets**2))
    return (mean(unit**4) - mean(unit**3) ** 2 - 1 < HUMPED).any()


def _less_by_class(values: jax.Array, weights: jax.Array, classes: jax.Array) -> jax.Array:
    """The values less their mean in the same class and island, or 0 for a particle in none."""
    shares = jnp.swapaxes(_normalised(weights[..., None] * classes), 1, 2)
    return values * classes.sum(-1, keepdims=True) - classes @ (shares @ values)


def _openness(
    z: jax.Array, weights: jax.Array, marks: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """How far to renew some directions, from 0 to 1; those as columns; and how far the rows."""
    marks /= jnp.sqrt((weights[..., None] * marks**2).sum(1).mean(0) + 1e-3)
    islands, _, n = z.shape
    weighted = jnp.swapaxes(weights[..., None] * z, 1, 2)
    products = [z * jnp.roll(z, k, -1) for k in range(min(n // 2 + 1, NEIGHBOURS))]
    covariance, squares = weighted @ z, (z**2).sum(-1, keepdims=True)
    size = jnp.trace(covariance, axis1=1, axis2=2)[:, None, None]
    skews = weighted @ jnp.concatenate(products, -1)
    tails = weighted @ (z * squares) - size * covariance - 2 * covariance @ covariance
    departures = [skews, tails]
    if marks.shape[-1]:
        spreads = (z[..., None] * marks[..., None, :]).reshape(*weights.shape, -1)
        departures += [weighted @ marks, weighted @ spreads]

    def shared(each: jax.Array) -> tuple[jax.Array, jax.Array]:
        """What the islands agree on, as a square without its noise, and that noise."""
        mean = each.mean(0)
        noise = jnp.einsum("gif,gjf->ij", each - mean, each - mean) / islands / (islands - 1)
        return mean @ mean.T - noise, jnp.trace(noise) / n + 1e-7

    found = list(map(shared, departures))
    each = [jnp.nan_to_num(own / noise) for own, noise in found]
    ratios, directions = jnp.linalg.eigh(sum(each))
    tie = sum(jnp.maximum(jnp.trace(own), 0) for own in each[2:]) / n**0.5

    def gate(ratio: jax.Array) -> jax.Array:
        return 1 / (1 + jnp.maximum(ratio / 2, 0) ** 2)

    return gate(ratios), directions, gate(tie)
