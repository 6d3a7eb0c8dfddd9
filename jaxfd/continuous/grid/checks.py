"""Whether a step on a grid can be trusted: the statuses and their thresholds."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxfd.core.arrays import einsum
from jaxfd.core.status import Status

OUTSIDE = 3e-4
"""The share of the belief that may lie beyond the bounds, or where the model is not valid."""

UNJUDGED = 1e-3
"""The share that may, over a whole run, have been beyond the bounds without a fault."""

DOUBTFUL = 1e-4
"""The share that may descend from mass that was too small to be accurate."""

COARSE = 1e-2
"""The share that may lie in panels that are too wide."""

DEFECT = 2e-3
"""How far from 1 the prior's mass may be."""


class Verdict(NamedTuple):
    """For each run: the statuses of an `Update`, whether it has no usable reading, and its mass."""

    unusable: jax.Array
    fatal: jax.Array
    blind: jax.Array
    norm: jax.Array


def doubt(prior: jax.Array, inherited: jax.Array, floor: float) -> jax.Array:
    """The part of the prior that is, or descends from, mass too small to be accurate."""
    return jax.lax.stop_gradient(jnp.where(jnp.abs(prior) < floor, prior, inherited))


def leap_weight(
    outer: Any, priors: list, likelihoods: list, headroom: jax.Array, suspected: jax.Array
) -> jax.Array:
    """A bound on the weight of having leapt far beyond the bounds, if the reading points there.

    An outer node is judged at the bound. Where it explains a reading better than any inner node,
    the mass that it stands for could explain it `headroom` times better still, and so could what
    earlier such readings have made `suspected`.
    """
    prior, likelihood = jnp.stack(priors), jnp.stack(likelihoods)
    best = jnp.where(outer, 0.0, likelihood).max((0, 2))
    pointing = likelihood > best[:, None]
    mass = jnp.where(pointing, prior, 0.0).sum((0, 2))
    return jax.lax.stop_gradient(
        jnp.where(pointing.any((0, 2)), (mass + suspected) * headroom, 0.0)
    )


def judge(
    marks: jax.Array,
    priors: list,
    doubts: list,
    likelihoods: list,
    readings: jax.Array,
    floor: float,
    leap: Any = 0.0,
) -> Verdict:
    """Judge one step from each mode's prior, doubtful mass and likelihood, all (runs, nodes).

    `leap` is as `leap_weight` gives it.
    """

    def marked(masses: Any) -> Any:
        return sum(einsum("rn,nk->kr", *pair) for pair in zip(masses, marks, strict=True))

    before, outside_before, _, coarse_before, invalid = marked(priors)
    evidence, outside, coarse, _, _ = marked(map(jnp.multiply, priors, likelihoods))
    outside += leap
    doubtful = sum(part.sum(-1) for part in map(jnp.multiply, doubts, likelihoods))
    missing = jnp.isnan(readings).all(-1)
    unusable = first_of(
        (missing, Status.OK),
        (outside > OUTSIDE * evidence, Status.OUT_OF_BOUNDS),
        (~(evidence > floor) | jnp.isinf(evidence), Status.IMPOSSIBLE_READING),
        (doubtful > DOUBTFUL * evidence, Status.IMPOSSIBLE_READING),
        (coarse > COARSE * evidence, Status.GRID_TOO_COARSE),
    )
    blind = missing | (unusable != 0)
    fatal = first_of(
        (invalid > OUTSIDE, Status.INVALID_MODEL),
        (blind & (outside_before > OUTSIDE), Status.OUT_OF_BOUNDS),
        (~(jnp.abs(before - 1) < DEFECT), Status.GRID_TOO_COARSE),
        (blind & (coarse_before > COARSE), Status.GRID_TOO_COARSE),
    )
    return Verdict(
        unusable, fatal, blind, jnp.where(blind, jnp.where(before > 0, before, 1), evidence)
    )


def first_of(*cases: tuple[Any, Any]) -> jax.Array:
    """The status of the first condition that holds, or 0."""
    status = jnp.zeros((), jnp.int32)
    for holds, code in reversed(cases):
        status = jnp.where(holds, jnp.int32(code), status)
    return status
