"""Causes, spans, limits and monitors derived from others."""

import json
import random
import sys
from itertools import combinations
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxfd as fd
from jaxfd.logic import limits
from jaxfd.logic.formats.storage import checksum
from tests.logic import reference

ROOM = "G(70 < temp < 90 & (heater == 1 -> F[0..2] temp > 80))"
VERSION_1 = Path(__file__).parents[1] / "released" / "0219c13" / "monitor.json"
TWICE = [("ok", "temp <= 90", "ok"), ("ok", "temp > 90", "hot"), ("hot", "temp <= 90", "ok")]
LENGTH = 4


def with_spot(test):
    return pytest.mark.spot(pytest.mark.usefixtures("spot_in_process")(test))


def blamed(monitor, **signals):
    """The causes of the first fault on one trace."""
    blame = monitor.blame()
    location = 0
    for letter in np.asarray(blame.monitor.letter({k: np.array(v) for k, v in signals.items()})):
        if (row := blame.outcome[location, letter]) >= 0:
            return [blame.causes[i] for i in np.flatnonzero(blame.broken[row])]
        location = blame.monitor.table[location, letter]


@with_spot
@pytest.mark.parametrize(
    ("text", "causes"),
    [
        (ROOM, ["70 < temp < 90", "heater == 1 -> F[0..2] temp > 80"]),
        ("G(a) & G(b)", ["a", "b"]),
        (" always ((x<1)) ", ["x<1"]),
        ("G((a) | (b)) and (c W d & G(e & (f)))", ["(a) | (b)", "c W d", "e", "f"]),
        ("G[0..3](a & b) & !F c", ["G[0..3](a & b)", "!F c"]),
        ("a & G(b & a)", ["a", "b"]),
        ("G(rise(a) -> b) & G(count(b) < 3)", ["rise(a) -> b", "count(b) < 3"]),
    ],
)
def test_conjuncts_are_named_as_written(text, causes):
    assert list(fd.ltl(text).blame().causes) == causes


def expected_causes(conjuncts, assumed):
    """For each word and step, the members of the least sets of conjuncts that cannot hold."""

    def hopeless(members):
        def holds(*at):
            return np.all([f(*at) for f in [*assumed, *(conjuncts[i] for i in members)]], axis=0)

        return reference.hopeless(holds, 2, LENGTH, True)

    n = len(conjuncts)
    stuck = {s: hopeless(s) for size in range(1, n + 1) for s in combinations(range(n), size)}
    alone = np.stack([stuck[i,] for i in range(n)], axis=-1)
    together = np.zeros_like(alone)
    for members in (s for s in stuck if len(s) > 1):
        smaller = np.any([stuck[s] for s in combinations(members, len(members) - 1)], axis=0)
        together[..., members] |= (stuck[members] & ~smaller)[..., None]
    return np.where(alone.any(axis=-1, keepdims=True), alone, together), ~alone.any(axis=-1)


