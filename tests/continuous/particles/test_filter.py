"""What the particle filter does where a plain bootstrap filter is quietly wrong."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import special, stats

import jaxfd as fd
from tests.continuous import nonlinear_plants
from tests.continuous.linear_plants import deadline, tracker, wear
from tests.continuous.models import always
from tests.continuous.references import Linear

RUNS, KEY = 16, jax.random.key(0)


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
@pytest.mark.slow
@pytest.mark.thorough
def test_a_reading_four_standard_deviations_out(walk):
    ys = np.array([0, 0, 4 * 2.5**0.5])
    trace, kalman = both(walk, ys, 1.0, 1.0)
    errors = trace.p_fault[:, -1] - kalman.p_fault(ys, 1, -np.inf, 3.5)[-1]
    assert np.abs(errors).max() < 0.05 and abs(errors.mean()) < 0.012
    assert np.std(errors) < 0.75 / np.sqrt(trace.effective_sample_size[:, -1].mean())
    assert trace.log_likelihood.mean() == pytest.approx(kalman.path(ys)[2], abs=0.03)


@pytest.mark.slow
@pytest.mark.thorough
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


@pytest.mark.slow
@pytest.mark.thorough
def test_noise_with_no_density():
    system = fd.System(0.0, lambda x, u: Coin(x), lambda x, u: dist.Normal(x, 1.0))
    detector = fd.ParticleFilter(system, always("x < 1.5"), key=jax.random.key(0))
    trace = detector.run(np.full(5, np.nan))
    np.testing.assert_allclose(trace.p_fault, [0, 0, 1 / 4, 1 / 4, 3 / 8], atol=0.015)


@pytest.mark.slow
@pytest.mark.thorough
def test_a_sensor_a_thousand_times_finer_than_the_process_noise(walk):
    ys = np.array([0, 1.5, 3.5])
    trace, kalman = both(walk, ys, 1.0, 1e-3, runs=2)
    np.testing.assert_allclose(trace.p_fault[:, -1], 0.5, atol=0.08)
    np.testing.assert_allclose(trace.std[:, -1], 1e-3, rtol=0.15)
    np.testing.assert_allclose(trace.log_likelihood, kalman.path(ys)[2], atol=0.2)


@pytest.mark.optimised
@pytest.mark.parametrize(("level", "followed"), [(1.5, True), (6.0, False)])
@pytest.mark.slow
@pytest.mark.thorough
def test_a_slow_plant_is_followed_into_its_tail_or_reported(walk, level, followed):
    """The weights stay even throughout, since no single reading says much."""
    ys = np.append(np.zeros(40), np.full(15, level))
    trace, kalman = both(walk, ys, 0.05, 1.0, runs=4)
    for means, status in zip(trace.mean, np.asarray(trace.status), strict=True):
        assert status[-1] == (0 if followed else fd.Status.PARTICLES_COLLAPSED)
        used = (status == 0).sum()
        mean, covariance, _ = kalman.path(ys[:used])
        allowed = (0.2 if followed else 1.0) * covariance[-1, -1] ** 0.5
        assert used > 40 and means[used - 1] == pytest.approx(mean[-1], abs=allowed)


@pytest.mark.slow
def test_a_long_run_that_follows_its_model_does_not_collapse(walk):
    rng = np.random.default_rng(0)
    ys = rng.normal(np.cumsum(rng.normal(0, 0.05, 1500)), 1)
    trace, _ = both(walk, ys, 0.05, 1.0, runs=1)
    assert not trace.status.any() and np.median(trace.effective_sample_size) > 2000


@pytest.mark.slow
@pytest.mark.optimised
@pytest.mark.thorough
def test_the_error_covers_the_difference_from_the_grid_with_a_deadline_and_after_fault():
    system = fd.System(
        0.0,
        lambda x, u: dist.Normal(0.95 * x, 0.2),
        lambda x, u: dist.Normal(x, 0.8),
        after_fault=lambda x, u: dist.Normal(0.94 * x, 0.21),
    )
    monitor = deadline("x > 0.4", 20)
    ys = fd.simulate(jax.random.key(3), system, monitor, steps=200, runs=12).observations
    exact = fd.GridFilter(system, monitor, (-7, 7)).run(ys).p_fault
    trace = fd.ParticleFilter(system, monitor, 4000, key=KEY).run(ys)
    off = np.abs(trace.p_fault - exact)
    assert (off <= trace.error).mean() > 0.95 and trace.error.mean() < 15 * off.mean()


@pytest.mark.slow
@pytest.mark.optimised
@pytest.mark.parametrize(
    ("plant", "steps"), [(tracker(), 120), (wear(), 400)], ids=["tracker", "wear"]
)
@pytest.mark.thorough
def test_little_noise_or_none_does_not_collapse_it(plant, steps):
    ys = plant.simulate(np.random.default_rng(0), steps, 3)[1].swapaxes(0, 1)
    trace = fd.ParticleFilter(plant.system(), None, key=KEY).run(ys)
    mean, std, total = map(np.array, zip(*map(plant.kalman, ys), strict=True))
    assert np.sqrt(np.mean(((trace.mean - mean) / std) ** 2)) < 0.1
    np.testing.assert_allclose(trace.std[:, -1], std[:, -1], 0.1)
    np.testing.assert_allclose(trace.log_likelihood, total, atol=1)


@pytest.mark.slow
@pytest.mark.optimised
@pytest.mark.thorough
def test_renewal_does_not_blur_a_constant_of_unknown_sign():
    def move(x, u):
        return dist.Normal(x.at[0].set(0.8 * x[0] + 0.1 * x[1] ** 2), jnp.array([0.1, 0]))

    system = fd.System(dist.Normal(np.zeros(2)), move, lambda x, u: dist.Normal(x[0], 0.2))
    ys = fd.simulate(jax.random.key(3), system, None, steps=200).observations
    values = np.linspace(-4, 4, 8001)
    mean, variance, logs = 0 * values, 1.0, stats.norm.logpdf(values)
    for y in np.asarray(ys):
        logs += stats.norm.logpdf(y, mean, (variance + 0.04) ** 0.5)
        gain = variance / (variance + 0.04)
        mean, variance = 0.8 * (mean + gain * (y - mean)) + 0.1 * values**2, 0.0256 * gain + 0.01
    limit = values[np.searchsorted(np.cumsum(special.softmax(logs)), 0.92)]
    trace = fd.ParticleFilter(system, always(f"abs(x[1]) < {limit}"), key=KEY).run(
        np.tile(ys, (4, 1))
    )
    assert (np.abs(trace.p_fault[:, -1] - 0.16) < trace.error[:, -1]).all()
    assert trace.p_fault[:, -1].mean() == pytest.approx(0.16, abs=0.05)


@pytest.mark.slow
@pytest.mark.optimised
@pytest.mark.thorough
def test_a_chaotic_plant_of_eight_states():
    system = nonlinear_plants.weather()
    runs = fd.simulate(jax.random.key(5), system, None, steps=40, runs=6)
    trace = fd.ParticleFilter(system, None, key=KEY).run(runs.observations)
    assert np.sqrt(np.mean(((trace.mean - runs.states) / trace.std) ** 2)) == pytest.approx(
        1, abs=0.15
    )


@pytest.mark.slow
@pytest.mark.parametrize("drawable", [True, False])
@pytest.mark.thorough
def test_a_rare_jump_is_found_or_reported(drawable):
    kind = dist.Categorical(jnp.array([1 - 1e-5, 1e-5]))

    def move(x, u):
        jumpy = dist.MixtureSameFamily(kind, dist.Normal(0.99 * x, jnp.array([0.1, 3.0])))
        return jumpy if drawable else Coin(0.99 * x)

    system = fd.System(dist.Normal(0.0, 0.5), move, lambda x, u: dist.StudentT(3.0, x, 0.2))
    ys = np.append(np.zeros(4), (5 if drawable else 50) * 0.99 ** np.arange(6))
    trace = fd.ParticleFilter(system, always("x < 4"), key=KEY, on_error="nan").run(ys)
    assert (
        trace.p_fault[-1] > 0.99 if drawable else trace.status[-1] == fd.Status.PARTICLES_COLLAPSED
    )


@pytest.mark.slow
@pytest.mark.thorough
def test_what_has_failed_in_a_forecast_stays_failed_when_it_overflows():
    def grow(x, u):
        return dist.Normal(x + 0.01 * x**1.6, 0.01)

    system = fd.System(dist.Normal(9.0, 0.05), grow, lambda x, u: dist.Normal(x, 0.15))
    detector = fd.ParticleFilter(system, always("x < 49.8"), 256, key=KEY)
    ahead = detector.forecast(detector.init(), steps=120)
    assert ahead.p_fault[-1] == pytest.approx(1) and ahead.mean[-1] > 1e9
