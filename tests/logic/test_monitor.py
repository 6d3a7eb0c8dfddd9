import json
import random
import shutil
from xml.etree import ElementTree

import jax
import numpy as np
import pytest

import jaxfd as fd
from jaxfd.core.drawing import draw_graph
from jaxfd.logic.formats.storage import checksum
from tests.logic import reference


@pytest.fixture
def room(example_data):
    return fd.load_monitor(example_data / "room_monitor.json")


def always(guard, **constants):
    return fd.Monitor([("ok", guard, "ok")], **constants)


def test_the_room_has_the_guards_of_table_1(room, precision):
    assert room.locations == ("l0", "l1", "l2", "fault")
    x = np.array([-np.inf, 69.9, 70, 70.1, 79.9, 80, 80.1, 89.9, 90, 90.1, np.inf])
    warm, cool = (x > 80) & (x < 90), (x > 70) & (x <= 80)
    for heater in 0, 1:
        expected = [np.select([warm, cool], [0, if_cool], 3) for if_cool in (heater, 2, 3)]
        after = jax.jit(room.step)(np.arange(4)[:, None], {"temp": x, "heater": heater})
        np.testing.assert_array_equal(after, [*expected, np.full(len(x), 3)])
    assert room.edges() == [
        ("l0", "70 < temp < 90 & heater != 1 | 80 < temp < 90", "l0"),
        ("l0", "70 < temp <= 80 & heater == 1", "l1"),
        ("l0", "temp <= 70 | temp >= 90", "fault"),
        ("l1", "80 < temp < 90", "l0"),
        ("l1", "70 < temp <= 80", "l2"),
        ("l1", "temp <= 70 | temp >= 90", "fault"),
        ("l2", "80 < temp < 90", "l0"),
        ("l2", "temp <= 80 | temp >= 90", "fault"),
        ("fault", "true", "fault"),
    ]


def test_spellings_of_one_comparison_share_a_predicate():
    monitor = always("x > 80 | x <= 80 | 80 < x | 80 >= x | u == 1 | 1 != u")
    assert repr(monitor.predicates) == "(x > 80, u == 1)"


def test_margins_and_their_gradients(precision):
    @jax.jit
    def margins(x, high):
        monitor = always("abs(v[1] - x) ** 2 < high & on & max(x, 0, -x) / 2 >= 1", high=high)
        return monitor.margins({"x": x, "v": [0, 5], "on": False})

    np.testing.assert_allclose(margins(3.0, 7.0), [3, -1, -0.5])
    assert margins(3.0, 7.0).dtype == precision
    np.testing.assert_allclose(
        jax.jit(jax.jacobian(margins, (0, 1)))(3.0, 7.0), [[4, 0, -0.5], [1, 0, 0]]
    )


def test_nan_is_never_safe():
    monitor = always("!(x - y > 1) & !off")
    signals = {
        "x": np.array([0, np.nan, np.inf, 0]),
        "y": np.array([0, 0, np.inf, 0]),
        "off": np.array([0, 0, 0, np.nan]),
    }
    assert monitor.defined(signals).tolist() == [True, False, False, False]
    assert monitor.step(0, signals).tolist() == [0, 1, 1, 1]
    assert jax.jit(monitor.run)(signals).tolist() == [0, 1, 1, 1]
    with pytest.raises(ValueError, match="at step 1"):
        monitor.run(signals)


def test_two_exclusive_events_at_once_are_not_defined():
    monitor = always("a | b", exclusive=True)
    assert jax.jit(monitor.defined)({"a": [0, 1, 1], "b": [0, 0, 1]}).tolist() == [
        True,
        True,
        False,
    ]


def test_rounding_opens_no_gap_between_thresholds():
    assert always("0.3 < x < c + 0.2", c=0.1).edges()[0] == ("ok", "true", "fault")


def test_as_many_predicates_as_the_limit_allows():
    guard = " & ".join(f"x{i} < 1" for i in range(256))
    assert always(guard).edges()[0] == ("ok", guard, "ok")


def test_a_guard_too_long_to_show():
    assert "too long" in repr(always(" xor ".join(f"a{i}" for i in range(40))))


@pytest.mark.parametrize(
    ("signals", "message"),
    [
        ({"tmep": 1, "v": [1, 2]}, "reads 'temp' \\(did you mean 'tmep'"),
        ({"temp": 1, "v": [1, 2], "high": 1}, "both a constant and a signal"),
        ({"temp": [1, 2], "v": [1, 2]}, "as in temp\\[0\\]"),
        ({"temp": 1, "v": [1]}, "reads v\\[1\\]"),
        ({"temp": 1, "v": 1}, "reads v\\[1\\]"),
        ({"temp": "1", "v": [1, 2]}, "real numbers"),
        ([1, 2], "a dict"),
    ],
)
def test_bad_signals(signals, message):
    with pytest.raises(ValueError, match=message):
        always("temp + v[1] < high", high=3).check(signals)


def test_guards_read_back_as_the_same_condition():
    rng = random.Random(0)
    atoms = [*reference.ATOMS, "b", "x == 2", "x < 0.5", "y >= 0", "0 < x <= 2"]

    def condition(depth):
        if depth == 0:
            return rng.choice(atoms)
        return (
            f"({condition(depth - 1)} {rng.choice(list(reference.BOOLEAN))} {condition(depth - 1)})"
        )

    for _ in range(15):
        text = condition(3)
        rows = always(text).edges()
        for _, guard, target in rows[:-1]:
            same = always(f"({guard}) <-> {'' if target == 'ok' else '!'}({text})")
            assert same.edges()[0] == ("ok", "true", "ok"), (text, guard)