@with_spot
@pytest.mark.filterwarnings("ignore:this requirement can never")
def test_causes_agree_with_the_definition():
    rng, conflicts, pairs = random.Random(0), 0, 0
    a, x = np.transpose(reference.LETTERS)
    words = np.indices([len(a)] * LENGTH).reshape(LENGTH, -1).T
    for number in range(14):
        parts = []
        for i in range(3):
            (trigger, f), (response, g) = (reference.random_formula(rng, 2, d) for d in (0, 1))
            text = f"{trigger} -> ({response}) | {i} < 0"
            parts.append((text, lambda *at, f=f, g=g: ~f(*at) | g(*at)))
        assumed = [lambda a, x, t: ~(a[:, t] & a[:, t + 1])] * (number % 2)
        formula = f"G({' & '.join(f'({text})' for text, _ in parts)})"
        monitor = fd.ltl(formula, assume="G(a -> X !a)" if assumed else None)
        causes, finer, broken, outcome, _ = monitor.blame()
        assert causes == tuple(text for text, _ in parts)
        assert finer.predicates == monitor.predicates
        path = reference.follow(finer, LENGTH)
        ends = [
            (steps - each.fault).clip(-1)
            for each, steps in ((finer, path), (monitor, reference.follow(monitor, LENGTH)))
        ]
        np.testing.assert_array_equal(*ends)
        kinds = (np.arange(len(outcome)) - finer.fault).clip(-1)

        before = np.pad(path, [(0, 0), (1, 0)])[:, :-1]
        rows = outcome[before, np.asarray(finer.letter({"a": a, "x": x}))[words]]
        entering = (path == finer.fault) & (before != finer.fault)
        expected, joint = expected_causes([f for _, f in parts], assumed)
        assert ((rows >= 0) == entering).all()
        assert (broken[rows[entering]] == expected[entering]).all(), formula
        conflicts += joint[entering].any()
        pairs += (broken.sum(axis=1) > 1).any()

        apart = (outcome[:, None] != outcome).any(axis=-1) | (kinds[:, None] != kinds)
        for _ in kinds:
            apart |= apart[finer.table[:, None], finer.table].any(axis=-1)
        assert (apart | np.eye(len(apart), dtype=bool)).all()
        assert len(np.unique(np.r_[finer.table, outcome], axis=1).T) == outcome.shape[1]
        assert len(np.unique(broken, axis=0)) == len(broken) == outcome.max() + 1
    assert conflicts > 1 and pairs > 1


@with_spot
def test_conjuncts_that_rule_each_other_out_are_blamed_together():
    parts = ["a -> X b", "c -> X d", "a -> X !b", "a -> X(!b & d)", "x < 1"]
    monitor = fd.ltl(" & ".join(f"G({part})" for part in parts))
    calm = dict.fromkeys("abcdx", (0, 0))
    assert blamed(monitor, **calm | {"a": (0, 1)}) == [parts[0], parts[2], parts[3]]
    assert blamed(monitor, **calm | {"a": (0, 1), "x": (0, 1)}) == ["x < 1"]


@with_spot
def test_locations_that_differ_only_in_their_causes_are_kept_apart():
    monitor = fd.ltl("G(a -> X c) & G(b -> X c)")
    assert (len(monitor.locations), len(monitor.blame().monitor.locations)) == (3, 5)
    assert blamed(monitor, a=(0, 0), b=(1, 0), c=(0, 0)) == ["b -> X c"]


@with_spot
def test_conjuncts_that_are_not_safe_alone():
    drift = fd.ltl("G F(r < 0) & G(r < 9)", assume="G(r >= 0 -> X r >= 0)")
    assert blamed(drift, r=(-1, 1)) == ["F(r < 0)"]
    text = "F a & G(a -> b) & G(!b -> X !b) & F[0..3] !b"  # a conflict that only F a makes
    assert blamed(fd.ltl(text), a=(0, 0), b=(1, 0)) == [text]


@with_spot
def test_too_many_causes_are_merged(monkeypatch):
    monitor = fd.ltl("G(a & (b | c) & d & e & f)")
    monkeypatch.setattr("jaxfd.logic.alphabet.MAX_LETTERS", 8)
    assert monitor.blame().causes == ("a & (b | c)", "d & e", "f")
    monitor = fd.ltl("G(p -> X q) & G(r -> X q)")
    monkeypatch.setattr(limits, "MAX_TABLE", 4)
    assert monitor.blame().causes == ("G(p -> X q) & G(r -> X q)",)


@with_spot
def test_causes_follow_the_constants():
    monitor = fd.ltl("G(low < x & x < high)", low=0, high=1)
    assert monitor.with_constants(high=5).blame().broken is monitor.blame().broken
    with pytest.raises(ValueError, match="original monitor"):
        monitor.blame().monitor.with_constants(high=-1)

    def outcome(high):
        blame = monitor.with_constants(high=high).blame()
        row = jax.numpy.asarray(blame.outcome)[0, blame.monitor.letter({"x": 2.0})]
        return row >= 0, blame.monitor.valid

    found = jax.jit(jax.vmap(outcome))(np.array([1.0, 3.0, -1.0]))
    assert np.array(found).tolist() == [[True, False, True], [True, True, False]]


