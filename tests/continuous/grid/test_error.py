"""The grid's measure of its own error, and what it does when that is too large."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import stats

import jaxfd as fd
from tests.continuous.models import always, room, room_case, room_monitor
from tests.continuous.references import Linear

NOTHING = np.full(4, np.nan)


def covers(trace, exact, slack=0.0):
    assert (
        np.abs(trace.p_fault - exact) <= trace.error + slack
    ).all() and trace.error.max() <= 1e-3


def gauss_filter(ys, limit):
    """P(x has passed the limit) for `WALK`, on Gauss-Legendre nodes in float64."""
    t, w = np.polynomial.legendre.leggauss(70)
    x = np.append(limit - 4.5 * (1 - t), limit + 1.5 * (1 + t))
    w = np.append(4.5 * w, 1.5 * w)
    kernel = w * stats.norm.pdf(x, 0.8 * x[:, None], 0.5)
    mass, found = np.outer([1, 0], w * stats.norm.pdf(x, 0, 0.5)), []
    for y in ys:
        safe, faulty = mass * np.exp(-((y - x) ** 2) / 0.32)
        mass = np.stack([safe * (x < limit), faulty + safe * (x > limit)]) / (safe + faulty).sum()
        found.append(mass[1].sum())
        mass = mass @ kernel
    return np.array(found)


WALK = fd.System(
    dist.Normal(0.0, 0.5), lambda x, u: dist.Normal(0.8 * x, 0.5), lambda x, u: dist.Normal(x, 0.4)
)


@pytest.fixture(scope="module")
def walker():
    return fd.GridFilter(WALK, always("x < 3.25"), (-6, 7))


def test_small_probabilities_are_right_in_relative_terms(walker):
    ys = np.linspace(0.7, 3.0, 40)
    exact, trace = gauss_filter(ys, 3.25), walker.run(ys)
    assert exact[0] < 1e-13 and exact[-1] > 0.01
    covers(trace, exact)
    np.testing.assert_allclose(trace.p_fault, exact, rtol=1e-3, atol=1e-15)


@pytest.mark.slow
def test_small_probabilities_are_right_on_cells_too():
    plant = fd.System(0.0, lambda x, u: dist.Laplace(0 * x, 0.3), lambda x, u: dist.Normal(x))
    trace = fd.GridFilter(plant, always("x < 8"), (-12, 12)).run(NOTHING)
    np.testing.assert_allclose(trace.p_fault, np.arange(4) * stats.laplace.sf(8, 0, 0.3), 1e-3)


@pytest.mark.slow
@pytest.mark.optimised
@pytest.mark.thorough
def test_200_000_steps_near_a_limit(walker):
    ys = 1.85 + 0.25 * np.random.default_rng(0).uniform(-1, 1, 200_000)
    exact, trace = gauss_filter(ys, 3.25), walker.run(ys)
    assert 0.1 < exact[-1] < 0.9
    covers(trace, exact)


@pytest.mark.slow
def test_a_higher_accuracy_takes_more_nodes_and_wider_floats():
    ys, us, exact = room_case()
    trace = fd.GridFilter(room(), room_monitor(), (65, 100), accuracy=1e-6).run(ys, us)
    assert trace.error.max() < 1e-6 and trace.p_fault.dtype == np.float64
    np.testing.assert_allclose(trace.p_fault, exact, atol=2e-6)


@pytest.mark.slow
@pytest.mark.optimised
def test_a_large_batch_gets_a_leaner_grid_that_still_measures_its_error():
    ys, us, exact = room_case()
    detector = fd.GridFilter(room(), room_monitor(), (65, 100))
    more = fd.simulate(jax.random.key(0), room(), None, us, runs=1400).observations
    trace = detector.run(np.vstack([ys, more]), us)
    covers(trace._replace(p_fault=trace.p_fault[:3], error=trace.error[:3]), exact, 1e-7)
    state = jax.tree.map(lambda leaf: leaf[0], trace.state)
    assert state.belief.mass[0][0].shape[-1] < 0.75 * detector.points[0]


@pytest.mark.slow
@pytest.mark.thorough
def test_too_few_points_fail_under_jit_and_are_refined_outside_it():
    ys, us = [80, 82, 80.8], np.array([1, 0, 1])
    detector = fd.GridFilter(room(sensor=0.15), always("temp < 82.1"), (65, 100), points=40)
    assert jax.jit(detector.run)(np.array(ys), us).status.tolist() == [0, 3, 3]
    exact = Linear(0.9, 7 + 3 * us, 0.4, 1, 0.15**2, 80.0, 0.0).p_fault(ys, 1, -np.inf, 82.1)
    np.testing.assert_allclose(detector.run(ys, us).p_fault, exact, atol=1e-4)
    assert detector.refined(ys, us).points[0] > 200 and detector.points == (40,)


@pytest.fixture(scope="module")
def calming():
    """Its noise is ten times narrower at one input, which no look beforehand would try."""

    def move(x, u):
        return dist.Normal(x / 2, jnp.where(u == 7, 0.1, 1.0))

    plant = fd.System(dist.Normal(), move, lambda x, u: dist.Normal(x, 1.0))
    ys, us = np.array([0.1, 0.4, 0.9, 0.3, 0.5]), np.array([0, 0, 7, 0, 0])
    path = Linear(0.5, np.zeros(5), np.where(us == 7, 0.01, 1)[:, None, None], 1, 1, 0.0, 1.0)
    return fd.GridFilter(plant, always("x < 0.8"), (-7, 7)), ys, us, path.p_fault(ys, 1, -20, 0.8)


@pytest.mark.slow
def test_one_run_of_a_batch_has_the_grid_refined(calming):
    detector, ys, us, exact = calming
    trace = detector.run(np.tile(ys, (12, 1)), np.outer(np.arange(12) == 10, us))
    np.testing.assert_allclose(trace.p_fault[10], exact, atol=1e-4)


@pytest.mark.slow
def test_a_live_run_goes_over_to_a_finer_grid_and_is_saved_on_it(calming, tmp_path):
    detector, ys, us, exact = calming
    state = detector.init()
    for y, u, expected in zip(ys, us, exact, strict=True):
        fd.save_state(tmp_path / "state", detector, state)
        state, step = detector.step(fd.load_state(tmp_path / "state", detector), y, u)
        assert step.status == 0 and step.p_fault == pytest.approx(expected, abs=1e-4)


@pytest.mark.slow
@pytest.mark.thorough
def test_a_tail_that_a_tiles_window_would_cut():
    def move(x, u):
        return dist.Normal(x, jnp.where(u == 7, 1.5, 0.05))

    plant = fd.System(dist.Normal(0.0, 0.1), move, lambda x, u: dist.Normal(x, 1.0))
    trace = fd.GridFilter(plant, always("x < 8"), (-14, 14)).run(NOTHING[:2], [7, 0])
    assert trace.p_fault[1] == pytest.approx(stats.norm.sf(8, 0, np.hypot(0.1, 1.5)), rel=0.01)


@pytest.mark.slow
def test_a_jump_inside_a_host_callback():
    def move(x, u):
        side = jax.pure_callback(
            lambda d: np.sign(np.asarray(d)), x, x - 0.37, vmap_method="expand_dims"
        )
        return dist.Normal(side, 0.5)

    plant = fd.System(dist.Normal(), move, lambda x, u: dist.Normal(x, 1.0))
    trace = fd.GridFilter(plant, None, (-7, 7)).run(NOTHING[:2])
    assert trace.mean[1] == pytest.approx(1 - 2 * stats.norm.cdf(0.37), abs=1e-4)


@pytest.mark.slow
@pytest.mark.thorough
def test_a_bump_between_the_nodes_that_moves_with_the_input():
    def sensor(x, u):
        return dist.Normal(jnp.exp(-(((x - u) / 0.02) ** 2)), 0.1)

    plant, x = fd.System(dist.Normal(), lambda x, u: dist.Normal(), sensor), np.arange(-7, 7, 1e-4)
    weight = stats.norm.pdf(x) * stats.norm.pdf(0.9, np.exp(-(((x + 1.63) / 0.02) ** 2)), 0.1)
    trace = fd.GridFilter(plant, always("x > -1"), (-7, 7)).run([0.9], [-1.63])
    assert trace.p_fault[0] == pytest.approx(1, abs=1e-3)
    assert trace.log_likelihood == pytest.approx(np.log(weight.sum() * 1e-4), abs=0.01)


@pytest.mark.slow
@pytest.mark.thorough
def test_a_fault_too_rare_for_the_floats_that_readings_then_prove():
    plant = fd.System(
        dist.Normal(),
        lambda x, u: dist.Normal(),
        lambda x, u: dist.Normal(x, 0.5),
        after_fault=lambda x, u: dist.Normal(3.0),
    )
    trace = fd.GridFilter(plant, always("x < 9"), (-8, 12), on_error="nan").run([0, 0, *[3.0] * 60])
    assert trace.p_fault[-1] == pytest.approx(1, abs=1e-3)


@pytest.mark.slow
@pytest.mark.thorough
def test_dynamics_that_jump_across_a_slanted_boundary():
    def move(x, u):
        return dist.Normal(jnp.where(x[0] - x[1] > 0.5, 1.0, -1.0) * jnp.ones(2))

    plant = fd.System(dist.Normal(np.zeros(2)), move, lambda x, u: dist.Normal(x[0]))
    trace = fd.GridFilter(plant, None, [(-7, 7)] * 2).run(NOTHING[:2])
    np.testing.assert_allclose(trace.mean[1], 1 - 2 * stats.norm.cdf(0.5 / 2**0.5), atol=1e-4)


@pytest.mark.slow
def test_a_gradient_follows_the_edge_of_a_sensor():
    def log_likelihood(width):
        plant = WALK.replace(observation=lambda x, u: dist.Uniform(x - width, x + width))
        return fd.GridFilter(plant, None, (-6, 6), points=64).likelihood(np.array([0.3]))[0]

    def exact(width):
        return np.log(np.diff(stats.norm.cdf([0.3 - width, 0.3 + width], 0, 0.5))[0] / (2 * width))

    slope = (exact(0.5001) - exact(0.4999)) / 2e-4
    assert jax.jit(jax.grad(log_likelihood))(0.5) == pytest.approx(slope, rel=0.01)
