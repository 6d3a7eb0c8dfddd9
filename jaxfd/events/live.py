"""The ordinary live step in NumPy, since one call into JAX takes longer than all its arithmetic."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from jaxfd.core.arrays import is_traced
from jaxfd.events.belief import Belief, Matrices
from jaxfd.events.dense import DenseMatrices
from jaxfd.events.window import CounterState, CounterStep

_LOWEST_EXPONENT = -800
_ZERO = np.int32(0)


def live_step(matrices: Matrices, tolerance: Any) -> Callable | None:
    """A function `(state, symbol) -> (state, step)`, where the matrices are dense and known.

    It returns None for all that is out of the ordinary, which is left to `window.skipping_step`:
    traced values, no report, a failure, and a belief too wide for plain float64.
    """
    if not isinstance(matrices, DenseMatrices) or is_traced(matrices, tolerance):
        return None
    blocks = np.asarray(matrices.blocks)
    if blocks.shape[3] == 1:
        return None
    blocks = blocks.reshape(*blocks.shape[:3], -1)
    level = 1 - np.asarray(tolerance, np.float64)
    return partial(_step, list(blocks), list(np.asarray(matrices.support)), level)


def _step(
    blocks: list, support: list, level: np.ndarray, state: CounterState, symbol: Any
) -> tuple[CounterState, CounterStep] | None:
    """Equations (10)-(13)."""
    mass, exponent, last = state.belief
    if type(mass) is not np.ndarray or type(symbol) is not int or symbol < 0 or state.failure:
        return None
    if min(exponent.tolist()) < _LOWEST_EXPONENT:
        return None
    slots = len(exponent)
    block = blocks[symbol].take(support[last], 0).transpose(1, 2, 0)
    moved = block @ np.ldexp(mass, exponent[:, None], dtype=np.float64)
    phi = moved[:, :slots] + moved[:, slots:, :1]
    sums = np.add.reduce(phi, 1)
    if not (norm := sums.item(0)) > 0:
        return None
    p_fault = (sums[:, 1:] / sums[:, :1]).reshape(level.shape)
    counted, count = p_fault > level, state.count
    if np.count_nonzero(counted):
        phi[..., 1:] *= ~counted.reshape(len(phi), 1, -1)
        count = count + counted
    phi /= norm
    exponent = np.frexp(phi[0, :, 0])[1]
    mass = np.ldexp(phi, -exponent[:, None]).astype(mass.dtype)
    state = CounterState(Belief(mass, exponent, np.int32(symbol)), count, _ZERO, _ZERO)
    return state, CounterStep(p_fault.astype(mass.dtype), count.astype(mass.dtype), _ZERO)