def test_an_edge_into_the_fault_is_a_cause():
    assert blamed(fd.Monitor(TWICE), temp=(91, 91)) == ["hot: temp > 90"]
    chain = fd.Monitor([(f"s{i}", "a", f"s{(i + 1) % 99}") for i in range(99)])
    assert chain.blame().causes == ("any edge into fault",)


def test_a_monitor_that_cannot_fail_has_no_causes(tmp_path):
    fd.Monitor([("ok", "true", "ok")]).save(tmp_path / "m.json")
    assert fd.load_monitor(tmp_path / "m.json").blame().broken.shape == (0, 0)


def test_saved_causes_need_no_spot(example_data, monkeypatch):
    monkeypatch.setitem(sys.modules, "spot", None)
    room = fd.load_monitor(example_data / "room_monitor.json")
    assert blamed(room, temp=(79, 79, 60), heater=(1, 0, 0)) == list(room.blame().causes)
    assert blamed(room, temp=(79, 79, 95), heater=(1, 0, 0)) == ["70 < temp < 90"]


@pytest.mark.parametrize(
    "change",
    [{"onward": [9] * 7}, {"outcomes": [0]}, {"broken": [[1, 0]]}],
)
def test_wrong_causes_in_a_file_are_refused(example_data, tmp_path, change):
    fields = json.loads((example_data / "room_monitor.json").read_text())
    fields["blame"] |= change
    del fields["checksum"]
    (tmp_path / "m.json").write_text(json.dumps(fields | {"checksum": checksum(fields)}))
    with pytest.raises(ValueError, match="not a usable monitor"):
        fd.load_monitor(tmp_path / "m.json")


def test_version_1_without_spot_has_one_cause(monkeypatch):
    monkeypatch.setitem(sys.modules, "spot", None)
    fields, monitor = json.loads(VERSION_1.read_text()), fd.load_monitor(VERSION_1)
    hashed = "constants", "predicates", "locations", "letters", "table"
    assert monitor.fingerprint == checksum({name: fields[name] for name in hashed})
    assert monitor.blame().causes == (fields["source"]["formula"],)


@with_spot
def test_version_1_with_spot_has_them_all():
    monitor = fd.load_monitor(VERSION_1)
    fresh = fd.ltl(json.loads(VERSION_1.read_text())["source"]["formula"], **monitor.constants)
    assert monitor.blame().monitor.fingerprint == fresh.blame().monitor.fingerprint
    assert len(monitor.blame().causes) == 2


@with_spot
@pytest.mark.parametrize(
    ("text", "span"),
    [
        ("G(x < 1)", 0),
        ("G(a -> F[0..48] b) & G(c -> X b)", 48),
        ("G(a -> X F[0..3] Y[2] b)", 6),
        ("G(a -> O b W c)", 0),
        ("G(count(rise(a)) <= 5)", 6),
    ],
)
def test_the_span_of_a_formula(text, span):
    assert fd.ltl(text).span == span


def test_the_span_of_edges():
    assert fd.Monitor(TWICE).span == 1
    assert fd.Monitor([("p", "a & !b", "q"), ("q", "a", "r"), ("r", "b", "r")]).span == 2
    turns = [("p", "!a", "p"), ("p", "a", "q"), ("q", "a", "q"), ("q", "!a", "r"), ("r", "!a", "r")]
    assert fd.Monitor(turns).span == 2
    assert fd.Monitor([("ok", "true", "ok")]).span == 0


def test_limits():
    guard = "90 > t > low + 1 & t != 80 & 2 * x[0] <= 6 & t > y & abs(y) < 3 & a & t < 90"
    monitor = fd.Monitor([("ok", guard, "ok")], low=4)
    assert monitor.limits() == {"t": [5, 80, 90], "x[0]": [3]}
    assert monitor.with_constants(low=6).limits()["t"] == [7, 80, 90]
