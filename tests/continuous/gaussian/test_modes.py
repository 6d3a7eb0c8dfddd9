"""Fault modes on linear plants, against a Kalman filter for every history and against the grid."""

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import special, stats

import jaxfd as fd
from tests.continuous.linear_plants import deadline, rod

CHANCE = 1e-6


def every_onset(plant, leak, ys):
    """P(leaking) at each step. Row 0 is the sound plant, and row k + 1 a leak from step k."""
    means, logs, covariance, found = plant.mean[None], np.zeros(1), plant.covariance, []
    for y in ys:
        means, logs = np.vstack([means, means[0]]), np.append(logs, logs[0] + np.log(CHANCE))
        logs[0] += np.log1p(-CHANCE)
        both = plant.c @ covariance @ plant.c.T + plant.r
        gain, surprises = np.linalg.solve(both, plant.c @ covariance).T, y - means @ plant.c.T
        logs += stats.multivariate_normal(cov=both).logpdf(surprises)
        means = (means + surprises @ gain.T) @ plant.a.T
        means[1:] += leak
        covariance = plant.a @ (covariance - gain @ both @ gain.T) @ plant.a.T + plant.q
        found.append(special.softmax(logs)[1:].sum())
    return np.array(found), special.logsumexp(logs)


@pytest.mark.optimised
@pytest.mark.slow
@pytest.mark.thorough
def test_a_leak_of_one_in_a_million_is_found():
    plant, leak = rod(4), np.array([0, -0.06, 0, 0])
    hybrid = fd.HybridSystem(
        dist.MultivariateNormal(plant.mean, plant.covariance),
        {"sound": plant.system(), "leaking": plant.system(b=leak)},
        [fd.Edge("sound", "leaking", CHANCE)],
        faults="leaking",
    )
    ys, lost = plant.simulate(np.random.default_rng(0), 500)[1][:, 0], np.zeros(4)
    for k in range(250, 500):
        ys[k] += plant.c @ (lost := plant.a @ lost + leak)
    trace, (exact, total) = fd.GaussianFilter(hybrid, None).run(ys), every_onset(plant, leak, ys)
    assert exact[250] < 1e-3 and exact[-1] > 0.99
    np.testing.assert_allclose(trace.p_fault, exact, 0.03)
    assert (np.abs(trace.p_fault - exact) <= trace.error).mean() > 0.95 and trace.error.max() < 0.01
    assert trace.log_likelihood == pytest.approx(total, abs=0.03)


@pytest.mark.slow
@pytest.mark.optimised
@pytest.mark.thorough
def test_a_bias_that_comes_and_goes_with_outputs_and_a_requirement_on_the_state():
    def mode(bias):
        return fd.LinearSystem(A=0.7, C=1, d=bias, Q=0.3, R=0.2, initial=0.0)

    hybrid = fd.HybridSystem(
        dist.Normal(0.0, 0.5),
        {"true": mode(0.0), "biased": mode(1.5)},
        [
            fd.Edge("true", "biased", lambda x, u: 0.05 * u),
            fd.Edge("biased", "true", 0.1),
            fd.Edge("biased", "true", 0.05, lambda x, u: dist.Normal(0.0, 0.2), emit="click"),
        ],
        initial_mode={"true": 0.8, "biased": 0.2},
    )
    monitors, us = {"hot": deadline("x > 0.8", 2), "off": deadline("biased", 6)}, np.arange(50) % 3
    ys = fd.simulate(jax.random.key(2), hybrid, None, us, runs=4).observations
    exact = fd.GridFilter(hybrid, monitors, (-7, 7)).run(ys, us)
    trace = fd.GaussianFilter(hybrid, monitors, 2048).run(ys, us)
    for name, p_fault in exact.p_fault.items():
        off = np.abs(trace.p_fault[name] - p_fault)
        assert (off <= trace.error[name]).mean() > 0.95 and off.max() < 0.15 < p_fault.max()
    np.testing.assert_allclose(trace.p_mode, exact.p_mode, atol=0.05)
    np.testing.assert_allclose(trace.log_likelihood, exact.log_likelihood, atol=0.15)
