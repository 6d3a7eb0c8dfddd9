"""The matrices Φ(y) = (I - E)⁻¹ Y(y) of equation (9) as sparse factors, for large plants."""

from functools import lru_cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxfd.core.arrays import is_traced, matmul
from jaxfd.events.automaton import group_sums
from jaxfd.events.belief import ABSENT, Belief, power_of_two
from jaxfd.events.elimination import BLOCK, Merge, Plan, make_plan
from jaxfd.events.model import Model, round_up
from jaxfd.events.silence import NEVER, Paths, silent_paths

MAX_CORE = 6000
"""The most states that are solved as one dense matrix."""

_SMALL_CORE = 1500
_BANDS = 8  # In float32, together they span more than float64 does.
_UNCHECKED: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


class Moves(NamedTuple):
    """Weighted moves. The weights have a leading axis of special events."""

    source: Any
    target: Any
    weight: Paths


class SparseMatrices(NamedTuple):
    """(I - E)⁻¹ as a sweep into a dense core and a sweep out of it, and then Y(y).

    Attributes:
        inward, outward: blocks of moves, to be applied in order.
        core, through: the core's states, and (I - E)⁻¹ among them, transposed.
        reported, event: the transitions, in such order that each symbol's are together.
        window: (symbols,): where in `reported` the transitions that a symbol needs begin.
        reach: an array as long as the most transitions that a symbol needs.
        table, start, valid: b(σ, y), π₀, and whether the model's numbers are probabilities.
    """

    inward: Moves
    core: jax.Array
    through: Paths
    outward: Moves
    reported: Moves
    event: jax.Array
    window: jax.Array
    reach: jax.Array
    table: jax.Array
    start: jax.Array
    valid: jax.Array

    def initial(self) -> tuple[jax.Array, int]:
        """π₀, with one slot for each state."""
        return jnp.tile(self.start, (len(self.through.normal), 1)), 0

    def advance(self, belief: Belief, symbol: jax.Array) -> tuple[jax.Array, jax.Array]:
        """φ Φ(y), one band of exponents at a time. Nearly always the first band holds them all."""
        info = jnp.finfo(belief.mass.dtype)
        lift, width = info.maxexp // 2, info.maxexp * 7 // 6
        held, columns = belief.mass[0, :, 0] > 0, belief.mass.shape[2]
        # XLA vectorises a scatter only when its rows are a power of two long.
        wide = jnp.pad(belief.mass, ((0, 0), (0, 0), (0, 2 ** (columns - 1).bit_length() - columns)))

        def band(mass: jax.Array, exponent: jax.Array, waiting: jax.Array) -> tuple:
            top = jnp.where(waiting, belief.exponent, ABSENT).max()
            inside = waiting & (belief.exponent > top - width)
            scale = jnp.where(inside, power_of_two(belief.exponent - top + lift), 0)
            more = self._multiply(wide * scale[:, None], symbol)
            # An earlier band that reached a state sets its exponent.
            fresh = (mass[0, :, 0] == 0) & ((more[0, :, 0] > 0) | (top == 0))
            exponent = jnp.where(fresh, top - lift, exponent)
            mass = mass + more * power_of_two(top - lift - exponent)[:, None]
            return mass, exponent, waiting & ~inside & held

        def next_band(carry: tuple, _: None) -> tuple:
            return lax.cond(carry[2].any(), band, lambda *same: same, *carry), None

        empty = jnp.zeros_like(wide), belief.exponent, jnp.ones_like(held)
        mass, exponent, _ = lax.scan(next_band, empty, length=_BANDS)[0]
        return mass[..., :columns], exponent

    def forecast(self, weights: jax.Array, last: jax.Array) -> jax.Array:
        """The probability that each symbol comes next."""
        waiting = self._wait(weights[:, None], 0)[self.reported.source, 0]
        flow = waiting * self.reported.weight.total[0]
        return matmul(jnp.zeros(len(self.table)).at[self.event].add(flow), self.table)

    def _multiply(self, mass: jax.Array, symbol: jax.Array) -> jax.Array:
        def needed(values: jax.Array) -> jax.Array:
            return lax.dynamic_slice_in_dim(values, self.window[symbol], len(self.reach), -1)

        source, target, weight = jax.tree.map(needed, self.reported)
        weight = weight.map(lambda w: w * self.table[needed(self.event), symbol])
        results = []
        for k, values in enumerate(mass):
            moves = Moves(source, target, _pick(weight, k))
            results.append(_add_moves(jnp.zeros_like(values), self._wait(values, k), moves))
        return jnp.stack(results)

    def _wait(self, mass: jax.Array, special: int) -> jax.Array:
        """Multiply by (I - E)⁻¹, but for each state's own loop, which the next move carries."""
        mass = _sweep(mass, self.inward, special)
        inside, through = mass[self.core], _pick(self.through, special)
        becoming = (through.faulty * inside[:, 0]).sum(1)  # XLA is slow at a dot with a vector.
        inside = matmul(through.normal, inside) + becoming[:, None]
        return _sweep(mass.at[self.core].set(inside), self.outward, special)


def _pick(paths: Paths, index: Any) -> Paths:
    return paths.map(lambda weight: weight[index])


def _add_moves(into: jax.Array, mass: jax.Array, moves: Moves) -> jax.Array:
    """A faulty move takes all of its source's mass, the first column, into every column."""
    moved = mass.at[moves.source].get(**_UNCHECKED)
    whole = mass.at[moves.source, 0].get(**_UNCHECKED)
    moved = moves.weight.normal[:, None] * moved + (moves.weight.faulty * whole)[:, None]
    return into.at[moves.target].add(moved, **_UNCHECKED)


