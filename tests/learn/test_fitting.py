import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import optimize

import jaxfd as fd
from jaxfd.learn.optimising import TOLERANCE, descend, minimise, starting
from tests.compilations import count_compilations
from tests.continuous.linear_plants import Matrices

TRUTH = {"a": 0.8, "b": 1.0, "q": 0.3, "noise": 0.5}
PLANT = fd.LinearSystem(
    A=lambda u, p: p["a"] * p["b"],
    C=1,
    Q=lambda u, p: p["q"],
    R=lambda u, p: p["noise"] ** 2,
    initial=dist.Normal(0.0, 1.0),
    params=TRUTH,
)


def matrices(a, noise, q):
    return Matrices(*np.reshape([a, q, 1, noise**2], (4, 1, 1)), np.zeros(1), np.eye(1))


@pytest.mark.slow
def test_logs_of_two_lengths_give_the_optimum_and_the_errors_of_a_plain_kalman_filter():
    rng = np.random.default_rng(0)
    logs = [matrices(0.8, 0.5, 0.3).simulate(rng, steps)[1][:, 0] for steps in (1030, 90)]
    logs[1][20:30] = np.nan
    detector = fd.GaussianFilter(PLANT.with_params(a=-0.2, q=20.0, noise=0.01), None)
    given = [log[:, 0] for log in logs]
    found = fd.fit(detector, given, fixed=["b"])
    at, errors = found.to_frame().drop("b").to_numpy().T

    def loss(x):
        return -sum(matrices(*x).kalman(log)[2] for log in logs)

    nudges = np.diag(errors / 10)
    centre = loss(at)
    assert found.converged and found.log_likelihood == pytest.approx(-centre, abs=1e-6)
    ups, downs = (np.array([loss(at + side * h) for h in nudges]) for side in (1, -1))
    assert np.abs(ups - downs).max() < 2e-3
    cross = np.array(
        [
            [loss(at + h + k) if i < j else 0 for j, k in enumerate(nudges)]
            for i, h in enumerate(nudges)
        ]
    )
    curvature = np.triu(cross - ups - ups[:, None] + centre, 1)
    curvature = curvature + curvature.T + np.diag(ups + downs - 2 * centre)
    np.testing.assert_allclose(np.diag(np.linalg.inv(curvature)) ** 0.5 / 10, 1, rtol=0.05)
    assert found.errors["b"] == 0 and found.detector.params["q"] == found.params["q"]

    with count_compilations() as compiled, pytest.warns(fd.FitWarning, match="not converged"):
        assert not fd.fit(detector.with_params(q=9.0), given, fixed=["b"], max_steps=1).converged
    assert not compiled
    with pytest.warns(fd.FitWarning, match="not identified: a, b"):
        tangled = fd.fit(detector, given)
    assert tangled.errors["q"] == pytest.approx(found.errors["q"], rel=0.02)
    with pytest.warns(fd.FitWarning, match="not identified: a"):
        bounded = fd.fit(detector, given, fixed=["b"], constraints={"a": (-1, 0.5)})
    assert bounded.params["a"] == pytest.approx(0.5, abs=1e-3)


@pytest.mark.slow
@pytest.mark.thorough
def test_a_grid_recovers_heavy_tailed_parameters_from_a_start_that_needs_more_nodes(precision):
    truth = {"leak": 0.1, "step": 0.6, "noise": 0.4}
    tank = fd.System(
        dist.Delta(0.0),
        lambda x, u, p: dist.Normal(x - p["leak"] * x + u, p["step"]),
        lambda x, u, p: dist.StudentT(3.0, x, p["noise"]),
        params=truth,
    )
    us = np.arange(400) // 9 % 2
    ys = np.array(fd.simulate(jax.random.key(0), tank, None, us).observations)
    ys[100:130] = np.nan
    found = fd.fit(fd.GridFilter(tank.with_params(step=1.5, noise=1.5), None, (-10, 20)), ys, us)
    assert found.converged
    assert all(abs(found.params[k] - truth[k]) < 3 * found.errors[k] < truth[k] for k in truth)


def test_the_search_finds_a_curved_valley_behind_a_wall_of_nan():
    def loss(x):
        return (optimize.rosen(x), optimize.rosen_der(x)) if x[1] > -0.2 else (np.nan, x * np.nan)

    at = descend(loss, starting(loss, np.array([-1.2, 1.0])), np.eye(2), TOLERANCE, 500)
    found = minimise(loss, at, np.zeros(2), np.ones(2), 500)
    assert found.converged and np.allclose(found.descent.point, 1, atol=0.02)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"fixed": ["nois"]}, "Did you mean 'noise'"),
        ({"fixed": [*TRUTH]}, "nothing to fit"),
        ({"constraints": {"a": (0, 0.5)}}, "not inside its constraint"),
        ({"constraints": {"a": "positive"}}, "must be a pair"),
    ],
)
def test_wrong_arguments_are_refused(options, cause):
    with pytest.raises(ValueError, match=cause):
        fd.fit(fd.GaussianFilter(PLANT, None), np.zeros(9), **options)


@pytest.mark.slow
@pytest.mark.thorough
def test_a_mean_far_from_zero_has_the_error_of_a_mean():
    plant = fd.LinearSystem(
        A=0,
        C=0,
        Q=1,
        R=lambda u, p: p["sd"] ** 2,
        d=lambda u, p: p["mean"],
        initial=0.0,
        params={"mean": 1e6, "sd": 1.0},
    )
    ys = np.random.default_rng(0).normal(1e6, 0.1, 500)
    found = fd.fit(fd.GaussianFilter(plant, None), ys)
    assert found.params == pytest.approx({"mean": ys.mean(), "sd": ys.std()}, abs=1e-4)
    assert found.errors == pytest.approx(
        {"mean": ys.std() / 500**0.5, "sd": ys.std() / 1000**0.5}, rel=0.01
    )
