"""A monitor that goes on after a violation."""

import sys
from itertools import product

import numpy as np
import pytest

import jaxfd as fd
from jaxfd.logic.compile import restarts

pytestmark = [pytest.mark.spot, pytest.mark.usefixtures("spot_in_process")]
LENGTH = 6
A, B = np.array([*product([False, True], repeat=2 * LENGTH)]).reshape(-1, 2, LENGTH).swapaxes(0, 1)


def violations(monitor, **signals):
    """For each cause, whether it is violated at each step of some traces."""
    causes, finer, broken, outcome, onward = monitor.blame(restarts=True)
    letters = np.atleast_2d(finer.letter({name: np.array(v) for name, v in signals.items()}))
    at, found = np.zeros(len(letters), int), []
    for now in letters.T:
        found.append(broken[outcome[at, now]] & (outcome[at, now] >= 0)[:, None])
        at = np.where(outcome[at, now] >= 0, onward[at, now], finer.table[at, now])
    return dict(zip(causes, np.transpose(found), strict=True))


def before(values, steps=1):
    return np.pad(values, [(0, 0), (steps, 0)])[:, :LENGTH]


def every_third(values):
    return values & (values.cumsum(1) % 3 == 0)


def first(values):
    return values & (values.cumsum(1) == 1)


BY_DEFINITION = {
    "G(rise(a) -> O[1..2] b)": A & ~before(A) & ~(before(B) | before(B, 2)),
    "G(a -> O b)": A & (B.cumsum(1) == 0),
    "G(!fall(b))": ~B & before(B),
    "G(count(a) <= 2)": every_third(A),
    "G(count(rise(b)) < 3)": every_third(B & ~before(B)),
    "G(!(a & b))": A & B,
    "F[0..2] b": (np.arange(LENGTH) == 2) & ~B[:, :3].any(1, keepdims=True),
    "G[0..3] a": first(~A) & (np.arange(LENGTH) <= 3),
}


@pytest.mark.parametrize("chosen", [(0, 5), (1, 3, 5), (2, 4, 6), (2, 4, 7), (4,)])
@pytest.mark.parametrize("long", [0, restarts.LONG])
def test_each_conjunct_keeps_its_past_whatever_the_others_do(chosen, long, monkeypatch):
    monkeypatch.setattr(restarts, "LONG", long)
    parts = [[*BY_DEFINITION][i] for i in chosen]
    found = violations(fd.ltl(" & ".join(parts)), a=A, b=B)
    for part, own in zip(parts, found.values(), strict=True):
        np.testing.assert_array_equal(own, BY_DEFINITION[part], part)


def test_an_obligation_outlives_another_violation_and_a_file_keeps_all_that(tmp_path, monkeypatch):
    monitor = fd.ltl("G(stop -> G !run) & G(x < 1)", assume="G(run -> X !run)")
    monitor.save(tmp_path / "monitor.json")
    monkeypatch.setitem(sys.modules, "spot", None)
    signals = {"stop": [1, 0, 0, 0, 0], "x": [0, 2, 0, 0, 0], "run": [0, 0, 1, 0, 1]}
    for each in monitor, fd.load_monitor(tmp_path / "monitor.json"):
        found = [np.flatnonzero(own).tolist() for own in violations(each, **signals).values()]
        assert found == [[2], [1]]


def test_deadlines_and_limits_simply_start_again():
    monitor = fd.ltl("G(x < 2 & (x > 1 -> F[0..2] x <= 1))")
    assert not monitor.blame(restarts=True).onward.any()
    assert np.flatnonzero([*violations(monitor, x=[1.5] * 7).values()][1]).tolist() == [2, 5]
