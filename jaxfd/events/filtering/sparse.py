"""The matrices Φ(y) = (I - E)⁻¹ Y(y) of equation (9) as sparse factors, for large plants."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxfd.core.arrays import matmul, round_up
from jaxfd.events.automaton import can_happen
from jaxfd.events.filtering.belief import ABSENT, Belief, Matrices, power_of_two
from jaxfd.events.filtering.factors import Ends, Factors, Series, solve_silence
from jaxfd.events.filtering.model import Model
from jaxfd.events.filtering.sweeps import Moves, Sweep, sweep_of

_BANDS = {32: 8, 64: 2}
"""The bands of exponents that are followed, by float width. They span more than float64 does."""

_MAX_ENDS = 2**24


class SparseMatrices(NamedTuple):
    """(I - E)⁻¹ and Y(y) for each special event.

    Attributes:
        silences: (I - E)⁻¹.
        reported, event: the transitions, in such order that each symbol's are together.
        window: (symbols,): where in `reported` the transitions that a symbol needs begin.
        reach: an array as long as the most transitions that a symbol needs.
        support: (symbols + 1, slots): the state in each slot, as in `DenseMatrices`. It is None
            where that would save little, and each state is then a slot.
        states: an array as long as the states.
        table, start, valid: b(σ, y), π₀ by slot, and whether the numbers are probabilities.
    """

    silences: tuple[Factors | Series, ...]
    reported: tuple[Moves, ...]
    event: jax.Array
    window: Any
    reach: Any
    support: Any
    states: Any
    table: jax.Array
    start: jax.Array
    valid: jax.Array

    def initial(self) -> tuple[jax.Array, int]:
        """π₀ for each special event."""
        return jnp.tile(self.start, (len(self.silences), 1)), len(self.window)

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
            more = self._multiply(wide * scale[:, None], belief.last, symbol)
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
        flow = (
            self.silences[0].wait(self._spread(weights[:, None], last), last)[source, 0]
            * weight.total
        )
        return matmul(jnp.zeros(len(self.table)).at[self.event].add(flow), self.table)

    def _spread(self, mass: jax.Array, last: jax.Array) -> jax.Array:
        """From slots to states."""
        if self.support is None:
            return mass
        return jnp.zeros((len(self.states), mass.shape[1])).at[self.support[last]].add(mass)

    def _multiply(self, mass: jax.Array, last: jax.Array, symbol: jax.Array) -> jax.Array:
        def needed(values: jax.Array) -> jax.Array:
            return lax.dynamic_slice_in_dim(values, self.window[symbol], len(self.reach))

        chance = self.table[needed(self.event), symbol]
        results = []
        for values, silence, moves in zip(mass, self.silences, self.reported, strict=True):
            moves = jax.tree.map(needed, moves)
            moves = moves._replace(weight=moves.weight.map(lambda weight: weight * chance))
            waited = silence.wait(self._spread(values, last), last, symbol)
            moved = sweep_of([moves]).add(jnp.zeros_like(waited), waited)
            results.append(moved if self.support is None else moved[self.support[symbol]])
        return jnp.stack(results)


def sparse_matrices(model: Model) -> SparseMatrices:
    """Factorise I - E for each special event, or once if there is none."""
    specials = model.special if len(model.special) else np.zeros((1, len(model.source)), bool)
    ends = _ends(model)
    silences, weights = zip(
        *(solve_silence(model, special, ends) for special in specials), strict=True
    )
    order, window, reach = _group_by_symbol(model)
    support = _support(ends.after)
    return SparseMatrices(
        silences=silences,
        reported=tuple(
            Moves(model.source[order], model.target[order], w.pick(order)) for w in weights
        ),
        event=model.event[order],
        window=window,
        reach=np.zeros(reach, bool),
        support=support,
        states=np.zeros(len(model.initial), bool),
        table=model.table,
        start=model.initial if support is None else model.initial[support[-1]],
        valid=model.valid,
    )


def differentiable(matrices: Matrices) -> Matrices:
    """The matrices without their sweeps' routes, whose loops of unknown length have no gradient."""
    return jax.tree.map(
        lambda node: Sweep(node.moves) if isinstance(node, Sweep) else node,
        matrices,
        is_leaf=lambda node: isinstance(node, Sweep),
    )


def _ends(model: Model) -> Ends:
    if len(model.initial) * model.table.shape[1] > _MAX_ENDS:
        return Ends()
    after = np.vstack([model.touched(model.target), can_happen(model.initial)])
    return Ends(model.touched(model.source), after)


def _support(held: np.ndarray | None) -> np.ndarray | None:
    """The states that each row holds, filled up with others."""
    if held is None:
        return None
    states = held.shape[1]
    slots = round_up(held.sum(1).max(), -(-states // 8))
    if 2 * slots > states:
        return None
    return np.argsort(~held, axis=1, kind="stable")[:, :slots].astype(np.int32)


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
