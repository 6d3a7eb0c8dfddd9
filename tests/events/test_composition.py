from collections import defaultdict
from itertools import product

import jax
import numpy as np
import pytest

import jaxfd as fd
from jaxfd.events import composition
from tests.events.plants import component, line

COIN = fd.Automaton([("up", "h", "up", 0.5), ("up", "t", "up", 0.5)])


def moves_by_definition(plants, weights, states):
    leaving = [
        [row[1:] for row in p.transitions if row[0] == s]
        for p, s in zip(plants, states, strict=True)
    ]
    moves = defaultdict(float)
    for i, weight in enumerate(weights):
        for event, target, p in leaving[i]:
            options = [[(state, 1)] for state in states]
            for j, plant in enumerate(plants):
                if event in plant.events:
                    same = [(t, q) for e, t, q in leaving[j] if e == event]
                    options[j] = [(t, q / sum(q for _, q in same)) for t, q in same]
            options[i] = [(target, weight * p)]
            for choice in product(*options):
                moves[event, "|".join(t for t, _ in choice)] += np.prod([q for _, q in choice])
    return {move: p / sum(moves.values()) for move, p in moves.items()}


@pytest.mark.parametrize("seed", range(10))
def test_composition_follows_its_definition(seed):
    random = np.random.default_rng(seed)
    plants, weights = [component(random, name) for name in "abc"], random.uniform(1, 3, 3)
    moves = defaultdict(lambda: defaultdict(float))
    for source, event, target, p in fd.compose(*plants, weights=weights).transitions:
        moves[source][event, target] += p
    for state, found in moves.items():
        assert found == pytest.approx(moves_by_definition(plants, weights, state.split("|")))


def test_the_facility_remembers_its_lines_through_nesting():
    facility = fd.compose(line("a"), line("b"))
    assert (len(facility.states), facility.components) == (9605, (line("a"), line("b")))
    nested = fd.compose(facility, COIN, weights=[3, 1])
    assert nested.weights == pytest.approx([0.375, 0.375, 0.25])


def test_composed_names_never_collide():
    names = ["a", "a|", "|a", "a\\", "\\|", "|"]
    rings = [fd.Automaton(zip(names, e * 6, np.roll(names, 1), [1] * 6, strict=True)) for e in "xy"]
    assert len(set(fd.compose(*rings).states)) == 36


def test_a_deadlock_names_its_state():
    one = fd.Automaton([("p", "a", "q", 1), ("q", "b", "p", 1)])
    other = fd.Automaton([("r", "b", "s", 1), ("s", "a", "r", 1)])
    with pytest.raises(fd.AutomatonError, match=r"deadlock in state 'p\|r'"):
        fd.compose(one, other)
    with pytest.raises(ValueError, match="weight above 0"):
        fd.compose(one, COIN, weights=[1, 0])


def test_too_many_states_are_refused(monkeypatch):
    def ring(size, event):
        return fd.Automaton([(i, event, (i + 1) % size, 1) for i in range(size)])

    with pytest.raises(ValueError, match="limit of 1,000,000 states"):
        fd.compose(*(ring(2, f"e{i}") for i in range(40)))
    monkeypatch.setattr(composition, "MAX_STATES", 100)
    with pytest.raises(ValueError, match="limit"):
        fd.compose(ring(11, "tick"), ring(13, "tick"))
    monkeypatch.setattr(composition, "MAX_DEPTH", 20)
    with pytest.raises(ValueError, match="furthest state"):
        fd.compose(ring(5, "tick"), ring(7, "tick"))


def test_composition_is_differentiable():
    other = fd.Automaton([("s", "x", "s", 1)])

    def first(p):
        return fd.compose(COIN.with_probabilities([p, 1 - p]), other).probability[0]

    assert jax.jit(jax.grad(first))(0.3) == pytest.approx(0.5)