def test_a_monitor_by_hand():
    edges = [("b", "x > 2", "assumption_broken"), ("a", "x < 1", "a"), ("a", "x < 0", "a")]
    monitor = fd.Monitor([*edges, ("a", "x == 1", "b")], initial="a")
    assert monitor.locations == ("a", "b", "fault", "assumption_broken")
    runs = {"x": np.array([[0, 1, 3, 0], [1, 2, 3, 0]])}
    assert jax.jit(monitor.run)(runs).tolist() == [[0, 1, 3, 3], [1, 2, 2, 2]]


@pytest.mark.parametrize(
    ("edges", "message"),
    [
        ([("a", "x > 1", "a"), ("a", "x < 2", "fault")], "overlap where 1 < x < 2"),
        ([("a", "x > 1", "Fault")], "did you mean 'fault'"),
        ([("a", "X p", "a")], "temporal"),
        ([("a", "p", "a"), ("fault", "p", "a")], "absorbing"),
        ([("a", "x > x[0]", "a")], "number and as a vector"),
        ([("a", "a")], "three strings"),
        ([], "three strings"),
        ("G a", "fd.ltl"),
    ],
)
def test_bad_edges(edges, message):
    with pytest.raises(ValueError, match=message):
        fd.Monitor(edges)


def test_saving_keeps_everything(tmp_path):
    monitor = always("low < x < high & !'odd \"name\"'", low=0.1, high=2).with_constants(high=3)
    monitor.save(tmp_path / "m.json")
    loaded = fd.load_monitor(tmp_path / "m.json")
    assert (loaded.fingerprint, loaded.edges()) == (monitor.fingerprint, monitor.edges())
    assert loaded.fingerprint != monitor.with_constants(high=4).fingerprint
    assert loaded.with_constants(low=5).edges()[0] == ("ok", "true", "fault")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 3}, "up to version 2"),
        ({"format": "other"}, "another format"),
        ({"table": [[3, 0, 1, 9]] * 4}, "out of range"),
        ({"table": [[3, 0, 1, 0]] * 4}, "not absorbing"),
        ({"table": [[0.5]]}, "table is wrong"),
        ({"letters": [[[0, 1]], [[0, 0]]]}, "do not fit"),
        ({"locations": ["a", "a", "b", "fault"]}, "locations are wrong"),
        ({"predicates": ["open('x') > 0"]}, "'open' is none of"),
        ({"constants": {"temp": "1"}}, "not a finite number"),
        ({"source": {}}, "source is wrong"),
    ],
)
def test_a_wrong_file_is_refused(example_data, tmp_path, change, message):
    fields = json.loads((example_data / "room_monitor.json").read_text()) | change
    del fields["checksum"]
    (tmp_path / "m.json").write_text(json.dumps(fields | {"checksum": checksum(fields)}))
    with pytest.raises(ValueError, match=message):
        fd.load_monitor(tmp_path / "m.json")


def test_a_damaged_file_is_refused_or_unchanged(room, example_data, tmp_path):
    rng, text = random.Random(0), (example_data / "room_monitor.json").read_bytes()
    damaged = [b"", b"[]", b"\xff", b"[" * 100_000, text[:200]]
    for at in rng.sample(range(len(text)), 300):
        damaged.append(text[:at] + rng.choice([b"", b"1", b'"', b"[", b"-"]) + text[at + 1 :])
    for content in damaged:
        (tmp_path / "m.json").write_bytes(content)
        try:
            assert fd.load_monitor(tmp_path / "m.json").fingerprint == room.fingerprint
        except ValueError as error:
            assert "m.json" in str(error)
    with pytest.raises(ValueError, match="cannot read"):
        fd.load_monitor(tmp_path / "absent.json")


def test_a_large_monitor_is_drawn_in_part():
    chain = fd.Monitor([(f"s{i}", "a", f"s{(i + 1) % 3000}") for i in range(3000)])
    assert "60 of 3,001 nodes" in chain.draw().source
    assert len(repr(chain).splitlines()) == 14


@pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz is not installed")
def test_drawn_names_stay_text(room):
    names = ["<b>x</b>", 'a:b" [shape=box]', "\\N &lt; \\"]
    svg = draw_graph(names, [(names[0], "<i>", names[1])], names[0]).pipe(format="svg")
    assert {e.text for e in ElementTree.fromstring(svg).findall(".//{*}text")} == {*names, "<i>"}
    assert "80 &lt; temp &lt; 90" in room._repr_svg_()


def test_large_numbers_keep_their_differences_and_float32_its_ties():
    watchdog, start = fd.Monitor([("ok", "now - seen <= 30", "ok")]), 1_700_000_000
    signals = {"now": start + np.arange(0, 70, 10), "seen": start}
    assert (watchdog.run(signals) == watchdog.fault).tolist() == [False] * 4 + [True] * 3
    assert watchdog.margins(signals).dtype == np.float32
    limit = fd.Monitor([("ok", "x <= high", "ok")], high=0.1)
    assert limit.run({"x": np.float32([0.1, 0.1000001])}).tolist() == [0, limit.fault]
