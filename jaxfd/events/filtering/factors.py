"""Multiplying by (I - E)⁻¹, any number of silent events, on a large sparse plant."""

from functools import lru_cache
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from jaxfd.core.arrays import is_traced, matmul, round_up
from jaxfd.events.automaton import group_sums
from jaxfd.events.filtering.elimination import Merge, Plan, make_plan
from jaxfd.events.filtering.model import Model
from jaxfd.events.filtering.silence import NEVER, Paths, silent_paths
from jaxfd.events.filtering.sweeps import Moves, Sweep, join, routed, sweep_of

MAX_CORE = 4000
"""The most states that are solved as one dense matrix."""

MAX_TERMS = 2000
"""The longest silence that is summed event by event, on a plant with a larger core."""

_SMALL_CORE = 1500


class Ends(NamedTuple):
    """Where the plant can be just before and just after each symbol, if that is worth listing.

    Attributes:
        before: (symbols, states).
        after: (symbols + 1, states). The last row is for the start.
    """

    before: np.ndarray | None = None
    after: np.ndarray | None = None


class Factors(NamedTuple):
    """(I - E)⁻¹ as blocks of moves into a core, a dense matrix on it, and blocks out of it."""

    inward: Sweep
    core: Any
    transposed: Paths
    outward: Sweep

    def wait(self, mass: jax.Array, last: Any, symbol: Any = None) -> jax.Array:
        """Multiply, but for the loops back to each eliminated state, which its moves carry.

        `mass` is a belief after the symbol `last`. Given the next `symbol`, the result is right
        only in the states from which that can be reported.
        """
        mass = self.inward.add(mass, case=last)
        inside = mass[self.core]
        becoming = (self.transposed.faulty * inside[:, 0]).sum(1)  # Faster in XLA than a dot.
        inside = matmul(self.transposed.normal, inside) + becoming[:, None]
        return self.outward.add(mass.at[self.core].set(inside), case=symbol)


class Series(NamedTuple):
    """I + E + E² + ..., for as many terms as `terms` is long."""

    silent: Sweep
    terms: Any

    def wait(self, mass: jax.Array, last: Any, symbol: Any = None) -> jax.Array:
        """Multiply by Horner's rule."""
        return lax.scan(lambda sums, _: (self.silent.add(mass, sums), None), mass, self.terms)[0]


def solve_silence(model: Model, special: np.ndarray, ends: Ends) -> tuple[Factors | Series, Paths]:
    """(I - E)⁻¹ for one special event, and the weight of each transition that may follow it."""
    rows, plan = _choose_plan(model)
    if len(plan.core) <= MAX_CORE:
        return _factorise(model, rows, plan, special, ends)
    moves = model.moves(special)
    weight = moves.map(lambda p: (p * model.silence[model.event])[rows])
    silent = Moves(model.source[rows], model.target[rows], weight)
    terms = _longest_silence(silent, len(model.initial))
    return Series(sweep_of([silent]), np.zeros(terms, bool)), moves


def _longest_silence(silent: Moves, states: int) -> int:
    """So many silent events in a row never happen, from any state."""
    chance, weight = np.ones(states), silent.weight.total
    for terms in range(0 if is_traced(weight) else MAX_TERMS):
        if chance.max() < NEVER:
            return round_up(terms, 8)
        chance = group_sums(weight * chance[silent.target], silent.source, states)
    raise ValueError(
        f"the plant's silent events tie more than {MAX_CORE:,} states together. That needs "
        f"untraced probabilities, and silences of under {MAX_TERMS:,} events. Add sensors, or "
        "count on the plant's components separately"
    )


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


def _factorise(
    model: Model, rows: np.ndarray, plan: Plan, special: np.ndarray, ends: Ends
) -> tuple[Factors, Paths]:
    """Carry out the plan, in NumPy unless the numbers are traced."""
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
        onward = stay.pick(graph.source).then(weight)
        inward.append(Moves(*graph, onward).pick(step.leaving))
        outward.append(Moves(*graph, weight).pick(step.entering))
        lost = outward[-1].weight.total * (exits / out)[outward[-1].target]
        exits = exits + group_sums(lost, outward[-1].source, states)
        fill = weight.pick(step.first).then(onward.pick(step.second))
        joined = Paths(*map(join, zip(weight.pick(step.kept), fill, strict=True)))
        weight, more = _merged(joined, step.merge, states)
        graph, loops = step.merge.graph, loops + more
    outward = [m._replace(weight=stay.pick(m.source).then(m.weight)) for m in outward[::-1]]
    source, target = np.searchsorted(plan.core, graph)
    through = _solve_core(Moves(source, target, weight), loops[plan.core], exits[plan.core])
    factors = Factors(
        routed(inward, ends.after), plan.core, through, routed(outward, ends.before, backward=True)
    )
    return factors, stay.pick(model.source).then(all_moves)


def _merged(weight: Paths, merge: Merge, states: int) -> tuple[Paths, Any]:
    """Add up parallel moves. Of the loops only the faulty weight matters, given for each state."""
    size = len(merge.graph.source)
    loop = np.flatnonzero(merge.place == size)
    sums = weight.map(lambda w: group_sums(w, merge.place, size + 1)[:size])
    return sums, group_sums(weight.faulty[loop], merge.source[loop], states)


def _solve_core(moves: Moves, loops: Any, exits: Any) -> Paths:
    size = len(exits)
    place = np.append(moves.source * size + moves.target, np.arange(size) * (size + 1))
    weight = Paths(*map(join, zip(moves.weight, (0 * loops, loops), strict=True)))
    dense = weight.map(lambda w: group_sums(w, place, size * size).reshape(size, size))
    return silent_paths(dense, exits).map(lambda matrix: matrix.T)
