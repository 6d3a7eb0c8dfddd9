"""Where a belief is likely to go along some logs, from a quick filter that takes it for normal.

It is only a guess. The grid checks at every step that it holds the belief.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxfd.continuous.factors import orthogonalise
from jaxfd.continuous.grid.sharpness import bulk
from jaxfd.continuous.noise import Noise, drawn, is_gaussian
from jaxfd.continuous.outline import centre, spread
from jaxfd.continuous.readings import parts
from jaxfd.continuous.system import Plant
from jaxfd.core.arrays import (
    default_float,
    full_precision,
    in_default_float,
    in_floats,
    repeat_leading,
)
from jaxfd.core.scan import scan_runs
from jaxfd.core.types import Array, Inputs
from jaxfd.detect.inputs import StepInputs, along_log, usable
from jaxfd.detect.logs import Batch

RUNS = 8
"""The runs of a batch that are surveyed: those with the most extreme readings and inputs."""

REACH, FLOORS = (9.0, 6.0, 5.0), (1e-12, 1e-8, 1e-6)
"""In one, two and three dimensions: the standard deviations of the last belief that count, and
the share of its peak down to which normal noise does."""

HEAVY_FLOOR = 1e-7
"""The same for any other noise, whose tails may be far too long for that."""

SURPRISE = 8.0
"""The most standard deviations that one reading counts as."""


class Extent(NamedTuple):
    """What a grid must cover.

    Attributes:
        hull: a row (low, high) for each state variable, which holds the belief at all steps.
        width: on each axis, that of a window about the mean which holds it at any one step. It
            is infinite if the state runs away.
    """

    hull: np.ndarray
    width: np.ndarray


class Start(NamedTuple):
    """The live beliefs that some runs go on from: their moments, last inputs and times."""

    mean: np.ndarray
    root: np.ndarray
    input: Inputs
    time: Array


class _Carry(NamedTuple):
    mean: Array
    root: Array
    hull: Array
    width: Array


def survey(plant: Plant, batch: Batch, start: Start | None = None, trust: float = 1.0) -> Extent:
    """That for a batch. With no `trust`, a reading narrows the belief but does not move it."""
    runs, d = _extreme_runs(batch), plant.dimensions
    if start is None:
        one = Start(np.zeros(d), np.zeros((d, d)), plant.input_template, np.zeros((), np.int32))
        start = repeat_leading(one, (len(batch.readings),))
    start, batch = jax.tree.map(lambda leaf: leaf[runs], start), batch.of(runs)
    assert start is not None and batch.inputs is not None
    nothing = repeat_leading((np.tile([np.inf, -np.inf], (d, 1)), np.zeros(d)), runs.shape)
    active = np.ones(batch.readings.shape[:2], bool) if batch.active is None else batch.active
    each = batch.readings, active, along_log(batch.inputs, start.input, start.time)
    each = jax.tree.map(lambda a: np.broadcast_to(a, (RUNS, *a.shape[1:])), each)
    given = (plant, np.float64(trust)), _Carry._make([*start[:2], *nothing]), None, each
    with jax.core.eval_context():
        for dtype in dict.fromkeys([default_float(), np.dtype(float)]):
            with in_floats(dtype):
                end, _ = scan_runs(_step, *in_default_float(given), chunk=RUNS, block=1024)
            hull = np.stack([end.hull[..., 0].min(0), end.hull[..., 1].max(0)], 1).astype(float)
            width = end.width.max(0).astype(float)
            if not (width < 1e-4 * np.abs(hull).max(1)).any():  # or float32 could not see it
                break
    return Extent(hull, width)


def imagined(plant: Plant, inputs: Inputs, steps: int) -> Extent:
    """That for logs in which each of some inputs is held, and every reading is as expected."""
    held = jax.tree.map(lambda u: np.repeat(np.asarray(u)[:, None], steps, 1), inputs)
    runs = len(jax.tree.leaves(held)[0])
    readings = np.zeros((runs, steps, int(np.prod(plant.reading_shape))))
    return survey(plant, Batch((runs,), readings, held, None), trust=0.0)


def _extreme_runs(batch: Batch) -> np.ndarray:
    """Always as many, so that one compilation serves."""
    runs, found = len(batch.readings), []
    for leaf in jax.tree.leaves((batch.readings, batch.inputs)) if runs > RUNS else ():
        columns = np.asarray(leaf, float).reshape(*leaf.shape[:2], -1)
        for reduce, sign in (np.fmax.reduce, 1), (np.fmin.reduce, -1):
            found += [*np.nan_to_num(sign * reduce(columns, 1), nan=-np.inf).argmax(0)]
    return np.resize(list(dict.fromkeys([*found, *range(min(runs, RUNS))])), RUNS)


@full_precision
def _step(
    shared: tuple[Plant, jax.Array], carry: _Carry, _: None, each: tuple[Array, Array, StepInputs]
) -> tuple[_Carry, None]:
    return jax.vmap(partial(_one_step, *shared))(carry, *each), None


def _one_step(
    plant: Plant, trust: jax.Array, carry: _Carry, y: Array, active: Array, inputs: StepInputs
) -> _Carry:
    d, inputs = plant.dimensions, usable(inputs)  # type: ignore[arg-type,assignment]

    def moves(x: jax.Array) -> list[Noise]:
        return [drawn(f(x.reshape(plant.state_shape), inputs.previous)) for f in plant.transitions]

    # The modes count alike, since any of them may turn out to be the true one.
    centres, spreads = jax.vmap(lambda x: _shapes(moves(x)))(_around(carry, d**0.5)).swapaxes(0, 1)
    known = jnp.isfinite(centres + spreads)
    mean = jnp.mean(centres, (0, 1), where=known)
    offsets = jnp.where(known, centres - mean, 0.0).reshape(-1, d) / (centres.size / d) ** 0.5
    root = jnp.hstack([offsets.T, jnp.diag(jnp.sqrt(jnp.mean(spreads**2, (0, 1), where=known)))])
    far = jnp.vstack([_around(carry, REACH[d - 1] * share) for share in (0.3, 1)])
    ends = jax.vmap(lambda x: jnp.stack([_ends(move, FLOORS[d - 1]) for move in moves(x)]))(far)
    ends = jnp.stack([jnp.nanmin(ends[:, :, 0], (0, 1)), jnp.nanmax(ends[:, :, 1], (0, 1))])

    first, (middle, width) = inputs.phase == 0, _shapes([drawn(plant.initial)])[:, 0]
    mean, ends = jnp.where(first, middle, mean), jnp.where(first, _ends(plant.initial, 1e-9), ends)
    root = jnp.where(first, jnp.diag(width), orthogonalise(root)[0])
    hull = jnp.stack([jnp.fmin(carry.hull[:, 0], ends[0]), jnp.fmax(carry.hull[:, 1], ends[1])], 1)
    width = jnp.fmax(carry.width, 2 * jnp.abs(ends - mean).max(0))
    new = _weighed(plant, trust, _Carry(mean, root, hull, width), y, inputs.current)
    return jax.tree.map(partial(jnp.where, active), new, carry)


def _weighed(plant: Plant, trust: jax.Array, prior: _Carry, y: Array, u: Inputs) -> _Carry:
    """By the first mode's sensors, one component after another."""
    points, d = _around(prior, plant.dimensions**0.5), plant.dimensions

    def sensors(x: jax.Array) -> jax.Array:
        found = parts(plant.observations[0](x.reshape(plant.state_shape), u))
        shapes = [
            _shapes([s])[:, 0] if drawn(s) is s else jnp.full((2, int(np.prod(s.shape()))), np.nan)
            for s in found
        ]
        return jnp.concatenate(shapes, 1)

    centres, spreads = jax.vmap(sensors)(points).swapaxes(0, 1)
    y, expected, noise = y[: centres.shape[1]], centres.mean(0), jnp.sqrt((spreads**2).mean(0))
    seen, m = jnp.isfinite(y + expected + noise) & (noise > 0), len(y)
    heard = jnp.hstack([(centres - expected).T / (2 * d) ** 0.5, jnp.diag(noise)])
    state = jnp.pad((points - prior.mean).T / (2 * d) ** 0.5, [(0, 0), (0, m)])
    triangle = orthogonalise(jnp.vstack([jnp.where(seen[:, None], heard, 0.0), state]))[0]
    rest = jnp.concatenate([jnp.where(seen, trust * (expected - y), 0.0), prior.mean])
    for k in range(m):
        surprise = jnp.where(seen[k], rest[k] / triangle[k, k], 0.0)
        rest -= triangle[:, k] * jnp.clip(surprise, -SURPRISE, SURPRISE)
    return prior._replace(mean=rest[m:], root=triangle[m:, m:])


def _around(belief: _Carry, reach: float) -> jax.Array:
    return reach * jnp.vstack([belief.root.T, -belief.root.T]) + belief.mean


def _shapes(noises: list[Noise]) -> jax.Array:
    """The centre and the spread of each, as (2, noises, components)."""
    return jnp.array([[jnp.ravel(f(noise)) for noise in noises] for f in (centre, spread)])


def _ends(noise: Noise, floor: float) -> jax.Array:
    middle, width = _shapes([noise])[:, 0]
    ends = jnp.stack(bulk(noise, floor if is_gaussian(drawn(noise)) else HEAVY_FLOOR))
    return jnp.where(jnp.isinf(ends), middle + 100 * width * jnp.sign(ends), ends)
