import jax
import numpy as np
import pytest

import jaxfd as fd
from jaxfd.detect import smoothing
from jaxfd.events.filtering import story
from tests.events.enumeration import every_path, likeliest_events, noisy_problem

CRACK = fd.Automaton(
    [("ok", "hum", "ok", 0.999), ("ok", "f", "bad", 0.001), ("bad", "rattle", "bad", 1)]
)
CAUSES = "!(b & hot)", "a -> X !hot", "f", "g"


def broken(due, true):
    found = "b" in true and "hot" in true, due and "hot" in true, "f" in true, "g" in true
    return found, "a" in true and not any(found[:2])


def first_fault(notes, event, true):
    """The notes are whether `a` has just come, the step, and the first fault's step and causes."""
    due, step, first = notes
    found, due = broken(due, true)
    return due, step, first or ((step, found) if any(found) else None)


def problem(seed):
    plant, sensors = noisy_problem(seed)
    watcher = fd.EventFilter(plant, sensors, ["f", "g"], fd.ltl("G(!(b & hot) & (a -> X !hot))"))
    log = [watcher.symbols[i] for i in watcher.sample(jax.random.key(seed), 5)]
    return plant, sensors, watcher, log


@pytest.mark.spot
@pytest.mark.parametrize(
    ("engine", "seed"),
    [("dense", 1), pytest.param("sparse", 2, marks=[pytest.mark.slow, pytest.mark.thorough])],
    indirect=["engine"],
)
def test_onset_causes_and_smoothing_agree_with_every_path(engine, seed, monkeypatch):
    monkeypatch.setattr(smoothing, "_length", lambda *_: 2)
    plant, sensors, watcher, log = problem(seed)

    def tick(notes, state):
        return notes[0], notes[1] + 1, notes[2]

    onset, causes = np.zeros(len(log)), np.zeros(4)
    for (_, (*_, first)), p in every_path(
        plant, sensors, log, first_fault, tick, (0, 0, None)
    ).items():
        if first:
            onset[first[0]] += p
            causes += p * np.array(first[1])
    why, smoothed = watcher.explain(log), watcher.smooth(log, record="p_state")
    assert why.error < 1e-5 and tuple(why.causes) == CAUSES and causes.sum() > onset.sum() + 0.001
    np.testing.assert_allclose(why.p_onset, onset, atol=1e-8)
    np.testing.assert_allclose([*why.causes.values()], causes, atol=1e-8)
    assert (abs(smoothed.p_fault - onset.cumsum()) <= smoothed.error).all()

    def count(notes, event, true):
        due, step, at_third = notes
        found, due = broken(due, true)
        return (
            due,
            step,
            at_third + (any(found[:2]) + any(found[2:])) * (step < 3) if step < 3 else at_third,
        )

    def third(notes, state):
        due, step, at_third = notes
        return due, step + 1, (at_third, state) if step == 2 else at_third

    paths = every_path(plant, sensors, log, count, third, (0, 0, 0))
    weights, (counts, states) = (
        np.array([*paths.values()]),
        zip(*(n[2] for _, n in paths), strict=True),
    )
    assert smoothed.expected_count[2] == pytest.approx(weights @ counts, rel=1e-5)
    assert smoothed.count_std[2] ** 2 == pytest.approx(
        np.cov(counts, aweights=weights, ddof=0), 1e-5
    )
    by_state = np.bincount([plant.states.index(state) for state in states], weights)
    np.testing.assert_allclose(smoothed.p_state[2], by_state, atol=1e-6)


@pytest.mark.parametrize("seed", range(4))
def test_the_likeliest_events_are_those_of_the_likeliest_path(seed, monkeypatch):
    monkeypatch.setattr(story, "BLOCK", 40)
    plant, sensors = noisy_problem(seed)
    watcher = fd.EventFilter(plant, sensors, "f")
    log = np.random.default_rng(seed).choice(np.flatnonzero(watcher._platform.possible.any(0)), 9)
    names = [watcher.symbols[i] for i in log]

    tell = watcher._storyteller(watcher.read(names, None)[0], np.zeros((1, 9)))
    assert tell(0).events == likeliest_events(plant, sensors, names)


def test_a_lasting_fault_that_is_found_late_is_one_incident():
    """With poor hearing its onset is spread over many bumps, none of them likely."""
    watcher = fd.EventFilter(CRACK, [fd.Sensor("ear", ["hum", "rattle"], confuse=0.42)], "f")
    random = np.random.default_rng(3)
    log = np.where(random.random(1500) < np.repeat([0.42, 0.58], 750), "rattle", "hum")
    why, (row,) = watcher.explain(log), fd.incidents(watcher, log).itertuples()
    assert why.p_onset.max() < 0.1 and why.interval[0] < 750 < why.interval[1]
    assert (row.start, row.end, row.cause) == (why.onset, why.onset, "f")
    assert row.probability == pytest.approx(why.p_fault, abs=0.02) and why.p_fault > 0.99
    assert "The likeliest events there: ..." in str(why)


def test_a_window_diagnoser_says_what_to_use():
    with pytest.raises(ValueError, match="use an EventFilter"):
        fd.WindowDiagnoser(CRACK, [fd.Sensor("ear", "hum")], "f", 0.1).smooth(["hum"])
