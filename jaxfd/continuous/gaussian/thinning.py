"""Choosing which histories of modes to keep, without bias (Fearnhead and Clifford, 2003)."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxfd.continuous.densities import safe_log

EVEN_SHARE = 0.7
"""The share of the places that is dealt evenly to the strata, however unlikely they are."""


def thin(
    key: jax.Array, log_weights: jax.Array, strata: jax.Array, count: int, places: int
) -> tuple[jax.Array, jax.Array]:
    """The indices of some candidates, none twice, and their new log weights.

    The heavy are all kept, and the light are drawn evenly along their order. Each stratum keeps
    its whole weight. A place that is left empty has a log weight of -inf.

    Args:
        key: for the one random offset.
        log_weights: those of the candidates, normalised.
        strata: each one's stratum.
        count: the number of strata.
        places: how many to keep.
    """
    order = jnp.argsort(strata, stable=True).astype(jnp.int32)
    log_weights, strata = log_weights[order], strata[order]
    masses = _log_masses(log_weights, strata, count)
    alive, fixed = log_weights > -np.inf, jax.lax.stop_gradient(masses)
    shares = (1 - EVEN_SHARE) * jnp.exp(fixed) + EVEN_SHARE / (fixed > -np.inf).sum()
    merit = jax.lax.stop_gradient(log_weights) + (jnp.log(shares) - fixed)[strata]
    log_chances = _log_chances(jnp.where(alive, merit, -np.inf), places)

    sure = log_chances == 0
    passed = jnp.cumsum(jnp.where(sure, 0.0, jnp.exp(log_chances))) * (1 - 1e-5)
    drawn = jnp.diff(jnp.floor(passed + jax.random.uniform(key)), prepend=0) > 0
    (chosen,) = jnp.nonzero(alive & (sure | drawn), size=places, fill_value=-1)
    kept = jnp.where(chosen < 0, -np.inf, log_weights[chosen] - log_chances[chosen])
    own, filled = strata[chosen], chosen >= 0
    lacking = jnp.where(filled, masses[own], 0.0) - jnp.where(
        filled, _log_masses(kept, own, count)[own], 0.0
    )
    return order[jnp.where(filled, chosen, chosen[0])], kept + lacking


def _log_chances(merits: jax.Array, places: int) -> jax.Array:
    """Chances in proportion to the merits but at most 1, that add up to the places."""
    ranked = -jnp.sort(-merits)
    scales = (
        jnp.log(places - jnp.arange(places)) - jax.lax.cumlogsumexp(ranked, reverse=True)[:places]
    )
    scale = scales[jnp.argmax(scales + ranked[:places] <= 0)]
    scale = jnp.where((merits > -np.inf).sum() <= places, np.inf, scale)
    return jnp.where(merits > -np.inf, jnp.minimum(merits + scale, 0.0), -np.inf)


def _log_masses(log_weights: jax.Array, strata: jax.Array, count: int) -> jax.Array:
    top = jax.ops.segment_max(jax.lax.stop_gradient(log_weights), strata, count)
    top = jnp.where(top > -np.inf, top, 0.0)
    return top + safe_log(jax.ops.segment_sum(jnp.exp(log_weights - top[strata]), strata, count))