def _sweep(mass: jax.Array, moves: Moves, special: int) -> jax.Array:
    blocks = moves._replace(weight=_pick(moves.weight, special))
    return lax.scan(lambda mass, block: (_add_moves(mass, mass, block), None), mass, blocks)[0]


def sparse_matrices(model: Model) -> SparseMatrices:
    """Factorise I - E for each special event."""
    rows, plan = _choose_plan(model)
    factors = [_factorise(model, special, rows, plan) for special in model.special]
    inward, through, outward, reported = zip(*factors, strict=True)
    order, window, reach = _group_by_symbol(model)
    return jax.device_put(
        SparseMatrices(
            inward=_stack(inward),
            core=plan.core,
            through=_stack(through),
            outward=_stack(outward),
            reported=Moves(
                model.source[order], model.target[order], _pick(_stack(reported), np.s_[:, order])
            ),
            event=model.event[order],
            window=window,
            reach=np.zeros(reach, bool),
            table=model.table,
            start=model.initial,
            valid=model.valid,
        )
    )


def _stack(each: tuple) -> Any:
    """Join the weights of `Paths` or `Moves` along a new axis of special events."""
    if isinstance(each[0], Moves):
        return each[0]._replace(weight=_stack(tuple(moves.weight for moves in each)))
    return Paths(*(_join([w[None] for w in half]) for half in zip(*each, strict=True)))


def _join(arrays: list) -> Any:
    return (jnp if is_traced(arrays) else np).concatenate(arrays)


def _choose_plan(model: Model) -> tuple[np.ndarray, Plan]:
    """Plan for all transitions, which serves any platform, unless the silent ones are easier."""
    for rows in np.arange(len(model.source)), np.flatnonzero(model.silent[model.event]):
        ends = model.source[rows].tobytes(), model.target[rows].tobytes()
        plan = _remembered_plan(*ends, len(model.initial))
        if len(plan.core) <= _SMALL_CORE:
            break
    return rows, plan


@lru_cache(maxsize=4)
def _remembered_plan(source: bytes, target: bytes, states: int) -> Plan:
    return make_plan(np.frombuffer(source, np.int32), np.frombuffer(target, np.int32), states)


def _factorise(model: Model, special: np.ndarray, rows: np.ndarray, plan: Plan) -> tuple:
    """Carry out the plan for one special event, in NumPy unless the numbers are traced."""
    states, graph = len(model.initial), plan.merge.graph
    all_moves, exits = model.moves(special), model.exits()
    weight, loops = _merged(
        all_moves.map(lambda p: (p * model.silence[model.event])[rows]), plan.merge, states
    )
    stay = Paths(np.ones(states), np.zeros(states))  # Any number of turns of a state's own loop.
    inward, outward = [], []
    for step in plan.rounds:
        out = exits + group_sums(weight.total, graph.source, states)
        closed = step.states & (out < NEVER)
        exits, out = exits + closed, (out + closed) * step.states + ~step.states
        own = loops * step.states
        stay = stay.then(Paths(1 / (out + own), own / (out + own) / out))
        onward = _pick(stay, graph.source).then(weight)
        inward.append(Moves(*(end[step.leaving] for end in graph), _pick(onward, step.leaving)))
        outward.append(Moves(*(end[step.entering] for end in graph), _pick(weight, step.entering)))
        lost = outward[-1].weight.total * (exits / out)[outward[-1].target]
        exits = exits + group_sums(lost, outward[-1].source, states)
        fill = _pick(weight, step.first).then(_pick(onward, step.second))
        joined = Paths(*map(_join, zip(_pick(weight, step.kept), fill, strict=True)))
        weight, more = _merged(joined, step.merge, states)
        graph, loops = step.merge.graph, loops + more
    outward = [m._replace(weight=_pick(stay, m.source).then(m.weight)) for m in outward[::-1]]
    ends = (np.searchsorted(plan.core, end) for end in graph)
    through = _solve_core(Moves(*ends, weight), loops[plan.core], exits[plan.core])
    return _blocks(inward), through, _blocks(outward), _pick(stay, model.source).then(all_moves)


def _merged(weight: Paths, merge: Merge, states: int) -> tuple[Paths, Any]:
    """Add up parallel moves. Of the loops only the faulty weight matters, given for each state."""
    size = len(merge.graph.source)
    loop = np.flatnonzero(merge.place == size)
    sums = weight.map(lambda w: group_sums(w, merge.place, size + 1)[:size])
    return sums, group_sums(weight.faulty[loop], merge.source[loop], states)


@jax.jit
def _solve_core(moves: Moves, loops: jax.Array, exits: jax.Array) -> Paths:
    empty = jnp.zeros((len(exits),) * 2)
    normal, faulty = moves.weight.map(empty.at[moves.source, moves.target].set)
    return silent_paths(Paths(normal, faulty + jnp.diag(loops)), exits).map(jnp.transpose)


def _blocks(rounds: list[Moves]) -> Moves:
    """Cut each round's moves into blocks, filled up with moves of weight 0."""

    def cut(*arrays: Any) -> Any:
        filled = [part for a in arrays for part in (a, np.zeros(-len(a) % BLOCK, a.dtype))]
        return _join(filled).reshape(-1, BLOCK)

    none = Moves(np.zeros(0, np.int32), np.zeros(0, np.int32), Paths(np.zeros(0), np.zeros(0)))
    return jax.tree.map(cut, none, *rounds)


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
