import itertools
from dataclasses import replace

import jax
import numpy as np
import pytest
from scipy.special import expit, logit

import jaxfd as fd
from jaxfd.learn import tolerances

PUMP = fd.Automaton(
    [
        ("sound", "hum", "sound", 0.85),
        ("sound", "leak", "wet", 0.1),
        ("sound", "jam", "stuck", 0.05),
        ("wet", "drip", "wet", 0.6),
        ("wet", "hum", "sound", 0.4),
        ("stuck", "knock", "sound", 1.0),
    ]
)
EAR = fd.Sensor("ear", ["hum", "drip", "knock"], miss=0.1, confuse=0.1)


def simulated(runs, first_run=0):
    return fd.simulate_events(jax.random.key(1), PUMP, [EAR], 200, runs=runs, first_run=first_run)


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(tolerances, "BATCH_SYMBOLS", 2**10)


@pytest.fixture(scope="module")
def runs():
    return simulated(400)


@pytest.fixture(scope="module")
def counter():
    return fd.WindowDiagnoser(PUMP, [EAR], ["leak", "jam"], 0.3)


def test_at_temperature_zero_the_totals_are_the_hard_ones(counter):
    runs = simulated(200)
    truth = np.stack([runs.true_count(name) for name in counter.special])
    totals = fd.smooth_counts(counter, runs.log, truth, 0.3, temperature=0)
    hard = fd.counting_errors(counter, runs).totals
    unseen = hard.occurrences - truth[..., -1].sum(1)
    expected = [hard.windows, hard.false_counts, hard.misses + hard.late_misses - unseen]
    np.testing.assert_allclose(np.sum(totals, -1), expected)


def test_soft_totals_and_gradients_match_every_sequence_of_decisions(precision):
    log, truth = ["hum", "drip", "hum", "drip", "drip", "hum"], [0, 1, 1, 1, 3, 3]
    counter = fd.WindowDiagnoser(PUMP, [EAR], "leak", 1e-9)

    def enumerated(tolerance):
        totals = np.zeros(3)
        for decisions in itertools.product([False, True], repeat=len(log)):
            state, chance, covered, false_counts = counter.init(), 1.0, 0, 0
            for symbol, occurred, counts in zip(log, truth, decisions, strict=True):
                state, step = counter.step(state, symbol)
                odds = (logit(float(step.p_fault)) + logit(tolerance)) / 0.7
                chance *= expit(odds if counts else -odds)
                if counts:
                    false_counts += occurred == covered
                    state, covered = counter.reset(state), occurred
            count = sum(decisions)
            totals += chance * np.array([count, false_counts, 3 - count + false_counts])
        return totals

    def soft(tolerance):
        return jax.numpy.stack(fd.smooth_counts(counter, log, truth, tolerance, temperature=0.7))

    values, slopes = jax.jit(lambda t: (soft(t), jax.jacrev(soft)(t)))(0.4)
    np.testing.assert_allclose(values, enumerated(0.4), rtol=1e-4)
    np.testing.assert_allclose(slopes, (enumerated(0.401) - enumerated(0.399)) / 0.002, rtol=1e-3)


@pytest.mark.slow
@pytest.mark.thorough
def test_tuned_tolerances_are_within_two_percent_of_a_sweep(counter, runs):
    """With 19 iterations, the path and the first sweep have one shape and compile once."""
    prices = np.array([[3], [0.5]])
    tuned = fd.tune_tolerance(counter, runs, false_count={"leak": 3, "jam": 0.5}, iterations=19)
    held_out = simulated(200, first_run=200)
    sweep = {name: [value, *np.linspace(0.02, 0.98, 49)] for name, value in tuned.tolerance.items()}
    found = fd.counting_errors(
        fd.WindowDiagnoser(PUMP, [EAR], counter.special, sweep), held_out, tuned.errors.delay
    ).totals
    wrong, missed = found.false_counts + found.late_counts, found.misses + found.late_misses
    costs = (prices * wrong + missed + found.late_counts) / found.occurrences
    assert tuned.cost.value == pytest.approx(costs[:, 0].sum())
    assert (costs[:, 0] <= 1.02 * costs.min(1)).all()


@pytest.mark.slow
@pytest.mark.thorough
def test_a_limit_on_false_counts_holds_and_is_used_up(counter, runs):
    tuned = fd.tune_tolerance(counter, runs, false_count_limit=0.15, iterations=19)
    assert tuned.tolerance["leak"] > 0.15
    assert 0.08 < tuned.errors.false_counts[0] <= 0.15
    with pytest.raises(ValueError, match="batch of runs"):
        fd.tune_tolerance(counter, replace(runs, events=runs.events[0]))


@pytest.mark.slow
def test_the_soft_totals_know_the_delay():
    plant = fd.Automaton([("on", "tick", "on", 0.9), ("on", "leak", "on", 0.1)])
    clock = fd.Sensor("clock", "tick")
    runs = fd.simulate_events(jax.random.key(0), plant, clock, 400, runs=4)
    counter = fd.WindowDiagnoser(plant, clock, "leak", 0.4)
    timely = runs.since("leak") <= 3
    soft = fd.smooth_counts(
        counter, runs.log, runs.true_count("leak"), 0.4, temperature=1e-4, timely=timely
    )
    hard = fd.counting_errors(counter, runs, delay=3).totals
    assert hard.late_counts > 10
    assert soft.false_counts.sum() == pytest.approx(hard.false_counts + hard.late_counts, abs=0.01)
