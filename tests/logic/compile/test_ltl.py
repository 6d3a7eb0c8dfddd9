import random
import re

import numpy as np
import pytest

import jaxfd as fd
from jaxfd.logic import limits
from jaxfd.logic.compile import prefixes, translate
from tests.logic import reference

pytestmark = [
    pytest.mark.spot,
    pytest.mark.filterwarnings("ignore:this requirement can never"),
    pytest.mark.usefixtures("spot_in_process"),
]
LENGTH = 4  # of the words on which monitors are compared with the definition


def uncached(monkeypatch):
    monkeypatch.setattr(translate, "_solve", translate._solve.__wrapped__)
    monkeypatch.setattr(prefixes, "_draft", prefixes._draft.__wrapped__)


def path(monitor, **signals):
    return [monitor.locations[i] for i in reference.run(monitor, signals)]


@pytest.mark.parametrize("engine", ["spot", "timers"])
def test_random_formulas_agree_with_the_definition(engine, monkeypatch):
    monkeypatch.setattr(prefixes, "LONG", 0 if engine == "timers" else 99)
    uncached(monkeypatch)
    rng = random.Random(engine)
    sizes = set()
    for number in range(16):
        text, holds = reference.random_formula(rng, horizon=3, depth=2 + number % 2)
        always = number % 3 > 0
        monitor = fd.ltl(f"G({text})" if always else text)
        locations = reference.follow(monitor, LENGTH)
        assert (
            (locations == monitor.fault) == reference.hopeless(holds, 3, LENGTH, always)
        ).all(), text
        assert reference.is_minimal(monitor) or (monitor.table[0] == monitor.fault).all(), text
        sizes.add(len(monitor.locations))
    assert len(sizes) > 4


@pytest.mark.parametrize(
    "text",
    [
        "G(a -> (b W c)) & (c B[1..3] a)",
        "G(a -> X !(b U c)) | G[2..] c",
        "G(!F(a & X b) | (a R[1..] c))",
    ],
)
def test_timers_and_spot_agree_on_unbounded_operators(text, monkeypatch):
    expected = fd.ltl(text).fingerprint
    monkeypatch.setattr(prefixes, "LONG", 0)
    uncached(monkeypatch)
    assert fd.ltl(text).fingerprint == expected


def test_conjuncts_one_at_a_time_equal_them_all_at_once(monkeypatch):
    uncached(monkeypatch)
    cases = [
        ("G(a -> X[2] b) & G(c -> F[0..1] !b) & G(b -> X c)", None),
        ("G(a -> X b) & G(a -> X !b) & (c W b)", "G(c -> X !c) & G(b -> X[2] c)"),
        ("G(a -> F[0..20] b) & G(b -> G[1..3] !b) & X !a", "G(a -> X a)"),
    ]
    apart = [fd.ltl(text, assume=assume).fingerprint for text, assume in cases]
    monkeypatch.setattr(prefixes, "conjuncts", lambda formula: [formula])
    assert [fd.ltl(text, assume=assume).fingerprint for text, assume in cases] == apart


def test_many_ordinary_conjuncts_compile():
    nexts = fd.ltl(" & ".join(f"G(a{i} -> X b{i})" for i in range(7)))
    assert len(nexts.locations) == 2**7 + 1
    parts = (f"G(0 < x{i} < 9) & G(x{i} > 3 -> F[0..2] ok{i})" for i in range(6))
    dozen = fd.ltl(" & ".join(parts))
    assert len(dozen.locations) == 3**6 + 1
    calm = {f"{name}{i}": [1] * 4 for name in ("x", "ok") for i in range(6)}
    late = calm | {"x4": [1, 5, 1, 1], "ok4": [0] * 4}
    assert path(dozen, **calm) == ["l0"] * 4
    assert path(dozen, **late).index("fault") == 3


def test_before_is_the_papers():
    monitor = fd.ltl("purge B ignite")
    assert path(monitor, purge=[0, 1, 0], ignite=[0, 0, 1]) == ["l0", "l1", "l1"]
    assert path(monitor, purge=[0, 1, 0], ignite=[0, 1, 0]) == ["l0", "fault", "fault"]


