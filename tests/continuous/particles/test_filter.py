"""What the particle filter does where a plain bootstrap filter is quietly wrong."""

import jax
import numpy as np
import numpyro.distributions as dist
import pytest

import jaxfd as fd
from tests.continuous.models import always, room
from tests.continuous.references import Linear

RUNS = 16


@pytest.fixture(scope="module")
def walk():
    """A random walk whose inputs are the sizes of its two noises."""
    system = fd.System(
        0.0,
        lambda x, u: dist.Normal(x, u[0]),
        lambda x, u: dist.Normal(x, u[1]),
        example_input=np.ones(2),
    )
    return fd.ParticleFilter(system, always("x < 3.5"), key=jax.random.key(0), on_error="nan")


def both(walk, ys, process, sensor, runs=RUNS):
    trace = walk.run(np.tile(ys, (runs, 1)), np.tile([process, sensor], (len(ys), 1)))
    return trace, Linear(1.0, np.zeros(len(ys)), process**2, 1, sensor**2, 0.0, 0.0)


@pytest.mark.optimised
def test_a_reading_four_standard_deviations_out(walk):
    ys = np.array([0, 0, 4 * 2.5**0.5])
    trace, kalman = both(walk, ys, 1.0, 1.0)
    errors = trace.p_fault[:, -1] - kalman.p_fault(ys, 1, -np.inf, 3.5)[-1]
    assert np.abs(errors).max() < 0.05 and abs(errors.mean()) < 0.012
    assert np.std(errors) < 0.75 / np.sqrt(trace.effective_sample_size[:, -1].mean())
    assert trace.log_likelihood.mean() == pytest.approx(kalman.path(ys)[2], abs=0.03)


@pytest.mark.slow
def test_p_fault_does_not_wander_once_its_cause_is_long_past(walk):
    ys = np.concatenate([[0, 2, 5, 3, 1, -1, -2], np.full(300, -3.0)])
    trace, kalman = both(walk, ys, 1.0, 1.0, runs=4)
    exact = kalman.p_fault(ys[:10], 1, -np.inf, 3.5)[-1]
    assert 0.2 < exact < 0.8
    np.testing.assert_allclose(trace.p_fault[:, 9:], exact, atol=0.03)
    assert np.ptp(np.asarray(trace.p_fault[:, 30:]), axis=1).max() < 2e-3


class Coin(dist.Distribution):
    """Noise that can only be drawn from."""

    def __init__(self, x):
        self.x = x
        super().__init__()

    def sample(self, key, sample_shape=()):
        return self.x + jax.random.rademacher(key, sample_shape)


def test_noise_with_no_density():
    system = fd.System(0.0, lambda x, u: Coin(x), lambda x, u: dist.Normal(x, 1.0))
    detector = fd.ParticleFilter(system, always("x < 1.5"), key=jax.random.key(0))
    trace = detector.run(np.full(5, np.nan))
    np.testing.assert_allclose(trace.p_fault, [0, 0, 1 / 4, 1 / 4, 3 / 8], atol=0.015)


@pytest.mark.slow
def test_a_sensor_a_thousand_times_finer_than_the_process_noise(walk):
    ys = np.array([0, 1.5, 3.5])
    trace, kalman = both(walk, ys, 1.0, 1e-3, runs=2)
    np.testing.assert_allclose(trace.p_fault[:, -1], 0.5, atol=0.08)
    np.testing.assert_allclose(trace.std[:, -1], 1e-3, rtol=0.15)
    np.testing.assert_allclose(trace.log_likelihood, kalman.path(ys)[2], atol=0.2)


@pytest.mark.optimised
@pytest.mark.parametrize(("level", "followed"), [(1.5, True), (6.0, False)])
def test_a_slow_plant_is_followed_into_its_tail_or_reported(walk, level, followed):
    """The weights stay even throughout, since no single reading says much."""
    ys = np.append(np.zeros(40), np.full(15, level))
    trace, kalman = both(walk, ys, 0.05, 1.0, runs=4)
    for means, status in zip(trace.mean, np.asarray(trace.status), strict=True):
        assert status[-1] == (0 if followed else fd.Status.PARTICLES_COLLAPSED)
        used = (status == 0).sum()
        mean, covariance, _ = kalman.path(ys[:used])
        allowed = (0.2 if followed else 0.5) * covariance[-1, -1] ** 0.5
        assert used > 40 and means[used - 1] == pytest.approx(mean[-1], abs=allowed)


@pytest.mark.slow
def test_a_long_run_that_follows_its_model_does_not_collapse(walk):
    rng = np.random.default_rng(0)
    ys = rng.normal(np.cumsum(rng.normal(0, 0.05, 1500)), 1)
    trace, _ = both(walk, ys, 0.05, 1.0, runs=1)
    assert not trace.status.any() and np.median(trace.effective_sample_size) > 2000


@pytest.mark.slow
@pytest.mark.optimised
def test_the_error_covers_the_difference_from_the_grid_with_a_deadline():
    us, system = (1 + np.arange(150)) % 2, room(sensor=2.0, process=1.0)
    waits = [(f"w{k}", "temp < 85", f"w{k + 1}") for k in range(14)]
    monitor = fd.Monitor(waits + [(f"w{k}", "temp >= 85", "w0") for k in range(15)])
    ys = fd.simulate(jax.random.key(1), system, monitor, us, runs=24).observations
    exact = fd.GridFilter(system, monitor, (60, 105)).run(ys, us).p_fault
    trace = fd.ParticleFilter(system, monitor, 2000, key=jax.random.key(0)).run(ys, us)
    off = np.abs(trace.p_fault - exact)
    assert (off <= trace.error).mean() > 0.95 and trace.error.mean() < 20 * off.mean()
