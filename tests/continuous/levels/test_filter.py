import jax
import numpy as np
import pytest

import jaxfd as fd
from tests.continuous.levels.lattice import exact
from tests.marks import thorough

pytestmark = pytest.mark.optimised
WILD = {"spike_rate": 0.02, "spike_size": 6.0, "jump_rate": 0.01, "jump_size": 3.0}


def deadline(steps):
    late = [(f"l{k}", "x > 0", f"l{k + 1}") for k in range(steps)]
    return fd.Monitor([*late, *((f"l{k}", "x <= 0", "l0") for k in range(steps + 1))])


def doubtful_log(seed, steps):
    """A random level, and of twelve logs with a gap the one that leaves the most doubt."""
    rng = np.random.default_rng(seed)
    choices = {"noise": [0.1, 0.5, 1], "step": [0.06, 0.2, 0.5], "pull": [0.003, 0.05]}
    choices |= {"spike_rate": [0.01, 0.1], "spike_size": [2, 6]}
    choices |= {"jump_rate": [0.003, 0.03, 0.2], "jump_size": [0.7, 3]}
    level = fd.Level(-1.5, 1, mean=-1.5, **{k: float(rng.choice(v)) for k, v in choices.items()})
    detector = fd.LevelFilter(fd.LevelSystem({"x": level}), deadline(steps))
    runs = fd.simulate(jax.random.key(seed), detector.system, None, steps=150, runs=40)
    ys = np.array(runs.observations, float)
    ys[:, 60 : 60 + rng.integers(40)] = np.nan
    ys = ys[np.nanmax(np.abs(ys), 1) < 25][:12]
    p = np.array([detector.run(y).p_fault for y in ys])
    return level, detector, ys[(p * (1 - p)).sum(1).argmax()]


@pytest.mark.parametrize(("logs", "steps"), [thorough(24, 0), thorough(24, 6)])
def test_both_directions_agree_with_a_lattice(logs, steps):
    covered, worst = [], []
    for seed in range(logs):
        level, detector, ys = doubtful_log(seed + 100 * steps, steps)
        *truths, log_likelihood = exact(level, ys, steps)
        traces = detector.run(ys), detector.smooth(ys)
        misses = np.abs([trace.p_fault for trace in traces] - np.array(truths))
        covered.append((misses <= [trace.error for trace in traces]).mean(1))
        worst.append(misses.max(1))
        assert abs(traces[0].log_likelihood - log_likelihood) < 1.5
    assert (np.mean(covered, 0) >= 0.95).all() and (np.median(worst, 0) < [0.06, 0.03]).all()


