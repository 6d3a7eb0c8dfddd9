"""Past operators, alone and nested with future ones, against their definitions."""

import operator
import random
from itertools import product

import jax
import numpy as np
import pytest

import jaxfd as fd
from tests.logic import reference

pytestmark = [
    pytest.mark.spot,
    pytest.mark.filterwarnings("ignore:this requirement can never"),
    pytest.mark.usefixtures("spot_in_process"),
]
LENGTH = 7
WORDS = np.array(list(product(range(4), repeat=LENGTH))).T  # (steps, words)
A, B = WORDS // 2 == 1, WORDS % 2 == 1
PAST = ["Y", "O", "H", "S", "rise", "fall", "count"]
COMPARE = {"<": operator.lt, "<=": operator.le, "==": operator.eq, "!=": operator.ne}


def some(cases):
    return np.any([np.zeros(WORDS.shape[1], bool), *cases], axis=0)


def random_formula(rng, depth, op=None):
    """Text, its truth (steps, words), and the last steps for which the words are too short."""
    if depth == 0:
        return rng.choice([("a", A, 0), ("b", B, 0), ("!a", ~A, 0), ("a & b", A & B, 0)])
    op = op or rng.choice([*PAST, *reference.BOOLEAN, "X", "F", "G", "U"])
    (first, p, ahead), (second, q, more) = (random_formula(rng, depth - 1) for _ in range(2))
    if op in reference.BOOLEAN:
        return f"({first}) {op} ({second})", reference.BOOLEAN[op](p, q), max(ahead, more)
    future, ahead = op not in PAST, max(ahead, more) if op in "SU" else ahead
    high = rng.choice([1, 1, 2] if future else [0, 1, 2, 3, LENGTH])
    low, symbol = rng.randint(0, min(high, 2)), rng.choice(list(COMPARE))
    bounds = f"[{low}..{high}]" if high < LENGTH else f"[{low}..]" if low else ""

    def at(t):
        back = [t - k for k in range(low, high + 1) if k <= t]
        on = range(t + low, min(t + high + 1, LENGTH))
        before = p[t - 1] if t else some([])
        return {
            "Y": lambda: p[t - low] if low <= t else some([]),
            "O": lambda: some(p[s] for s in back),
            "H": lambda: ~some(~p[s] for s in back),
            "S": lambda: some(q[s] & p[s + 1 : t + 1].all(axis=0) for s in back),
            "rise": lambda: p[t] & ~before,
            "fall": lambda: ~p[t] & before,
            "count": lambda: COMPARE[symbol](p[: t + 1].sum(axis=0), low),
            "X": lambda: p[min(t + high, LENGTH - 1)],
            "F": lambda: some(p[s] for s in on),
            "G": lambda: ~some(~p[s] for s in on),
            "U": lambda: some(q[s] & p[t:s].all(axis=0) for s in on),
        }[op]()

    text = {
        **dict.fromkeys("OHFG", f"{op}{bounds}({first})"),
        **dict.fromkeys("SU", f"({first}) {op}{bounds} ({second})"),
        **dict.fromkeys(["rise", "fall"], f"{op}({first})"),
        "Y": f"Y[{low}]({first})",
        "X": f"X[{high}]({first})",
        "count": f"count({first}) {symbol} {low}",
    }[op]
    return text, np.array([at(t) for t in range(LENGTH)]), ahead + high * future


