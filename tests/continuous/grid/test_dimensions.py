import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest

import jaxfd as fd
from tests.continuous.models import always
from tests.continuous.references import Linear, by_sampling

A = np.array([[0.7, 0.2], [0.1, 0.75]])
YS = np.array([[0.2, -0.1], [0.6, np.nan], [1.0, -0.3], [np.nan, np.nan], [0.2, 0.9]])


def sensor(x, u):
    return dist.Normal(x, 0.5)


def integrator_chain():
    system = fd.System(
        initial=np.array([7.931165, 0.0]),
        transition=lambda x, u: dist.MultivariateNormal(
            jnp.array([x[0] + 0.1 * x[1] + 0.005 * u, x[1] + 0.1 * u]), 0.01 * np.eye(2)
        ),
        observation=lambda x, u: dist.Normal(x[0], 1.0),
    )
    box = "max(abs(x[0]), abs(x[1])) <= {}".format
    tube = [(f"s{k}", box(8 if k == 5 else 10), f"s{k + 1}") for k in range(6)]
    return system, fd.Monitor([*tube, ("s6", "true", "s6")])


@pytest.mark.slow
@pytest.mark.optimised
@pytest.mark.thorough
def test_the_integrator_chain_stays_in_its_tube():
    system, tube = integrator_chain()
    nothing, us = np.full(6, np.nan), np.full(6, -1.0)
    grid = fd.GridFilter(system, tube, [(-11, 11), (-3, 3)]).run(nothing, us)
    assert 1 - grid.p_fault[-1] == pytest.approx(0.8001, abs=3e-4)
    particles = fd.ParticleFilter(system, tube, 200_000, key=jax.random.key(0)).run(nothing, us)
    assert 1 - particles.p_fault[-1] == pytest.approx(0.8001, abs=3 * (0.16 / 200_000) ** 0.5)


@pytest.mark.parametrize(("correlation", "slope"), [(0.6, -0.13)])
@pytest.mark.slow
@pytest.mark.thorough
def test_a_slanted_boundary_that_moves_with_the_input(correlation, slope):
    q = 0.16 * np.array([[1, correlation], [correlation, 1]])
    system = fd.System(
        dist.Normal(np.zeros(2), 0.4),
        lambda x, u: dist.MultivariateNormal(A @ x, q),
        sensor,
        signals=lambda x, u: {"t1": x[0], "t2": x[1], "gap": 0.9 + u},
    )
    us = np.array([0, 0, 0.13, 0.2, -0.1])
    monitor = always("abs(t1 + slope * t2) < gap", slope=slope)
    trace = fd.GridFilter(system, monitor, [(-4, 4), (-4, 4)]).run(YS, us)
    reference = Linear(A, np.zeros(5), q, np.eye(2), np.eye(2) / 4, np.zeros(2), 0.16 * np.eye(2))
    np.testing.assert_allclose(
        trace.p_fault, reference.p_fault(YS, [1, slope], -0.9 - us, 0.9 + us), atol=5e-4
    )
    mean, covariance, log_likelihood = reference.path(YS)
    np.testing.assert_allclose(trace.log_likelihood, log_likelihood, atol=1e-3)
    np.testing.assert_allclose(trace.mean[-1], mean[-2:], atol=1e-3)
    np.testing.assert_allclose(trace.std[-1], np.diag(covariance)[-2:] ** 0.5, atol=1e-3)


@pytest.mark.slow
@pytest.mark.optimised
@pytest.mark.thorough
def test_three_dimensions_with_a_slanted_boundary():
    a = np.array([[0.5, 0.2, 0.0], [0.0, 0.5, 0.2], [0.1, 0.0, 0.5]])
    system = fd.System(
        np.zeros(3),
        lambda x, u: dist.Normal(a @ x, 0.5),
        lambda x, u: dist.Normal(x[0] + x[2], 0.7),
    )
    ys = np.array([0.0, 0.8, 1.4, 0.3])
    trace = fd.GridFilter(system, always("x[0] + x[1] - x[2] < 1"), [(-3.3, 3.3)] * 3).run(ys)
    reference = Linear(
        a, np.zeros(4), np.eye(3) / 4, [1, 0, 1], 0.49, np.zeros(3), np.zeros((3, 3))
    )
    np.testing.assert_allclose(
        trace.p_fault, reference.p_fault(ys, [1, 1, -1], -np.inf, 1), atol=3e-4
    )


@pytest.mark.slow
@pytest.mark.optimised
@pytest.mark.thorough
def test_uniform_noise_and_a_round_boundary_in_two_dimensions():
    system = fd.System(np.zeros(2), lambda x, u: dist.Uniform(A @ x - 0.7, A @ x + 0.7), sensor)
    ys = np.nan_to_num(YS[:3])
    trace = fd.GridFilter(system, always("x[0] * x[0] + x[1] * x[1] < 0.6"), [(-2, 2)] * 2).run(ys)
    rng = np.random.default_rng(0)
    expected = by_sampling(
        np.zeros((3_000_000, 2)),
        lambda x: x @ A.T + rng.uniform(-0.7, 0.7, x.shape),
        lambda y, x: np.exp(-2 * ((y - x) ** 2).sum(1)),
        lambda x: (x**2).sum(1) < 0.6,
        ys,
    )
    np.testing.assert_allclose(trace.p_fault, expected, atol=2e-3)


@pytest.mark.slow
@pytest.mark.thorough
def test_two_tanks_whose_flow_bends_but_does_not_jump():
    def levels(x, xp):
        flow = 0.3 * xp.sign(x[..., 0] - x[..., 1]) * xp.sqrt(xp.abs(x[..., 0] - x[..., 1]))
        return 0.8 * x + xp.stack([-flow, flow], -1)

    system = fd.System(np.zeros(2), lambda x, u: dist.Normal(levels(x, jnp), 0.4), sensor)
    ys, rng = np.nan_to_num(YS[:3]), np.random.default_rng(0)
    trace = fd.GridFilter(system, always("x[0] < 0.6"), [(-3, 3)] * 2).run(ys)
    expected = by_sampling(
        np.zeros((3_000_000, 2)),
        lambda x: rng.normal(levels(x, np), 0.4),
        lambda y, x: np.exp(-2 * ((y - x) ** 2).sum(1)),
        lambda x: x[:, 0] < 0.6,
        ys,
    )
    np.testing.assert_allclose(trace.p_fault, expected, atol=2e-3)


@pytest.mark.parametrize(
    ("dimensions", "transition", "message"),
    [
        (3, lambda x, u: dist.Normal(x, 0.01), "GiB.*ParticleFilter"),
        (4, lambda x, u: dist.Normal(x, 1.0), "up to 3 state variables"),
        (2, lambda x, u: dist.Delta(x + 1), "no density"),
    ],
)
def test_what_a_grid_cannot_do_is_refused(dimensions, transition, message):
    with pytest.raises(ValueError, match=message):
        fd.GridFilter(
            fd.System(np.zeros(dimensions), transition, sensor),
            None,
            [(-9, 9)] * dimensions,
            max_bytes=1e7,
        )
