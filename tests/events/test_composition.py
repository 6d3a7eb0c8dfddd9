from collections import defaultdict
from itertools import product

import jax
import numpy as np
import pytest

import jaxfd as fd
from jaxfd.events import composition
from tests.events.plants import line, paths

COIN = fd.Automaton([("up", "h", "up", 0.5), ("up", "t", "up", 0.5)])


def component(random, name):
    rows = []
    for state in range(3):
        events = [name, *random.choice([name, "u", "v", "w"], 3)]
        shares = random.dirichlet(np.ones(4))
        rows += zip([state] * 4, events, random.integers(3, size=4), shares, strict=True)
    return fd.Automaton(rows)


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


def follow(plant, events):
    """The events of a deterministic plant's run, with its special events put in."""
    table = {(source, event): target for source, event, target, _ in plant.transitions}
    state, seen = plant.states[0], ""
    for event in events:
        state, seen = table[state, event], seen + event
        while special := next((f for f in "FG" if (state, f) in table), None):
            state, seen = table[state, special], seen + special
    return seen


DIE = fd.Automaton([("s", event, "s", 0.25) for event in "abcx"])


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        (fd.Pattern("a"), "xaFaFb"),
        (fd.Pattern("a", {"b", "c"}), "baxacFbabF"),
        (fd.Pattern("a", "b", unless="x"), "axbacbF"),
        (fd.Pattern("a", "a", "b", unless=["a", "b", "c"]), "abaacbaaabF"),
        (fd.Pattern("a", "b", unless="x").at_least(2).then("c"), "abcxabxabcFabc"),
        (fd.Pattern("a").then(fd.Pattern("b", "c", unless="x")), "abxcbcF"),
    ],
)
def test_a_pattern_fires_where_it_is_complete(pattern, expected):
    assert follow(fd.attach(DIE, pattern, "F"), expected.replace("F", "")) == expected


def test_a_monitor_restarts_and_ignores_other_special_events():
    edges = [("free", "a", "due"), ("free", "!a", "free"), ("due", "b", "free")]
    plant = fd.attach(DIE, fd.Pattern("a"), "G")
    plant = fd.attach(plant, fd.Monitor(edges, exclusive=True), "F")
    assert follow(plant, "abaxaab") == "aGbaGxFaGaFGb"
    assert (
        follow(fd.attach(fd.attach(DIE, fd.Pattern("a"), "G"), fd.Pattern("G", "G"), "F"), "aa")
        == "aGaGF"
    )


@pytest.mark.spot
def test_a_formula_attaches_like_a_pattern():
    assert follow(fd.attach(DIE, fd.ltl("G(a -> X b)"), "F"), "abaxaab") == "abaxFaaFb"
    with pytest.raises(ValueError, match="assumption"):
        fd.attach(DIE, fd.ltl("G !a", assume="G !b"), "F")


@pytest.mark.parametrize("seed", range(4))
def test_a_pattern_changes_nothing_before_or_after_composition(seed):
    random = np.random.default_rng(seed)
    one, other = component(random, "a"), component(random, "b")
    plain, pattern = fd.compose(one, other), fd.Pattern("a", set(one.events))
    after = fd.attach(plain, pattern, "F")
    across = fd.attach(plain, fd.Pattern("a", "b"), "F")
    assert (len(after.components), len(across.components)) == (2, 1)
    for plant in fd.compose(fd.attach(one, pattern, "F"), other), after, across:
        assert paths(plant, 4, hidden="F") == pytest.approx(paths(plain, 4))


NEXT_A, NEXT_B = ({f"{s}.{x}" for x in ("low", "normal", "high")} for s in ("s12", "s31"))
A1 = (
    fd.Pattern({"s12.normal", "s12.high"}, "s15.low", "s16.high", "s25.abnormal", unless=NEXT_A)
    .at_least(3)
    .then("s41.no_transfer", "s42.high", unless=NEXT_A)
)
A2 = (
    fd.Pattern("s31.low", {"s33.low", "s33.normal"}, "s34.high", unless=NEXT_B)
    .at_least(3)
    .then("s51.high")
)


@pytest.mark.parametrize(("letter", "pattern", "special"), [("a", A1, "f1"), ("b", A2, "f2")])
def test_the_papers_patterns_fire_exactly_with_the_facilitys_events(letter, pattern, special):
    plant = fd.attach(line(letter), pattern, "again")
    rows = plant.transitions
    before = {target for _, event, target, _ in rows if event == "again"}
    assert before and before == {source for source, event, _, _ in rows if event == special}
    assert all(event == "again" for _, event, target, _ in rows if target in before)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: fd.Pattern(), "one or more steps"),
        (lambda: fd.Pattern("a").at_least(0), "whole number"),
        (lambda: fd.Pattern("a").at_least(10**12), "limit"),
        (lambda: fd.attach(DIE, fd.Pattern("a", "q"), "F"), "'q' is not an event"),
        (lambda: fd.attach(DIE, fd.Pattern("a"), "b"), "a name that the plant lacks"),
        (lambda: fd.attach(DIE, "G !a", "F"), "fd.ltl"),
    ],
)
def test_bad_patterns_are_named(build, message):
    with pytest.raises(ValueError, match=message):
        build()
