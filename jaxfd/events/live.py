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
    blocks = np.asarray(matrices.blocks, np.float64)
    blocks = np.concatenate([blocks, blocks.sum(-1, keepdims=True)], -1)  # A last slot for the sum.
    support, level = np.asarray(matrices.support, np.intp), 1 - np.asarray(tolerance, np.float64)
    return partial(_step, list(blocks.reshape(*blocks.shape[:3], -1)), list(support), level)


def _step(
    blocks: list, support: list, level: np.ndarray, state: CounterState, symbol: Any
) -> tuple[CounterState, CounterStep] | None:
    """Equations (10)-(13)."""
    (mass, exponent, last), count, _, failure = state
    if type(mass) is not np.ndarray or type(symbol) is not int or symbol < 0 or failure:
        return None
    if min(exponent.tolist()) < _LOWEST_EXPONENT:
        return None
    slots, dtype = len(exponent), mass.dtype
    block = blocks[symbol].take(support[last], 0).transpose(1, 2, 0)
    moved = block @ np.ldexp(mass.astype(np.float64), exponent[:, None])
    phi = moved[:, : slots + 1] + moved[:, slots + 1 :, :1]
    if not (norm := phi.item(0, slots, 0)) > 0:
        return None
    phi /= norm
    p_fault = phi[:, slots, 1:].reshape(level.shape)
    counted, p_fault = p_fault > level, p_fault.astype(dtype)
    if np.count_nonzero(counted):
        phi[..., 1:] *= ~counted.reshape(len(phi), 1, -1)
        count = count + counted
    exponent = np.frexp(phi[0, :slots, 0])[1]
    mass = np.ldexp(phi[:, :slots], -exponent[:, None]).astype(dtype)
    state = CounterState(Belief(mass, exponent, np.int32(symbol)), count, _ZERO, _ZERO)
    return state, CounterStep(p_fault, count.copy(), _ZERO)
