"""The matrices Φ(y) of equation (9) written out, for plants of up to about a thousand states.

After a symbol the belief lives only on the states that the symbol's events can enter. These are
the symbol's slots, and only their columns of Φ(y) are kept.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxfd.core.arrays import einsum, is_traced, matmul, round_up
from jaxfd.events.automaton import group_sums
from jaxfd.events.filtering.belief import ABSENT, STEEPEST, Belief, power_of_two
from jaxfd.events.filtering.model import Model
from jaxfd.events.filtering.silence import product, silent_paths, visits

MAX_STATES = 1024
MAX_SLOTS = 128
MAX_ENTRIES = 2**23


class DenseMatrices(NamedTuple):
    """Φᴺᴺ(y) and Φᴺᶠ(y). Φᶠᶠ(y) is their sum.

    Attributes:
        blocks: (symbols, rows, special events, 2, slots). The row after the states' starts from
            π₀. With no special event, the middle axes are (1, 1) and hold all of Φ(y).
        support: (symbols + 1, slots): the state in each slot. The last row is for the start.
        valid: whether the model's numbers are probabilities.
    """

    blocks: jax.Array
    support: Any
    valid: jax.Array

    def initial(self) -> tuple[jax.Array, int]:
        """All the mass in one slot, which stands for π₀."""
        symbols, _, special, _, slots = self.blocks.shape
        return jnp.zeros((special, slots)).at[:, 0].set(1), symbols

    def advance(self, belief: Belief, symbol: jax.Array) -> tuple[jax.Array, jax.Array]:
        """φ Φ(y). Each new slot takes the highest exponent among those that lead to it."""
        block = self.blocks.at[symbol, self.support[belief.last]].get(mode="promise_in_bounds")
        leads = (block[:, 0].sum(1) > 0) & (belief.mass[0, :, :1] > 0)
        exponent = jnp.where(leads, belief.exponent[:, None], ABSENT).max(0)
        exponent = jnp.where(exponent > ABSENT, exponent, 0)
        scale = power_of_two(jnp.minimum(belief.exponent[:, None] - exponent, STEEPEST))
        block = block * scale[:, None, None]
        becoming = (block[:, :, 1:].sum(2) * belief.mass[:, :, 0].T[:, :, None]).sum(0)
        return einsum("ikj,kic->kjc", block[:, :, 0], belief.mass) + becoming[..., None], exponent

    def forecast(self, weights: jax.Array, last: jax.Array) -> jax.Array:
        """The probability that each symbol comes next."""
        return matmul(self.blocks[:, self.support[last], 0].sum((2, 3)), weights)


def dense_matrices(model: Model) -> DenseMatrices | None:
    """Build the matrices, unless they are too large."""
    states, symbols = len(model.initial), model.table.shape[1]
    if states > MAX_STATES or len(model.source) * symbols > MAX_ENTRIES:
        return None
    entered = model.touched(model.target)
    slots = min(round_up(max(entered.sum(1).max(), 1), 16), states)
    if slots > MAX_SLOTS or symbols * states * slots * max(len(model.special), 1) > MAX_ENTRIES:
        return None
    support = np.argsort(~entered, axis=1, kind="stable")[:, :slots]
    support = np.vstack([support, np.full(slots, states)]).astype(np.int32)
    blocks = _blocks(model, entered.cumsum(1) - 1, slots)
    if not is_traced(model):  # Plants of about one size share their compiled code.
        more = 0, -slots % (4 if slots <= 8 else 16)
        blocks = np.pad(blocks, ((0, 0), (0, -(states + 1) % 128), (0, 0), (0, 0), more))
        support = np.pad(support, ((0, 0), more))
    return DenseMatrices(blocks, support, model.valid)


def _blocks(model: Model, slot: np.ndarray, slots: int) -> Any:
    """Equation (9): Φ(y) = (I - E)⁻¹ Y(y), any silent events and then one reported as y.

    `slot` is by symbol and state.
    """
    (symbols, states), xp = slot.shape, jnp if is_traced(model) else np
    transition, symbol = np.nonzero(model.possible[model.event])

    def silent(probability: Any) -> Any:
        values, place = (
            probability * model.silence[model.event],
            model.source * states + model.target,
        )
        return group_sums(values, place, states * states).reshape(states, states)

    def reported(probability: Any) -> Any:
        values = probability[transition] * model.table[model.event[transition], symbol]
        place = (model.source[transition] * symbols + symbol) * slots
        place += slot[symbol, model.target[transition]]
        return group_sums(values, place, states * symbols * slots).reshape(states, -1)

    blocks = [
        list(silent_paths(moves.map(silent), model.exits()).then(moves.map(reported), product))
        for moves in map(model.moves, model.special)
    ] or [[product(visits(silent(model.probability), model.exits()), reported(model.probability))]]
    stacked = xp.array(blocks).reshape(len(blocks), -1, states, symbols, slots)
    first = (model.initial[:, None, None] * stacked).sum(2, keepdims=True)
    return xp.concatenate([stacked, first], 2).transpose(3, 2, 0, 1, 4)