@pytest.mark.parametrize(
    ("impossible", "constants"),
    [
        ("X(temp > 90 & temp < 70)", {}),
        ("X[3](temp == 1 & temp == 2)", {}),
        ("X(temp > high & temp < high - 2)", {"high": 5}),
        ("F[0..20](temp > high & low > temp)", {"low": 1, "high": 2}),
        ("X(temp >= 5 & temp <= 5 & temp != 5)", {}),
        ("X(temp > goal + 1 & 2 * goal > 2 * temp)", {}),
        ("(X X abs(temp) > 3 & X G[0..2] abs(temp) < 3)", {}),
        ("X(low > high)", {"low": 1, "high": 2}),
    ],
)
def test_what_cannot_hold_is_no_way_out(impossible, constants):
    monitor = fd.ltl(f"G(a -> {impossible})", **constants)
    assert monitor.edges()[:2] == [("l0", "!a", "l0"), ("l0", "a", "fault")]


def test_a_point_between_closed_limits_is_a_way_out():
    monitor = fd.ltl("G(a -> X(x >= 5 & x <= 5))")
    assert path(monitor, a=[1, 0, 1, 0], x=[0, 5, 0, 4]) == ["l1", "l0", "l1", "fault"]


@pytest.mark.parametrize("text", ["G(x < 16 -> F[0..n] x >= 16)", "G(a -> F[0..n] x >= 16)"])
def test_a_long_deadline_falls_on_the_right_step(text):
    monitor = fd.ltl(text, n=1000)
    assert len(monitor.locations) == 1002
    faults = reference.run(monitor, {"x": np.zeros(1100), "a": True}) == monitor.fault
    assert faults.argmax() == 1000


PATTERNS = {
    "G[0..300] a -> F[300..330] b": lambda a, b: a.G(0, 300) >> b.F(300, 330),
    "G[0..40] a -> G[40..90] b": lambda a, b: a.G(0, 40) >> b.G(40, 90),
    "G[0..20] a <-> X[20] b": lambda a, b: (
        (a.G(0, 20) >> b.G(20, 20)) & (b.G(20, 20) >> a.G(0, 20))
    ),
    "!a & X a -> G[1..200] a": lambda a, b: (~a & a.G(1, 1)) >> a.G(1, 200),
    "a -> G[12..400] b": lambda a, b: a >> b.G(12, 400),
    "a -> F[0..100] G[0..3] b": lambda a, b: a >> b.G(0, 3).F(0, 100),
    "a -> G[0..100] F[0..10] b": lambda a, b: a >> b.F(0, 10).G(0, 100),
    "F[0..100] a -> F[0..200] b": lambda a, b: a.F(0, 100) >> b.F(0, 200),
}


@pytest.mark.parametrize("text", PATTERNS)
def test_debounce_hold_and_settling_fault_on_the_right_step(text):
    rng = np.random.default_rng(0)
    flips = rng.random((2, 120, 700)) < 10 ** rng.uniform(-3.5, -0.5, (2, 120, 1))
    a, b = (flips.cumsum(axis=-1) + rng.integers(2, size=(2, 120, 1))) % 2 == 1
    expected = PATTERNS[text](*map(reference.Verdicts.of, (a, b))).false.min(axis=1)
    monitor = fd.ltl(f"G({text})")
    faults = reference.run(monitor, {"a": a, "b": b}) == monitor.fault
    np.testing.assert_array_equal(faults, np.arange(700) >= expected[:, None])
    assert len(set(expected)) > 5


def test_an_assumption_that_triggers_keep_apart_makes_a_long_delay_small(monkeypatch):
    monkeypatch.setattr(limits, "MAX_BREADTH", 100)
    with pytest.raises(ValueError, match=r"too large.*assume="):
        fd.ltl("G(a -> X[40] b)")
    monitor = fd.ltl("G(a -> X[40] b)", assume="G(a -> G[1..40] !a)")
    assert path(monitor, a=np.arange(50) == 3, b=np.arange(50) != 43).index("fault") == 43
    assert len(monitor.locations) == 43