@pytest.mark.slow
def test_normal_levels_with_trends_and_inputs_agree_with_the_kalman_filter():
    a = fd.Level(0, 1, 0.5, 0.05, turn=0.03, fade=0.1, pull=0.02, gains={"heat": 0.1})
    plant = fd.LevelSystem({"b": fd.Level(0, 1, 0.3, 0.2, drift=0.01), "a": a}, ["heat"])
    monitor, us = fd.Monitor([("ok", "a - b < 1.6", "ok")]), {"heat": np.arange(120) // 30 % 2}
    runs = fd.simulate(jax.random.key(0), plant, None, us, runs=16)
    ys = np.array(
        runs.observations[np.abs((runs.states[..., 1] - runs.states[..., 0]).max(1) - 1.6).argmin()]
    )
    ys[40:50, 0] = ys[45:60, 1] = np.nan
    for method in "run", "smooth":
        ours, truth = (
            getattr(kind(plant, monitor), method)(ys, us)
            for kind in (fd.LevelFilter, fd.GaussianFilter)
        )
        assert ((truth.p_fault > 0.1) & (truth.p_fault < 0.9)).any()
        assert (np.abs(ours.p_fault - truth.p_fault) <= ours.error + truth.error).mean() > 0.95
        np.testing.assert_allclose(ours.mean, truth.mean, atol=0.03)
        np.testing.assert_allclose(ours.std, truth.std, rtol=0.05)
        np.testing.assert_allclose(ours.log_likelihood, truth.log_likelihood, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.thorough
def test_a_trend_with_spikes_and_jumps_is_calibrated_on_its_own_runs():
    level = fd.Level(-2, 0.5, 0.5, 0.02, turn=0.03, fade=0.1, pull=0.01, mean=-2, **WILD)
    detector = fd.LevelFilter(fd.LevelSystem({"x": level}), deadline(5), draws=2048)
    runs = fd.simulate(
        jax.random.key(0), detector.system, detector.requirement, steps=120, runs=400
    )
    ys = np.array(runs.observations)
    ys[:, 50:90] = np.nan
    for trace in detector.run(ys), detector.smooth(ys):
        p, faults = trace.p_fault[:, 95], np.asarray(runs.fault[:, 95])
        for own in p < 0.1, (p >= 0.1) & (p < 0.6), p >= 0.6:
            assert abs((faults - p)[own].sum()) < 3 * np.sqrt((p * (1 - p))[own].sum()) + 0.5
        squares = ((runs.states - trace.mean) / trace.std) ** 2
        assert np.allclose(squares[:, :50].mean((0, 1)), 1, atol=0.12)


def test_a_log_with_a_spike_a_jump_and_a_gap_agrees_with_a_lattice():
    level = fd.Level(-1, 1, 0.5, 0.2, **WILD)
    ys = np.array([-1, -1.2, 7, -0.8, -0.4, 0.3, np.nan, np.nan, -0.2, -0.5, -5, -5.2, 3, -4.8])
    _, smoothed, log_likelihood = exact(level, ys, 2, nodes=800)
    trace = fd.LevelFilter(fd.LevelSystem({"x": level}), deadline(2)).smooth(ys)
    assert smoothed[-1] > 0.05 and np.abs(trace.p_fault - smoothed).max() < 0.02
    assert abs(trace.log_likelihood - log_likelihood) < 0.3


@pytest.mark.slow
def test_a_still_level_far_from_zero_survives_any_spike_or_jump_and_keeps_its_old_doubt(tmp_path):
    plant = fd.LevelSystem({"x": fd.Level(1e7, 1, 0.5, 0.01, **WILD)})
    detector = fd.filter_for(plant, fd.Monitor([("ok", "x < 10000020", "ok")]))
    ys = np.random.default_rng(0).normal(0, 0.5, 900)
    ys[20], ys[100:106], ys[880:] = 1e3, 20, ys[880:] + 500
    trace = detector.run(1e7 + ys)
    assert trace.p_fault[99] < 0.01 and 0.3 < trace.p_fault[110] < 0.7 < trace.p_fault[882]
    assert np.ptp(trace.p_fault[700:870]) < 0.02 and abs(trace.mean[-1] - 1e7 - 500) < 0.5

    assert detector.run([1e7, np.inf, 1e7], on_error="skip").status.tolist() == [0, 1, 0]

    fd.save_state(tmp_path / "state", detector, detector.run(1e7 + ys[:103]).state)
    rest = detector.run(1e7 + ys[103:], state=fd.load_state(tmp_path / "state", detector))
    np.testing.assert_allclose(rest.p_fault, trace.p_fault[103:], atol=1e-9)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"noise": 0}, "above 0"),
        ({"pull": 2}, "from 0 to 1"),
        ({"spike_rate": 0.1}, "both `spike_rate` and `spike_size`"),
        ({"gains": {"heat": 1}}, "add to `inputs`"),
        ({"drift": np.nan}, "finite"),
    ],
)
def test_a_level_that_makes_no_sense_is_refused(change, cause):
    with pytest.raises(ValueError, match=cause):
        fd.LevelSystem({"x": fd.Level(0, 1, 1, 1)._replace(**change)})
