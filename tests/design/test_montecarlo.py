import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest

import jaxfd as fd
from jaxfd import plot
from tests.design.toy import BELOW_TWO, drift

KEY = jax.random.key(0)
INPUTS = np.zeros(20)


@pytest.fixture(scope="module")
def detector():
    return drift(0.7)


def test_streaming_equals_one_batch_whatever_the_chunk(detector):
    runs = fd.simulate(KEY, detector.system, BELOW_TWO, INPUTS, runs=2000)
    sweep = dict(thresholds=[0.3, 0.6], delays=[0, 4])
    whole = fd.error_rates(
        detector.run(runs.observations, INPUTS, record=()).p_fault, runs.fault, **sweep
    )
    for us, chunk in [(INPUTS, None), (np.tile(INPUTS, (2000, 1)), 700)]:
        rates = fd.simulate_error_rates(KEY, detector, us, runs=2000, chunk=chunk, **sweep)
        pd.testing.assert_frame_equal(rates.table(), whole.table())
    drawn = plot.error_rates(whole).axes[0].lines[0].get_ydata()
    np.testing.assert_allclose(drawn, whole.false_alarms)


def test_particles_and_drawn_inputs_do_not_depend_on_the_chunk(detector):
    both = {"two": BELOW_TWO, "one": fd.Monitor([("ok", "x < 1", "ok")])}
    particles = fd.ParticleFilter(detector.system, both, particles=64, key=KEY, on_error="nan")
    us = dist.Uniform(-0.1, 0.1)
    first, second = (
        fd.simulate_error_rates(
            KEY, particles, us, runs=200, steps=5, chunk=chunk, thresholds=np.linspace(0, 1, 21)
        )
        for chunk in (100, 70)
    )
    for name in both:
        pd.testing.assert_frame_equal(first[name].table(), second[name].table())
    assert first["one"].faulty > first["two"].faulty > 0


def test_memory_does_not_grow_with_the_runs(detector):
    def peak(runs):
        tracemalloc.start()
        fd.simulate_error_rates(KEY, detector, INPUTS, runs=runs, chunk=1000)
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    fd.simulate_error_rates(KEY, detector, INPUTS, runs=1000)
    assert peak(20_000) < 1.3 * peak(2000)


def test_a_failed_run_is_named_by_its_number_among_all(detector):
    us = np.tile(INPUTS, (2000, 1))
    us[1500, 3] = np.nan
    with pytest.raises(fd.StepError, match="run 1500, step"):
        fd.simulate_error_rates(KEY, detector, us, runs=2000, chunk=1000)


def test_the_room_levels_off():
    room = fd.System(
        initial=80.0,
        transition=lambda x, u: dist.Normal(x + 0.1 * (70 - x) + 3 * u, 0.4**0.5),
        observation=lambda x, u: dist.Normal(x, 0.4**0.5),
    )
    safe = "70 < x < 90"
    waits = [("idle", f"{safe} & x <= 80 & u == 1", "one"), ("one", "70 < x <= 80", "two")]
    warm = [(source, "80 < x < 90", "idle") for source in ("one", "two")]
    requirement = fd.Monitor([("idle", f"{safe} & (x > 80 | u != 1)", "idle"), *waits, *warm])
    detector = fd.GridFilter(room, requirement, bounds=(65, 100))
    result = fd.diagnosability(KEY, detector, (1 + np.arange(200)) % 2, runs=5000)
    assert 0.30 < result.rates.miss_rate_judged.value[0, 50] < 0.42
    assert (result.verdict, result.diagnosable) == ("levels off", False)
    assert "not proof" in str(result)
    assert len(plot.diagnosability(result).axes[0].lines) == 2


@pytest.fixture(scope="module")
def runaway():
    """Example 2 of Chen and Kumar: the state moves away from 0, by 1 a step on average."""
    system = fd.System(
        initial=dist.Normal(0.0, 0.3),
        transition=lambda x, u: dist.Uniform(x + jnp.sign(x) - 1, x + jnp.sign(x) + 1),
        observation=lambda x, u: dist.Normal(2 * x - 1, 6.0),
        signals=lambda x, u: {"r": 2 * x - 1},
    )
    return fd.ParticleFilter(
        system, fd.Monitor([("ok", "r < 0", "ok")]), particles=256, key=KEY, on_error="nan"
    )


def test_example_2_is_diagnosable(runaway):
    result = fd.diagnosability(KEY, runaway, runs=400, steps=24)
    assert result.diagnosable
    assert result.rates.miss_rate_judged.value[1, 0] > 0.5


def test_few_faults_give_no_verdict(detector):
    assert fd.diagnosability(KEY, detector, INPUTS - 3, runs=100).diagnosable is None


def test_a_design_holds_on_other_runs_and_a_shorter_delay_would_not(detector):
    wanted = dict(false_alarm_rate=0.05, miss_rate=0.12)
    ramp = np.linspace(0, 2, 20)
    design = fd.design_detector(KEY, detector, ramp, runs=4000, **wanted)
    assert design.met and "Both rates are met" in str(design)
    assert design.rates.false_alarm_rate.high <= 0.05 and design.rates.miss_rate_judged.high <= 0.12
    sweep = dict(thresholds=design.threshold, delays=[design.delay - 1, design.delay])
    other = fd.simulate_error_rates(jax.random.key(1), detector, ramp, runs=8000, **sweep)
    assert 0.025 < other.false_alarm_rate.value < 0.05
    assert other.miss_rate_judged.value[1] < 0.12 < other.miss_rate_judged.value[0] + 0.015


def test_an_impossible_design_keeps_to_the_false_alarm_rate(detector):
    wanted = dict(false_alarm_rate=0.02, miss_rate=0.01)
    design = fd.design_detector(KEY, detector, INPUTS, runs=4000, **wanted)
    assert not design.met and "NOT met" in str(design)
    assert design.rates.false_alarm_rate.value < 0.02 < design.rates.miss_rate_judged.low
    with pytest.raises(ValueError, match="at least 183"):
        fd.design_detector(KEY, detector, INPUTS, runs=100, **wanted)
