"""Whether a step on a grid can be trusted: the statuses and their thresholds."""

from collections.abc import Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxfd.core.arrays import einsum, total
from jaxfd.core.status import Status, first_of
from jaxfd.core.types import Array, Scalar

OUTSIDE = 3e-4
"""The share of the belief that may lie beyond the bounds, or where the model is not valid."""

UNJUDGED = 1e-3
"""The share that may, over a whole run, have been beyond the bounds without a fault."""

UNDERFLOWN = 1e-4
"""The share that may descend from mass that was too small to be accurate."""

COARSE = 1e-2
"""The share that may lie in panels that are too wide."""

DEFECT = 2e-3
"""How far from 1 the prior's mass may be."""


class NodeFlags(NamedTuple):
    """What may be wrong at each node or, summed over a belief, the mass at such nodes.

    Attributes:
        anywhere: true at every node.
        out_of_bounds: the node stands for states beyond the bounds.
        too_coarse: its panel is too wide for a step with a reading.
        too_coarse_blind: it is too wide even for a step without one.
        invalid: the model gives no valid distribution or signal there.
    """

    anywhere: Array
    out_of_bounds: Array
    too_coarse: Array
    too_coarse_blind: Array
    invalid: Array


class Verdict(NamedTuple):
    """For each run: the statuses of an `Update`, whether it has no usable reading, and its mass."""

    unusable: jax.Array
    fatal: jax.Array
    blind: jax.Array
    norm: jax.Array


def underflow(prior: jax.Array, inherited: jax.Array, floor: float) -> jax.Array:
    """The part of the prior that is, or descends from, mass too small to be accurate."""
    return jax.lax.stop_gradient(jnp.where(jnp.abs(prior) < floor, prior, inherited))


def far_weight(
    outer: np.ndarray,
    priors: list[jax.Array],
    likelihoods: list[jax.Array],
    headroom: jax.Array,
    suspected: jax.Array,
) -> jax.Array:
    """A bound on the weight of having jumped far beyond the bounds, if the reading points there.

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
    flags: jax.Array,
    priors: list[jax.Array],
    underflows: list[jax.Array],
    likelihoods: list[jax.Array],
    readings: jax.Array,
    floor: float,
    far: Scalar = 0.0,
) -> Verdict:
    """Judge one step.

    Args:
        flags: the `NodeFlags`, of shape (modes, nodes, flags).
        priors, underflows, likelihoods: those of each mode, of shape (runs, nodes).
        readings: each run's.
        floor: the mass under which the belief is no longer accurate.
        far: as `far_weight` gives it.
    """

    def flagged(masses: Iterable[jax.Array]) -> NodeFlags:
        by_mode = [einsum("rn,nk->kr", *pair) for pair in zip(masses, flags, strict=True)]
        return NodeFlags(*total(by_mode))

    before, after = flagged(priors), flagged(map(jnp.multiply, priors, likelihoods))
    evidence, prior_mass = jnp.asarray(after.anywhere), before.anywhere
    underflown = sum(part.sum(-1) for part in map(jnp.multiply, underflows, likelihoods))
    missing = jnp.isnan(readings).all(-1)
    unusable = first_of(
        (missing, Status.OK),
        (after.out_of_bounds + far > OUTSIDE * evidence, Status.OUT_OF_BOUNDS),
        (~(evidence > floor) | jnp.isinf(evidence), Status.IMPOSSIBLE_READING),
        (underflown > UNDERFLOWN * evidence, Status.IMPOSSIBLE_READING),
        (after.too_coarse > COARSE * evidence, Status.GRID_TOO_COARSE),
    )
    blind = missing | (unusable != 0)
    fatal = first_of(
        (before.invalid > OUTSIDE, Status.INVALID_MODEL),
        (blind & (before.out_of_bounds > OUTSIDE), Status.OUT_OF_BOUNDS),
        (~(jnp.abs(prior_mass - 1) < DEFECT), Status.GRID_TOO_COARSE),
        (blind & (before.too_coarse_blind > COARSE), Status.GRID_TOO_COARSE),
    )
    norm = jnp.where(blind, jnp.where(prior_mass > 0, prior_mass, 1), evidence)
    return Verdict(unusable, fatal, blind, norm)
