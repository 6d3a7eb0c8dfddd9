"""What a step needs to know of the inputs, and the reuse of work when inputs repeat."""

from typing import Any, NamedTuple

import jax
import numpy as np

from jaxfd.continuous.logs import library
from jaxfd.core.arrays import is_traced

MAX_DISTINCT = 32
"""Up to this many distinct cues are worked out beforehand, and more are worked out step by step."""


class StepInputs(NamedTuple):
    """The input that moved the state here, this step's input, and the step's number up to 2."""

    previous: Any
    input: Any
    phase: Any


def cues(inputs: Any, previous: Any, time: Any) -> StepInputs:
    """The cue of each step, with leaves of shape (runs, time, ...), or (1, time, ...) if shared.

    Args:
        inputs: with leaves of shape (runs or 1, time, ...).
        previous: the input before those, with leaves of shape (runs or 1, ...).
        time: the steps taken before, of shape (runs or 1,).
    """
    xp, start = library(inputs, previous, time), (previous, time)
    if not is_traced(start) and all(np.all(leaf == leaf[:1]) for leaf in jax.tree.leaves(start)):
        previous, time = jax.tree.map(lambda leaf: leaf[:1], start)
    copies, steps = jax.tree.leaves(inputs)[0].shape[:2]
    copies = max(copies, len(time))

    def widen(leaf: Any) -> Any:
        return xp.broadcast_to(leaf, (copies, *leaf.shape[1:]))

    def shift(first: Any, rest: Any) -> Any:
        return xp.concatenate([widen(first)[:, None], widen(rest)], 1)[:, :steps]

    phase = xp.minimum(time[:, None] + np.arange(steps), 2).astype(np.int32)
    return StepInputs(
        jax.tree.map(shift, previous, inputs), jax.tree.map(widen, inputs), widen(phase)
    )


def distinct(cue: StepInputs) -> tuple[StepInputs, np.ndarray] | None:
    """The distinct cues and each step's index among them, if they are known and few."""
    if is_traced(cue) or not cue.phase.size:
        return None
    flat = jax.tree.map(lambda leaf: np.reshape(leaf, (cue.phase.size, *leaf.shape[2:])), cue)
    index = np.zeros(cue.phase.size, np.int64)
    for leaf in jax.tree.leaves(flat):
        for column in leaf.reshape(len(leaf), -1).T:
            values, codes = np.unique(column, return_inverse=True)
            _, firsts, index = np.unique(index * len(values) + codes, True, True)
            if len(firsts) > MAX_DISTINCT:
                return None
    return jax.tree.map(lambda leaf: leaf[firsts], flat), index.reshape(cue.phase.shape).astype(
        np.int32
    )
