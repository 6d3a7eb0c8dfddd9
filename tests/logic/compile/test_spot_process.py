"""Spot in a process of its own, as users run it: results, limits and refusals."""

import sys

import pytest

import jaxfd as fd
from jaxfd.logic import limits
from jaxfd.logic.compile import prefixes

pytestmark = pytest.mark.spot
ROOM = "G(70 < temp < 90 & (heater == 1 -> F[0..2] temp > 80))"


def test_the_saved_monitors_equal_fresh_ones(example_data, tmp_path):
    for name, text in ("room", ROOM), ("building", "G(indoor < 16 -> F[0..48] indoor >= 16)"):
        fd.ltl(text).save(tmp_path / "fresh.json")
        saved = example_data / f"{name}_monitor.json"
        assert (tmp_path / "fresh.json").read_text() == saved.read_text()


def test_a_conjunct_that_is_too_large_alone_is_cut_down_by_another(monkeypatch):
    monkeypatch.setattr(limits, "SPOT_STATES", 100)
    spaced = fd.ltl("G(a -> X[7] b) & G(a -> G[1..7] !a)")
    assert len(spaced.locations) == 9


@pytest.mark.parametrize(
    ("text", "constants", "message"),
    [
        ("G(a -> X[15] X[15] X[15] b)", {}, "too large"),
        ("F[0..100001] a", {}, "limit of 100,000"),
        ("G(a -> X[5001] F b)", {}, "bounds of 5,000"),
        ("F[0..n] a", {"n": 2.5}, "whole number"),
        ("F[0..n] a", {}, "'n' stands in a bound"),
        ("F[3..2] a", {}, "is empty"),
        (" & ".join(f"G(a{i} -> X b{i})" for i in range(20)), {}, "too many ways.*a dict"),
        (" & ".join(f"a{i}" for i in range(300)), {}, "300 predicates"),
        ("G(temp < high)", {"hihg": 1}, "'hihg' is not in the requirement.*'high'"),
        ("G(x < 1 / 0)", {}, "not finite"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_refusals(text, constants, message, monkeypatch):
    monkeypatch.setattr(limits, "MAX_BREADTH", 100)  # reached sooner than the real limit
    with pytest.raises(ValueError, match=message):
        fd.ltl(text, **constants)


def test_a_violation_with_no_evidence_comes_back():
    with pytest.raises(ValueError, match=r"forever \[open & !shut\]"):
        fd.ltl("G(open -> X F shut)")


def test_the_same_text_asks_spot_once(monkeypatch):
    fd.ltl("G(low < x < high)", low=0, high=1)
    monkeypatch.setattr(prefixes, "_ask_spot", None)
    assert fd.ltl("G(low < x < high)", low=5, high=9).constants == {"low": 5, "high": 9}


def test_without_spot_or_with_its_namesake_ltl_says_how_to_install(monkeypatch, tmp_path):
    (tmp_path / "spot.py").write_text("unrelated = True")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ImportError, match="conda-forge"):
        fd.ltl("G[7..9] unseen")
    monkeypatch.setitem(sys.modules, "spot", None)
    with pytest.raises(ImportError, match="conda-forge"):
        fd.ltl("G[7..9] unseen")
