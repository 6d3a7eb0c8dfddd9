"""The ordinary live step in NumPy, since one call into JAX takes longer than all its arithmetic."""

import math
from typing import cast

import jax
import numpy as np

from jaxfd.core.types import Array
from jaxfd.detect.results import FilterState, Trace
from jaxfd.events.filtering.belief import Belief, strict
from jaxfd.events.filtering.dense import DenseMatrices
from jaxfd.events.filtering.window import ROUNDED, Counting

_LOWEST_EXPONENT = -800
_PLAIN = 1e-25  # While no state is less likely than this, the exponents stay 0.
_KEPT_ENTRIES = 2**21
_ZERO = cast(np.ndarray, np.int32(0))


class LiveStep:
    """Equations (10)-(13) in float64. Each NumPy call here is a twentieth of the step's time."""

    def __init__(self, matrices: DenseMatrices, tolerance: np.ndarray):
        self.blocks, self.support = np.asarray(matrices.blocks), np.asarray(matrices.support)
        self.level = 1 - strict(tolerance)
        self.zeros = np.broadcast_to(_ZERO, self.support.shape[1])
        self.kept: dict[tuple[int, int], tuple[np.ndarray, jax.Array]] = {}

    def __call__(self, state: FilterState, symbol: int | Array) -> tuple[FilterState, Trace] | None:
        """The step, or None for all that is out of the ordinary.

        That is left to the driver: traced values, no report, a failure, and a belief too wide for
        plain float64.
        """
        ((mass, exponent, last), count, drift), _, _, _, failure = state
        if type(mass) is not np.ndarray or type(symbol) is not int or symbol < 0 or failure:
            return None
        if exponent is not self.zeros:
            if min(exponent.tolist()) < _LOWEST_EXPONENT:
                return None
            mass = np.ldexp(mass, exponent[:, None], dtype=np.float64)
        block, last = self.kept.get((int(last), symbol)) or self._block(int(last), symbol)
        moved, size = block @ mass, len(exponent)
        phi = moved[:, : size + 1] + moved[:, size + 1 :, :1]
        if not (norm := phi.item(0, size, 0)) > 0:
            return None
        phi /= norm
        p_fault, mass = phi[:, size, 1:].reshape(self.level.shape), phi[:, :size]
        counted = p_fault > self.level
        if np.count_nonzero(counted):
            mass[..., 1:] *= ~counted.reshape(len(mass), 1, -1)
            count, p_fault = count + counted, np.minimum(p_fault, 1)
        exponent, totals = self.zeros, mass[0, :, 0]
        if min(filter(None, totals.tolist())) < _PLAIN:
            exponent = np.frexp(totals)[1]
            mass = np.ldexp(mass, -exponent[:, None])
        error = drift + ROUNDED * p_fault  # In float64 the drift does not grow to speak of.
        state = FilterState(
            Counting(Belief(mass, exponent, last), count, drift), None, None, _ZERO, _ZERO
        )
        return state, Trace(
            p_fault, cast(Array, math.log(norm)), _ZERO, count=count.copy(), error=error
        )

    def _block(self, last: int, symbol: int) -> tuple[np.ndarray, jax.Array]:
        """Φᴺᴺ(y) above Φᴺᶠ(y), transposed, each with a last row for its sum."""
        block = self.blocks[symbol, self.support[last]]
        block = np.concatenate([block, block.sum(-1, keepdims=True)], -1)
        block = np.ascontiguousarray(block.reshape(*block.shape[:2], -1).transpose(1, 2, 0))
        if len(self.kept) * block.size > _KEPT_ENTRIES:
            self.kept.clear()
        self.kept[last, symbol] = found = block, cast(jax.Array, np.int32(symbol))
        return found
