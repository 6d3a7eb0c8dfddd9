"""The Gaussian filter against a plain Kalman filter, and against exact draws of whole paths."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import stats

import jaxfd as fd
from tests.continuous.linear_plants import deadline, rod, too_long, tracker, wear
from tests.continuous.models import always
from tests.marks import thorough


def log_of(plant, steps, seed=1):
    ys = plant.simulate(np.random.default_rng(seed), steps)[1][:, 0]
    ys[5, 0] = ys[9] = np.nan
    return ys


def assert_is_kalman(trace, plant, ys, tolerance):
    mean, std, total = plant.kalman(ys)
    assert np.abs((trace.mean - mean) / std).max() < tolerance
    np.testing.assert_allclose(trace.std, std, tolerance)
    assert trace.log_likelihood == pytest.approx(total, abs=5 * tolerance)


def test_a_plain_filter_with_singular_noise_and_gaps(precision):
    plant = rod(8, sources=2)
    trace = fd.GaussianFilter(plant.system(), None).run(ys := log_of(plant, 60))
    assert_is_kalman(trace, plant, ys, 1e-4 if precision == "float32" else 1e-10)


def test_a_vague_start_and_a_far_origin_lose_no_digits():
    vague = tracker()._replace(covariance=1e8 * np.eye(4), r=0.01 * np.eye(2), mean=np.full(4, 1e3))
    ys = log_of(vague, 30)
    assert_is_kalman(fd.GaussianFilter(vague.system(), None).run(ys), vague, ys, 1e-4)


@pytest.mark.parametrize(
    ("plant", "watched", "wait", "steps"),
    [
        (wear(), 1, 0, 300),
        pytest.param(wear(0.0), 0, 3, 250, marks=pytest.mark.slow),
        (rod(8, 0.1, 2), 3, 5, 90),
        thorough(rod(30, 0.001, 3), 15, 10, 160),
    ],
    ids=["a constant", "no noise", "singular noise", "a slow mode"],
)
@pytest.mark.optimised
def test_the_error_covers_the_difference_from_exact_draws(plant, watched, wait, steps):
    ys = log_of(plant, steps)
    ends = [steps // 3, 2 * steps // 3, steps]
    draws = [plant.draws(ys[:end], [watched])[..., 0] for end in ends]
    limits = np.quantile(draws[-1], np.linspace(0.5, 1, 60) ** 0.3)
    limit = min(limits, key=lambda c: abs(too_long(draws[-1][:1000] > c, wait) - 0.5))
    trace = fd.GaussianFilter(plant.system(), deadline(f"x[{watched}] > {limit}", wait)).run(ys)
    exact, at = np.array([too_long(each > limit, wait) for each in draws]), np.array(ends) - 1
    assert 0.1 < exact[-1] < 0.9 and trace.error.max() <= 0.02
    assert (np.abs(trace.p_fault[at] - exact) < trace.error[at]).all()
    assert_is_kalman(trace, plant, ys, 2e-3)


@pytest.mark.optimised
@pytest.mark.slow
@pytest.mark.thorough
def test_a_constant_beside_curved_signals_live_and_through_a_file(tmp_path):
    """The lag starts too short, and grows as the readings come."""
    plant = wear(0.03)
    system = plant.system(signals=lambda x, u: {"square": x[0] ** 2, "rate": x[1]})
    ys = log_of(plant, 40, seed=4)
    level, rate = np.moveaxis(plant.draws(ys, [0, 1]), -1, 0)
    most, fastest = np.quantile((level**2).max(1), 0.6), np.quantile(rate, 0.7)
    monitors = {
        "both": always(f"square < {most} & rate < {fastest}"),
        "rate": always("rate < 0.01"),
    }
    detector = fd.GaussianFilter(system, monitors, lag=4)
    state = detector.init()
    for k, y in enumerate(ys):
        state, step = detector.step(state, y)
        if k == 30:
            fd.save_state(tmp_path / "state", detector, state)
            state = fd.load_state(tmp_path / "state", detector)
    exact = ((level**2 >= most) | (rate >= fastest)).any(1).mean()
    assert step.p_fault["both"] == pytest.approx(exact, abs=0.02)
    assert len(state.belief.past.occasions.counted) > 4
    ahead = detector.forecast(detector.reset(state, "both"), steps=1)
    mean, std, _ = plant.kalman(np.vstack([ys, [np.nan]]))
    assert ahead.p_fault["rate"][0] == pytest.approx(
        stats.norm.sf(0.01, mean[-1, 1], std[-1, 1]), abs=0.02
    )
    assert ahead.p_fault["both"][0] != step.p_fault["both"]


def test_a_lag_that_cannot_grow_is_reported():
    slow = fd.LinearSystem(A=1, C=1, Q=1e-4, R=1, initial=dist.Normal(0.0, 0.3))
    trace = jax.jit(fd.GaussianFilter(slow, always("x < 0.1"), 512, lag=4).run)(np.zeros(8))
    assert trace.status.tolist() == [0] * 4 + [fd.Status.LAG_TOO_SHORT] * 4


@pytest.mark.slow
def test_a_constant_that_an_input_resets_is_not_taken_for_one():
    plant = fd.LinearSystem(A=lambda u: u != 7, C=1, Q=0, R=1, initial=dist.Normal(0.0, 1.0))
    trace = fd.GaussianFilter(plant, always("x < 0.5")).run(np.full(3, np.nan), [0, 7, 0])
    np.testing.assert_allclose(trace.p_fault, stats.norm.sf(0.5), atol=0.02)


@pytest.mark.slow
def test_exact_sensors_spikes_and_a_state_that_overflows():
    plant = fd.LinearSystem(A=2, C=[[1.0], [1]], Q=1, R=[0, 1], initial=0.0)
    detector = fd.GaussianFilter(plant, always("x < 2"), 64, on_error="skip")
    trace = detector.run([[0, 0.3], [1, np.nan], [-9999, 0], [30, 30]])
    assert trace.status.tolist() == [0, 0, fd.Status.IMPOSSIBLE_READING, 0]
    np.testing.assert_allclose([trace.mean, trace.std], [[0, 1, 2, 30], [0, 0, 1, 0]], atol=1e-5)
    ahead = detector.forecast(trace.state, steps=200)
    assert not ahead.status.any() and ahead.p_fault[-1] == 1


@pytest.mark.slow
def test_a_state_that_overflows_without_failing_is_no_fault():
    plant = fd.LinearSystem(A=4, C=1, Q=1, R=1, initial=0.0)
    detector = fd.GaussianFilter(plant, always("x < 5"), 1024, on_error="nan")
    ahead = detector.forecast(detector.init(), steps=600)
    assert ahead.p_fault[200] == pytest.approx(0.5, abs=0.05)
    assert np.nanmax(ahead.p_fault) < 0.55 and ahead.status[-1] == fd.Status.IMPRECISE


@pytest.mark.parametrize(
    "start", [1.0, pytest.param(1e5, marks=pytest.mark.slow)], ids=["covariances", "roots"]
)
@pytest.mark.slow
def test_the_gradient_of_the_likelihood(start):
    def plant_of(noise, sensor):
        q = noise * np.outer([1, 2, 0, 1], [1, 2, 0, 1])
        return tracker()._replace(q=q, r=sensor * np.eye(2), covariance=start * np.eye(4))

    def exact(at):
        return plant_of(*at).kalman(ys)[2]

    at, unit = np.array([0.02, 0.5]), plant_of(1, 1)
    ys = log_of(plant_of(*at)._replace(covariance=np.eye(4)), 40)
    system = unit.system().replace(
        Q=lambda u, p: p["at"][0] * unit.q, R=lambda u, p: p["at"][1], params={"at": at}
    )
    detector = fd.GaussianFilter(system, always("x[0] < 9"))
    value, slope = jax.jit(
        jax.value_and_grad(lambda at: fd.Observations(detector.with_params(at=at)).log_prob(ys))
    )(at)
    assert value == pytest.approx(exact(at), abs=2e-3)
    np.testing.assert_allclose(
        slope, [(exact(at + d) - exact(at - d)) / 2e-5 for d in 1e-5 * np.eye(2)], 5e-3
    )


def test_p_fault_refuses_a_derivative():
    plant = fd.LinearSystem(A=1, C=1, Q=1, R=lambda u, p: p["r"], initial=0.0, params={"r": 1.0})
    detector = fd.GaussianFilter(plant, always("x < 1"), 64)
    with pytest.raises(ValueError, match="no useful derivative"):
        jax.grad(lambda r: detector.with_params(r=r).run(np.zeros(3)).p_fault[-1])(1.0)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"initial": dist.Uniform()}, "`initial` is not normal"),
        ({"transition": lambda x, u: dist.Normal(jnp.tanh(x))}, "mean of a transition"),
        ({"observation": lambda x, u: dist.Normal(x, 1 + x**2)}, "noise of a sensor depends"),
        ({"observation": lambda x, u: [dist.Normal(x), dist.Cauchy(x)]}, "sensor is not normal"),
        ({"after_fault": lambda x, u: dist.Normal(x)}, "after_fault"),
    ],
)
def test_other_plants_are_refused_with_the_cause(changes, cause):
    plant = fd.LinearSystem(A=1, C=1, Q=1, R=1, initial=0.0).replace(**changes)
    with pytest.raises(ValueError, match=cause):
        fd.GaussianFilter(plant, always("x < 1"))


@pytest.mark.slow
def test_readings_that_contradict_the_model_still_revise_a_step_that_seemed_safe():
    """A level falls steadily, so its first step is its highest. The later readings lift it."""
    plant = fd.LinearSystem(A=1, b=-0.1, C=1, Q=1e-8, R=1, initial=dist.Normal(0.0, 0.1))
    ys = np.where(np.arange(40) < 10, 0.0, 7.0) - 0.1 * np.arange(40)
    detector = fd.GaussianFilter(plant, always("x < 1.4"), 1024, lag=4, on_error="nan")
    trace, resumed = detector.run(ys), detector.run(ys[10:], state=detector.run(ys[:10]).state)
    assert resumed.status[-1] == fd.Status.LAG_TOO_SHORT
    exact = stats.norm.sf(1.4, 210 / 140, 140**-0.5)
    assert trace.p_fault[-1] == pytest.approx(exact, abs=0.04)
