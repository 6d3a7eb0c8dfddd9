"""The Kalman filter's log-likelihood in covariance form, which a sampler gets where it is safe.

It is several times quicker than the square-root form, and measures the digits that it loses.
"""

import math
from collections.abc import Callable
from functools import partial
from operator import itemgetter
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import block_diag

from jaxfd.continuous.gaussian.matrices import Affine, affine, start_of
from jaxfd.continuous.rounding import MOST_ROUNDING
from jaxfd.continuous.system import Plant
from jaxfd.core.arrays import full_precision, reshape_leading, round_up
from jaxfd.core.types import Array, Inputs, PyTree
from jaxfd.detect.inputs import usable

MOST_CANCELLED = 1e-4
"""The most that rounding may change a variance by, as a share of it."""

MAX_READINGS = 32
"""The most components in a reading, each of which is written out."""

SMALL = 1024
"""Up to this many terms, a product is written as a sum, which XLA fuses with its neighbours."""

BLOCK = 1024
"""On a CPU, XLA runs a loop several times as fast if its arrays are no longer than about this."""

TINY = 1e-20
"""This keeps a gradient finite where the form is not trusted."""

Moments = tuple[jax.Array, jax.Array]


class _Notes(NamedTuple):
    """What is kept of a step.

    Attributes:
        innovations, variances: for each component of the reading, given those before it.
        means, priors: each state variable's mean and variance before the reading.
        blind, after: its variance at the next step, without the reading and with it.
    """

    innovations: jax.Array
    variances: jax.Array
    means: jax.Array
    priors: jax.Array
    blind: jax.Array
    after: jax.Array


@partial(jax.jit, static_argnums=1)
def log_likelihoods(
    plant: Plant, varying: bool, readings: Array, seen: Array, inputs: Inputs
) -> tuple[jax.Array, jax.Array]:
    """Each run's, and whether all can be trusted. The arguments are as for one, with a first axis.

    That has a length of 1 where the runs share them, and they then share their covariances too.
    """
    finite = jnp.array([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(inputs)]).all()
    given: PyTree = readings, seen, usable(inputs)
    shared = [len(jax.tree.leaves(each)[0]) == 1 for each in given]
    given = [
        jax.tree.map(itemgetter(0), each) if one else each
        for each, one in zip(given, shared, strict=True)
    ]
    work = partial(_of_one_log, plant, varying)
    totals, trusted = (
        work if shared[0] else jax.vmap(work, [None if one else 0 for one in shared])
    )(*given)
    return totals.ravel(), trusted.all() & finite


@full_precision
def _of_one_log(
    plant: Plant, varying: bool, readings: Array, seen: Array, inputs: Inputs
) -> tuple[jax.Array, jax.Array]:
    """That of one log, and whether it can be trusted.

    Args:
        plant: one with no modes.
        varying: whether its slopes or its noises depend on the input.
        readings, seen, inputs: for each step. `seen` is false where a component is missing.
    """

    def matrices(u: Inputs) -> Affine:
        """The reading and then the next state, with their covariance in place of a root."""
        both = [affine(plant, each, u) for each in (*plant.observations, *plant.transitions)]
        slopes, offsets, roots = zip(*both, strict=True)
        root = block_diag(*roots)
        return Affine(jnp.vstack(slopes), jnp.concatenate(offsets), root @ root.T)

    series, fixed = jax.vmap(matrices)(inputs), matrices(jax.tree.map(itemgetter(0), inputs))
    offsets = series.offset - jnp.pad(
        jnp.where(seen, readings, 0.0), [(0, 0), (0, plant.dimensions)]
    )

    def step(prior: Moments, now: tuple[Array, Array, Affine | None]) -> tuple[Moments, _Notes]:
        offset, present, own = now
        slope, _, noise = own or fixed
        covariance = _times(_times(slope, prior[1]), slope.T) + noise
        return _given(prior, (slope * prior[0]).sum(1) + offset, covariance, present)

    start = start_of(plant)
    first, m = (start.offset, start.root @ start.root.T), readings.shape[1]
    notes = _scan_in_blocks(step, first, (offsets, seen, series if varying else None))
    logs = jnp.log(jnp.abs(notes.variances) + TINY) + notes.innovations**2
    total = -(logs + seen * math.log(2 * math.pi)).sum() / 2
    slopes = (series if varying else fixed).slope[..., :m, :]
    return total, _is_safe(*jax.lax.stop_gradient((notes, slopes)), seen) & jnp.isfinite(total)


def _scan_in_blocks(step: Callable[..., PyTree], first: Moments, series: PyTree) -> _Notes:
    """The outputs of a scan. The last block is filled up with a few steps that are dropped."""
    steps = len(series[0])
    blocks = -(-steps // BLOCK)
    if blocks == 1:
        return jax.lax.scan(step, first, series)[1]
    rows = np.minimum(np.arange(round_up(steps, blocks)), steps - 1).reshape(blocks, -1)
    cut = jax.tree.map(itemgetter(rows), series)
    notes = jax.lax.scan(partial(jax.lax.scan, step), first, cut)[1]
    return jax.tree.map(itemgetter(slice(steps)), reshape_leading(notes, rows.shape, (rows.size,)))


def _given(
    prior: Moments, mean: jax.Array, covariance: jax.Array, seen: Array
) -> tuple[Moments, _Notes]:
    """The next state, given that the components before it that were `seen` are 0."""
    m = len(seen)
    rest, offsets, gains, innovations, variances = covariance[:m], -mean[:m], [], [], []
    for present in seen:
        variance = jnp.where(present, rest[0, 0], 1.0)
        scale = jnp.where(present & (variance > 0), jax.lax.rsqrt(jnp.abs(variance) + TINY), 0.0)
        row, innovation = rest[0, 1:] * scale, offsets[0] * scale
        later = row[: len(rest) - 1]
        rest, offsets = rest[1:, 1:] - later[:, None] * row, offsets[1:] - later * innovation
        gains.append(row[len(later) :])
        innovations.append(innovation)
        variances.append(variance)
    gain, innovation, variance = map(jnp.stack, (gains, innovations, variances))
    blind = covariance[m:, m:]
    after = (blind + blind.T) / 2 - _times(gain.T, gain)
    spreads = jax.lax.stop_gradient((prior[0], *map(jnp.diag, (prior[1], blind, after))))
    return (mean[m:] + (innovation[:, None] * gain).sum(0), after), _Notes(
        innovation, variance, *spreads
    )


def _is_safe(notes: _Notes, slopes: jax.Array, seen: Array) -> jax.Array:
    """Whether no variance and no innovation is the small difference of large numbers."""
    eps, slopes = np.finfo(slopes.dtype).eps, jnp.abs(slopes)
    spread, size = (
        seen * (slopes * each[:, None]).sum(-1)
        for each in (jnp.sqrt(jnp.abs(notes.priors)), jnp.abs(notes.means))
    )
    kept = eps * notes.blind <= MOST_CANCELLED * notes.after
    heard = eps * spread**2 + 1e3 * TINY < MOST_CANCELLED * notes.variances
    return kept.all() & heard.all() & ((eps * size) ** 2 < MOST_ROUNDING**2 * notes.variances).all()


def _times(a: jax.Array, b: jax.Array) -> jax.Array:
    return (a[:, :, None] * b).sum(1) if len(a) * b.size <= SMALL else a @ b
