"""What a step needs to know of the inputs."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxfd.core.arrays import is_traced, namespace, reshape_leading
from jaxfd.core.types import Array, Inputs


class StepInputs(NamedTuple):
    """All that one step depends on, apart from the belief and the reading.

    Attributes:
        previous: the last step's input, which moves the state to this step.
        current: this step's input, which the sensors and the requirements see.
        phase: 0 at the first step, which has no previous one, 1 at the second, and then 2.
    """

    previous: Inputs
    current: Inputs
    phase: Array


def usable(inputs: Inputs) -> Inputs:
    """An input that is not a number fails its step, and must not reach a gradient."""
    return jax.tree.map(lambda u: jnp.where(jnp.isfinite(u), u, jnp.zeros_like(u)), inputs)


def along_log(inputs: Inputs, previous: Inputs, time: Array) -> StepInputs:
    """Those of each step, with leaves of shape (runs, time, ...), or (1, time, ...) if shared.

    Args:
        inputs: with leaves of shape (runs or 1, time, ...).
        previous: the input before those, with leaves of shape (runs or 1, ...).
        time: the steps taken before, of shape (runs or 1,).
    """
    xp = namespace(inputs, previous, time)
    copies, steps = jax.tree.leaves(inputs)[0].shape[:2]
    copies = max(copies, len(time))

    def widen(leaf: Array) -> Array:
        return xp.broadcast_to(leaf, (copies, *leaf.shape[1:]))

    def shift(first: Array, rest: Array) -> Array:
        return xp.concatenate([widen(first)[:, None], widen(rest)], 1)[:, :steps]

    phase = xp.minimum(time[:, None] + np.arange(steps), 2).astype(np.int32)
    before = jax.tree.map(shift, previous, inputs)
    return StepInputs(before, jax.tree.map(widen, inputs), widen(phase))


def distinct(inputs: StepInputs, most: int) -> tuple[StepInputs, np.ndarray] | None:
    """A log's distinct inputs and each step's index among them, if they are known and few."""
    if is_traced(inputs) or not inputs.phase.size:
        return None
    flat = reshape_leading(inputs, inputs.phase.shape, (inputs.phase.size,))
    index = np.zeros(inputs.phase.size, np.int64)
    for leaf in jax.tree.leaves(flat):
        for column in leaf.reshape(len(leaf), -1).T:
            values, codes = np.unique(column, return_inverse=True)
            _, firsts, index = np.unique(index * len(values) + codes, True, True)
            if len(firsts) > most:
                return None
    few = jax.tree.map(lambda leaf: leaf[firsts], flat)
    return few, index.reshape(inputs.phase.shape).astype(np.int32)