def hopeless(fine):
    """For each step and word, whether no word with the same prefix is fine."""
    prefixes = [fine.reshape(4 ** (t + 1), -1).any(axis=1) for t in range(LENGTH)]
    return ~np.array([np.repeat(p, len(fine) // len(p)) for p in prefixes])


def follow(monitor):
    """Its location at each step of each word."""
    truth = [[{"a": i // 2, "b": i % 2}[str(p)] for p in monitor.predicates] for i in range(4)]
    letters, path = np.asarray(monitor.letter_of(truth))[WORDS], [0]
    for letter in letters:
        path.append(monitor.table[path[-1], letter])
    return np.array(path[1:])


def check_random_formulas(seed, op, depths):
    rng, sizes = random.Random(seed), set()
    for depth in depths:
        text, holds, ahead = random_formula(rng, depth, op)
        if ahead >= LENGTH:
            continue
        last = LENGTH - 1 - ahead
        first = rng.randint(0, last)
        for formula, fine in [
            (f"X[{last}]({text})", holds[last]),
            (f"G[{first}..{last}] !({text})", ~holds[first : last + 1].any(axis=0)),
        ]:
            monitor = fd.ltl(formula)
            assert ((follow(monitor) == monitor.fault) == hopeless(fine)).all(), formula
            assert reference.is_minimal(monitor) or not fine.any(), formula
            sizes.add(len(monitor.locations))
    assert len(sizes) > 2


@pytest.mark.parametrize("op", [*PAST, "U", "G", "<->"])
def test_random_formulas_agree_with_the_definition(op):
    check_random_formulas(op, op, [1, 1, 1, 1, 2, 2, 2, 2])


@pytest.mark.slow
@pytest.mark.thorough
def test_many_deeper_formulas_agree_with_the_definition():
    check_random_formulas(0, None, [2, 2, 2, 3] * 100)


def test_the_past_in_assumptions():
    rng, seen = random.Random(2), set()
    for _ in range(12):
        (text, f, ahead), (assume, g, more) = (random_formula(rng, d) for d in (2, 1))
        last = LENGTH - 1 - max(ahead, more)
        f, g = f[2 : last + 1].all(axis=0), g[2 : last + 1].all(axis=0)
        if g.any():
            monitor = fd.ltl(f"G[2..{last}]({text})", assume=f"G[2..{last}]({assume})")
            ended, path = hopeless(f & g), follow(monitor)
            excused = hopeless(g)[ended.argmax(axis=0), np.arange(len(f))]
            assert ((path == monitor.fault) == (ended & ~excused)).all(), (text, assume)
            assert ((path == monitor.assumption_broken) == (ended & excused)).all()
            seen.update(monitor.locations[i] for i in np.unique(path))
    assert {"fault", "assumption_broken"} <= seen


@pytest.mark.parametrize(
    ("past", "future", "assume"),
    [
        ("G(a -> Y b)", "!a & G(X a -> b)", None),
        ("G(a -> O b)", "!a W b", None),
        ("G(a -> H b)", "G(!b -> G !a)", None),
        ("G(rise(a) -> G[0..2] b)", "(a -> G[0..2] b) & G(!a & X a -> G[1..3] b)", None),
        ("G(fall(a) -> b)", "G(a & X !a -> X b)", None),
        ("G(count(a) <= 1.5) & G b", "G(a -> X G !a) & G b", None),
        ("G(2 > count(a) > -7) & G b", "G(a -> X G !a) & G b", None),
        ("G(a -> X a) & G(count(a) < 50 | b & !b)", "G(!a | b & !b)", None),
        ("G H(a -> F[0..2] b)", "G(a -> F[0..2] b)", None),
        ("G(a -> Y G b)", "!a & G(X a -> G b)", None),
        ("G(O(a & G b) -> b) & G(Y !(b U a) | !Y true)", "G !a", None),
        ("G(a -> F Y b)", "G(X a -> F b) & (a -> F b)", "G(!b -> X !b)"),
        ("G(a -> O F b)", "G(a -> O b)", "G(Y !b -> !b)"),
    ],
)
def test_unbounded_formulas_equal_their_forms_in_the_future(past, future, assume):
    first, second = (fd.ltl(text, assume=assume) for text in (past, future))
    assert len(first.locations) == len(second.locations)
    assert ((follow(first) == first.fault) == (follow(second) == second.fault)).all()


@pytest.mark.parametrize(
    ("text", "suggested"),
    [("G(rise(a) -> F b)", r"G\(rise\(a\) -> F\[0..10\] b\)"), ("G(a -> Y F b)", r"Y\(F\[0..10\]")],
)
def test_the_past_hides_no_eventuality(text, suggested):
    with pytest.raises(ValueError, match=f"no finite evidence.*{suggested}"):
        fd.ltl(text)


def test_an_assumption_makes_a_long_memory_small(monkeypatch):
    monkeypatch.setattr("jaxfd.logic.limits.MAX_BREADTH", 100)
    with pytest.raises(ValueError, match=r"too large.*assume="):
        fd.ltl("G(b -> Y[40] a)")
    assert len(fd.ltl("G(b -> Y[40] a)", assume="G(a -> G[1..40] !a)").locations) == 43


def test_the_limit_of_a_count_is_a_bound():
    monitor = fd.ltl("G(count(x > high) <= n)", n=2, high=1)
    assert (monitor.span, len(monitor.with_constants(n=5).locations)) == (2, 7)
    assert len(jax.tree.leaves(monitor)) == 1
    with pytest.raises(ValueError, match="'y' stands in a bound or is compared with a count"):
        fd.ltl("G(count(a) < y)")
    with pytest.raises(ValueError, match="limit of 100,000"):
        fd.ltl("G(count(a) < 1e6)")
    with pytest.raises(ValueError, match="too many past operators"):
        fd.ltl("G(" + "Y " * 20 + "a)")
