"""Draws of the whole path of each level, from the last step to the first."""

from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxfd.continuous.drawn_paths import PathSmoother
from jaxfd.continuous.levels.mixture import KINDS, Normals, choose
from jaxfd.continuous.levels.system import Level, LevelSystem, bursts
from jaxfd.core.arrays import repeat_leading, total
from jaxfd.core.keys import as_key
from jaxfd.core.types import PyTree, Scalar
from jaxfd.detect.inputs import StepInputs, usable
from jaxfd.detect.smoother import Back, Taped


def merging(plant: LevelSystem) -> float:
    """What `error` allows for the merging of histories, in standard deviations of one draw."""
    return 0.0 if plant.is_normal else 0.12


class Message(NamedTuple):
    """The paths one step later, as (state variables, draws), and their equal weights."""

    states: jax.Array
    weights: jax.Array


class LevelSmoother(PathSmoother[PyTree]):
    """Each draw picks a kind and a jump that explain its next state, and then a state."""

    def blank(self, engine: PyTree, belief: PyTree) -> Message:
        """Zeros, and equal weights."""
        one = (
            np.zeros((self.model.plant.dimensions, self.draws)),
            np.full((1, self.draws), 1 / self.draws),
        )
        return Message._make(repeat_leading(one, belief.key.shape[:1]))

    def _backward(
        self, prepared: StepInputs, step: Taped, message: Message, last: jax.Array
    ) -> Back:
        plant, u = cast(LevelSystem, self.model.plant), usable(prepared.current)
        keys = jax.random.split(jax.random.fold_in(as_key(step.after.key), 1), len(plant.names))
        rows: dict[int, jax.Array] = {}
        for i, (name, level) in enumerate(plant.levels.items()):
            places = [i, plant.slopes[name]] if name in plant.slopes else [i]
            later = [message.states[at] for at in places]
            drawn = _draw(keys[i], step.after.normals[i], level, level.push(u), later, last)
            rows |= zip(places, drawn, strict=True)
        states = jnp.stack([rows[at] for at in sorted(rows)])
        results = self._along(states.T[None], jnp.zeros((1, self.draws), int), message.weights, u)
        results["doubt"] = jnp.array([1 / self.draws, merging(plant)])
        return Back(Message(states, message.weights), results)


def _draw(
    key: jax.Array,
    belief: Normals,
    level: Level,
    push: Scalar,
    later: list[jax.Array],
    last: jax.Array,
) -> list[jax.Array]:
    """One level and any slope of it, given those at the next step unless this is the `last`."""
    choosing, drawing = jax.random.split(key)
    chances, added = bursts(level.jump_rate, level.jump_size)
    size, kept, lasting = len(later), 1 - level.pull, 1 - level.fade

    # The options are each kind with each jump, along the last axis of these small matrices.
    own = Normals._make(jnp.tile(field, len(chances)) for field in belief)
    mean = jnp.stack([own.level, own.slope])[:size]
    before = jnp.array([own[3:5], own[4:6]])[:size, :size]
    flow = jnp.array([[kept, 1.0], [0.0, lasting]])[:size, :size, None]
    noise = jnp.stack(jnp.broadcast_arrays(level.step**2 + added.repeat(KINDS), level.turn**2))
    noise = noise[:size] * np.eye(size)[..., None]
    expected = (flow * mean).sum(1) + jnp.array([push, 0.0])[:size, None]
    across = _times(flow, before)
    whiten = _inverse_root(_times(across, _flipped(flow)) + noise) * ~last
    regression = _times(_flipped(across), _flipped(whiten))
    gain = _times(regression, whiten)
    left = jnp.eye(size)[..., None] - _times(gain, flow)  # Joseph's form, which cannot go negative
    after = _times(_times(left, before), _flipped(left)) + _times(
        _times(gain, noise), _flipped(gain)
    )

    heights = jnp.where(last, 1.0, jnp.diagonal(whiten).prod(-1))
    logs = jnp.log(own.weight * chances.repeat(KINDS) * heights)
    offsets = [  # about one of the draws, so that float32 serves for the choice
        (x - x[0]).astype(np.float32) - (at - x[0]).astype(np.float32)[:, None]
        for x, at in zip(later, expected, strict=True)
    ]
    rows = whiten.astype(np.float32)[..., None]
    squares = total(total(map(jnp.multiply, row, offsets)) ** 2 for row in rows)
    chosen = choose(choosing, logs.astype(np.float32)[:, None] - squares / 2)

    normals = jax.random.normal(drawing, (size, len(chosen)), np.float32)
    table = jnp.concatenate([(mean - (gain * expected).sum(1))[:, None], gain, _root(after)], 1)
    factors: list[Scalar] = [1.0, *later, *normals]
    return [
        total(entry[chosen] * x for entry, x in zip(row, factors, strict=True)) for row in table
    ]


def _times(a: jax.Array, b: jax.Array) -> jax.Array:
    return (a[:, :, None] * b).sum(1)


def _flipped(matrices: jax.Array) -> jax.Array:
    return jnp.swapaxes(matrices, 0, 1)


def _root(covariance: jax.Array) -> jax.Array:
    """Cholesky's factor, in one or two dimensions."""
    top = jnp.sqrt(covariance[0, 0])
    if len(covariance) == 1:
        return top[None, None]
    below = covariance[1, 0] / top
    rest = jnp.maximum(covariance[1, 1] - below**2, 1e-14 * covariance[1, 1])
    return jnp.array([[top, 0 * top], [below, jnp.sqrt(rest)]])


def _inverse_root(covariance: jax.Array) -> jax.Array:
    root = _root(covariance)
    if len(root) == 1:
        return 1 / root
    (top, zero), (below, rest) = root
    return jnp.array([[1 / top, zero], [-below / (top * rest), 1 / rest]])
