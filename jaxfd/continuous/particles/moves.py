"""Drawing one particle's next state, from noise that a guide can steer or that favours jumps."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from jaxfd.continuous import noise as kinds
from jaxfd.continuous.densities import log_density
from jaxfd.continuous.monitored import MonitoredPlant
from jaxfd.continuous.noise import Noise, bare, drawn
from jaxfd.continuous.outline import humps
from jaxfd.core.arrays import default_float
from jaxfd.core.keys import as_key
from jaxfd.core.types import Inputs

JUMPING = 0.1
"""The share of the draws from a mixture or a heavy tail that are made to jump."""

_HEAVY = (dist.Cauchy, dist.HalfCauchy, dist.StudentT, dist.MultivariateStudentT, dist.Pareto)

Drawn = tuple[jax.Array, jax.Array]
"""A state, and the log of its density under the model over that under the draw."""


class Seed(NamedTuple):
    """The random numbers behind one draw: unit normals, the data of a key, or both."""

    normals: jax.Array | None
    key: jax.Array | None


def is_steerable(noise: Noise) -> bool:
    """Whether it is a smooth function of unit normals, one for each component."""
    plain = bare(drawn(noise))
    if made := kinds.as_transformed(plain):
        return is_steerable(made[0])
    return kinds.is_gaussian(plain) or isinstance(plain, dist.Delta)


def draw(noise: Noise, seed: Seed) -> Drawn:
    """One draw."""
    noise, zero = drawn(noise), jnp.zeros((), default_float())
    if is_steerable(noise):
        assert seed.normals is not None
        return _from_normals(noise, seed.normals).astype(zero.dtype), zero
    assert seed.key is not None
    if _may_jump(noise):
        return _with_jumps(noise, as_key(seed.key))
    return jnp.asarray(noise.sample(as_key(seed.key)), zero.dtype), zero


def draw_next(
    model: MonitoredPlant, u: Inputs, x: jax.Array, branch: jax.Array, rows: jax.Array, seed: Seed
) -> Drawn:
    """One from the transition of a particle that took this branch and reached these rows."""
    each = [draw(transition(x, u), seed) for transition in model.plant.transitions]
    return jax.tree.map(
        lambda *own: jax.lax.select_n(model.transition_of(branch, rows), *own), *each
    )


def _from_normals(noise: Noise, normals: jax.Array) -> jax.Array:
    plain = bare(noise)
    if made := kinds.as_transformed(plain):
        forward: Callable[[jax.Array], jax.Array] = dist.transforms.ComposeTransform(made[1])
        return forward(_from_normals(made[0], normals))
    if isinstance(plain, dist.MultivariateNormal):
        return plain.loc + plain.scale_tril @ normals
    return plain.mean + getattr(plain, "scale", 0.0) * normals


def _may_jump(noise: Noise) -> bool:
    wild = any(isinstance(each, (kinds.Mixture, *_HEAVY)) for each in kinds.ingredients(noise))
    measurable = kinds.is_elementwise(noise) or not kinds.has_atoms(noise)
    return wild and measurable and kinds.is_known(noise) and not kinds.is_counted(noise)


def _with_jumps(noise: Noise, key: jax.Array) -> Drawn:
    """Some draws take one independent part of the state from a Cauchy around any of its humps.

    So a jump of one in a million is always drawn, with a weight to match.
    """
    sampling, choosing = jax.random.split(key)
    usual = jnp.asarray(noise.sample(sampling), default_float())
    blocks = usual.size if kinds.is_elementwise(noise) else 1
    centres, widths = jax.lax.stop_gradient(humps(noise)).reshape(
        2, -1, blocks, usual.size // blocks
    )
    dice = jax.random.uniform(choosing, (2 + centres.shape[-1],), minval=1e-6)
    hump = (dice[1] * len(centres)).astype(int)
    jumped = centres[hump] + widths[hump] * jnp.tan(np.pi * (dice[2:] - 0.5))
    block = np.arange(blocks)[:, None] == jnp.floor(dice[0] / JUMPING * blocks)
    flat = jnp.where(block, jumped, usual.reshape(blocks, -1))

    fixed, scales = jax.lax.stop_gradient(flat), jnp.where(widths > 0, widths, 1.0)
    on_atom = (widths == 0) & (fixed == centres)
    logs = jnp.where(widths > 0, jax.scipy.stats.cauchy.logpdf(fixed, centres, scales), -np.inf)
    logs = jnp.where(on_atom.any(0), jnp.log(on_atom), logs).sum(-1)
    proposed = jax.nn.logsumexp(logs, 0) - np.log(len(centres))
    own = jax.lax.stop_gradient(log_density(noise, fixed.reshape(usual.shape))).reshape(blocks)
    own = jnp.where(jnp.isnan(own) & on_atom.any(0).all(-1), 0.0, own)  # a part with no noise
    log_ratio = -jnp.log(1 - JUMPING + JUMPING * jnp.exp(proposed - own).mean())
    return jnp.where(log_ratio > -np.inf, flat.reshape(usual.shape), usual), log_ratio