def test_many_predicates():
    monitor = fd.ltl(" & ".join(f"G(0 < x[{i}] < 1)" for i in range(20)))
    x = np.full((2, 20), 0.5)
    x[1, 13] = 1
    assert monitor.table.shape == (2, 2)
    assert path(monitor, x=x) == ["l0", "fault"]
    assert fd.ltl(" & ".join(f"G(a{i} -> X b{i})" for i in range(5))).table.shape == (33, 1024)


def test_exclusive_events():
    assert fd.ltl("G(a -> X(b & c))", exclusive=True).edges()[1] == ("l0", "a", "fault")
    ring = fd.ltl(
        " & ".join(f"G(s.e{i} -> X s.e{(i + 1) % 40})" for i in range(40)), exclusive=True
    )
    assert ring.table.shape == (42, 41)
    signals = {f"s.e{i}": np.equal([38, 39, 0, 2], i) for i in range(40)}
    assert path(ring, **signals).index("fault") == 3


@pytest.mark.parametrize(
    ("text", "suggested"),
    [
        ("G(a -> F b)", "G(a -> F[0..10] b)"),
        ("a U b", "a U[0..10] b"),
        ("!G a & G c", "!G[0..10] a & G c"),
        ("GF(r < 0)", "G F[0..10] r < 0"),
        ("(a B b) -> X c", "a B[0..10] b -> X c"),
    ],
)
def test_no_finite_evidence_is_refused_with_a_form_that_compiles(text, suggested):
    with pytest.raises(ValueError, match=f"no finite evidence.*forever.*'{re.escape(suggested)}'"):
        fd.ltl(text)
    assert len(fd.ltl(suggested).locations) > 2


def test_an_eventuality_that_is_safe_after_all_is_accepted():
    assert fd.ltl("G(x > 2) & F(x > 1)").edges()[:2] == [
        ("l0", "x > 2", "l0"),
        ("l0", "x <= 2", "fault"),
    ]


def test_example_1_gives_fig_1c():
    with pytest.raises(ValueError, match=r"forever \[r >= 0\]"):
        fd.ltl("G F (r < 0)")
    assert fd.ltl("G F (r < 0)", assume="G(r >= 0 -> X r >= 0)").edges() == [
        ("l0", "r < 0", "l0"),
        ("l0", "r >= 0", "fault"),
        ("fault", "true", "fault"),
        ("assumption_broken", "true", "assumption_broken"),
    ]


def test_assumptions_agree_with_the_definition():
    rng = random.Random(1)
    seen = set()
    for _ in range(12):
        (text, f), (assume, g) = (reference.random_formula(rng, 2, depth=2) for _ in range(2))
        broken = reference.hopeless(g, 2, LENGTH, True)
        if broken[:, 0].all():
            continue
        ended = reference.hopeless(lambda *at, f=f, g=g: f(*at) & g(*at), 2, LENGTH, True)
        broken_first = broken[np.arange(len(ended)), ended.argmax(axis=1)][:, None]
        monitor = fd.ltl(f"G({text})", assume=f"G({assume})")
        locations = reference.follow(monitor, LENGTH)
        assert ((locations == monitor.assumption_broken) == (ended & broken_first)).all()
        assert ((locations == monitor.fault) == (ended & ~broken_first)).all()
        assert reference.is_minimal(monitor)
        seen.update(monitor.locations[i] for i in np.unique(locations))
    assert {"fault", "assumption_broken", "l2"} <= seen


@pytest.mark.parametrize(
    ("formula", "assume", "message"),
    [
        ("G a", "G F b", "the assumption can be violated.*G F\\[0..10\\] b"),
        ("G a", "G(x > 1 & x < 0)", "can never hold"),
        ("G(a -> F b)", "G(a -> X !a)", "the formula can be violated.*forever"),
    ],
)
def test_unusable_assumptions(formula, assume, message):
    with pytest.raises(ValueError, match=message):
        fd.ltl(formula, assume=assume)


def test_trivial_requirements_work_and_warn():
    with pytest.warns(UserWarning, match="never be violated"):
        assert path(fd.ltl("G(x > 1 | x <= 1)"), x=[0, 2]) == ["l0", "l0"]
    with pytest.warns(UserWarning, match="never be met"):
        assert path(fd.ltl("X false"), x=[0, 2]) == ["fault", "fault"]
