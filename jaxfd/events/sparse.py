"""The matrices Φ(y) = (I - E)⁻¹ Y(y) of equation (9) as sparse factors, for large plants."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxfd.core.arrays import matmul
from jaxfd.events.belief import ABSENT, Belief, power_of_two
from jaxfd.events.factors import Factors, Moves, Series, solve_silence
from jaxfd.events.model import Model, round_up

_BANDS = {32: 8, 64: 2}
"""The bands of exponents that are followed, by float width. They span more than float64 does."""


class SparseMatrices(NamedTuple):
    """(I - E)⁻¹ and Y(y) for each special event.

    Attributes:
        silences: (I - E)⁻¹.
        reported, event: the transitions, in such order that each symbol's are together.
        window: (symbols,): where in `reported` the transitions that a symbol needs begin.
        reach: an array as long as the most transitions that a symbol needs.
        table, start, valid: b(σ, y), π₀, and whether the model's numbers are probabilities.
    """

    silences: tuple[Factors | Series, ...]
    reported: tuple[Moves, ...]
    event: jax.Array
    window: Any
    reach: Any
    table: jax.Array
    start: jax.Array
    valid: jax.Array

    def initial(self) -> tuple[jax.Array, int]:
        """π₀, with one slot for each state."""
        return jnp.tile(self.start, (len(self.silences), 1)), 0

    def advance(self, belief: Belief, symbol: jax.Array) -> tuple[jax.Array, jax.Array]:
        """φ Φ(y), one band of exponents at a time. Often the first band holds them all."""
        info = jnp.finfo(belief.mass.dtype)
        lift, width = info.maxexp // 2, info.maxexp * 7 // 6
        columns = belief.mass.shape[2]
        # XLA vectorises a scatter only when its rows are a power of two long.
        padding = 2 ** (columns - 1).bit_length() - columns
        wide = jnp.pad(belief.mass, ((0, 0), (0, 0), (0, padding)))

        def band(mass: jax.Array, exponent: jax.Array, top: jax.Array) -> tuple:
            below = belief.exponent <= top - width
            inside = (belief.exponent <= top) & ~below
            scale = jnp.where(inside, power_of_two(belief.exponent - top + lift), 0)
            more = self._multiply(wide * scale[:, None], symbol)
            # The first band to reach a state sets its exponent.
            fresh = (mass[0, :, 0] == 0) & (more[0, :, 0] > 0)
            exponent = jnp.where(fresh, top - lift, exponent)
            mass = mass + more * power_of_two(top - lift - exponent)[:, None]
            return mass, exponent, jnp.where(below, belief.exponent, ABSENT).max()

        def next_band(carry: tuple, _: None) -> tuple:
            return lax.cond(carry[2] > ABSENT, band, lambda *same: same, *carry), None

        top = belief.exponent.max()
        empty = jnp.zeros_like(wide), jnp.full_like(belief.exponent, top - lift), top
        mass, exponent, _ = lax.scan(next_band, empty, length=_BANDS[info.bits])[0]
        return mass[..., :columns], exponent

    def forecast(self, weights: jax.Array, last: jax.Array) -> jax.Array:
        """The probability that each symbol comes next."""
        source, _, weight = self.reported[0]
        flow = self.silences[0].wait(weights[:, None])[source, 0] * weight.total
        return matmul(jnp.zeros(len(self.table)).at[self.event].add(flow), self.table)

    def _multiply(self, mass: jax.Array, symbol: jax.Array) -> jax.Array:
        def needed(values: jax.Array) -> jax.Array:
            return lax.dynamic_slice_in_dim(values, self.window[symbol], len(self.reach))

        chance = self.table[needed(self.event), symbol]
        results = []
        for values, silence, moves in zip(mass, self.silences, self.reported, strict=True):
            moves = jax.tree.map(needed, moves)
            moves = moves._replace(weight=moves.weight.map(lambda weight: weight * chance))
            results.append(moves.blocks().sweep(jnp.zeros_like(values), silence.wait(values)))
        return jnp.stack(results)


def sparse_matrices(model: Model) -> SparseMatrices:
    """Factorise I - E for each special event, or once if there is none."""
    specials = model.special if len(model.special) else np.zeros((1, len(model.source)), bool)
    silences, weights = zip(*(solve_silence(model, special) for special in specials), strict=True)
    order, window, reach = _group_by_symbol(model)
    matrices = SparseMatrices(
        silences=silences,
        reported=tuple(
            Moves(model.source[order], model.target[order], w.pick(order)) for w in weights
        ),
        event=model.event[order],
        window=window,
        reach=np.zeros(reach, bool),
        table=model.table,
        start=model.initial,
        valid=model.valid,
    )
    return jax.device_put(matrices)


def _group_by_symbol(model: Model) -> tuple[np.ndarray, np.ndarray, int]:
    """An order of the transitions, and in it a window of one length for each symbol."""
    count, possible = len(model.event), model.possible
    rank = np.argsort(np.argsort(np.where(possible.any(1), possible.argmax(1), -1), kind="stable"))
    order = np.argsort(rank[model.event], kind="stable")
    first, last = np.searchsorted(rank[model.event][order], [rank, rank + 1])
    first = np.where(possible, first[:, None], count).min(0)
    longest = (np.where(possible, last[:, None], 0).max(0) - first).max()
    reach = min(round_up(max(longest, 1), -(-count // 8)), count)
    return order, np.minimum(first, count - reach).astype(np.int32), reach
