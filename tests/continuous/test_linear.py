"""A plant given by its matrices, and how a plant is known to be linear."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import integrate, linalg, signal

import jaxfd as fd
from jaxfd.continuous.factors import root_of
from jaxfd.continuous.linearity import Degree, degree_of, directions_of
from jaxfd.continuous.monitored import MonitoredPlant
from tests.continuous.models import always, room, room_monitor

RATES = np.array([[-400.0, 400, 0], [0.5, -0.6, 1], [0, 0, 0]])
PLAIN = {"C": [1, 0, 0], "R": 1.0, "initial": np.zeros(3)}


def test_the_matrices_give_the_two_equations():
    plant = fd.LinearSystem(
        A=lambda u, p: jnp.array([[1, u["dt"]], [0, p["drag"]]]),
        B=[[0, 0], [2, 0]],
        b=[0.0, -1],
        C=[[1, 0], [1, 1]],
        D=[[0, 3], [0, 0]],
        d=5,
        Q=lambda u, p: p["drag"] * jnp.ones((2, 2)),
        R=[4, 0],
        initial=[0.0, 0.0],
        example_input={"push": 0.0, "dt": 1.0},
        params={"drag": 0.5},
    )
    x, u, p = np.array([1.0, 2]), {"push": 10.0, "dt": 0.1}, {"drag": 0.25}
    move, sensor = plant.replace().transition(x, u, p), plant.observation(x, u)
    np.testing.assert_allclose(move.mean, [1.2, 19.5], 1e-6)
    np.testing.assert_allclose(move.covariance_matrix, np.full((2, 2), 0.25), 1e-6)
    np.testing.assert_allclose([sensor.mean, sensor.variance], [[6.3, 8], [4, 0]], 1e-6)


def test_a_stiff_plant_in_continuous_time_takes_its_exact_step():
    noise = np.diag([3.0, 1e-8, 0])
    plant = fd.LinearSystem.from_continuous(A=RATES, B=[0, 2, 0], Q=noise, period=2.5, **PLAIN)

    def gathered(integrand):
        return integrate.quad_vec(lambda t: integrand(linalg.expm(RATES * t)), 0, 2.5, 1e-14)[0]

    np.testing.assert_allclose(plant.A, linalg.expm(2.5 * RATES), 1e-9, 1e-15)
    np.testing.assert_allclose(plant.B, gathered(lambda flow: 2 * flow[:, 1]), 1e-7)
    np.testing.assert_allclose(plant.Q, gathered(lambda flow: flow @ noise @ flow.T), 1e-6)

    uneven = fd.LinearSystem.from_continuous(A=RATES, b=[0, 2, 0], Q=noise, period=abs, **PLAIN)
    move = uneven.transition(np.ones(3), 2.5)
    np.testing.assert_allclose(move.mean, plant.A.sum(1) + plant.B, 2e-4)
    np.testing.assert_allclose(move.covariance_matrix, plant.Q, 5e-4)


def test_state_space_objects():
    model, rest = (
        signal.StateSpace([[-1.0]], [[2.0]], [[3.0]], [[0.5]]),
        {"Q": 1, "R": 1, "initial": 0},
    )
    continuous = fd.LinearSystem.from_state_space(model, period=0.1, **rest)
    discrete = fd.LinearSystem.from_state_space(model.to_discrete(0.1), **rest)
    for name in "ABCD":
        np.testing.assert_allclose(getattr(continuous, name), getattr(discrete, name))
    np.testing.assert_allclose(continuous.Q, (1 - np.exp(-0.2)) / 2)
    for given, period, cause in (model, None, "period"), (model.to_discrete(1), 2, "steps of 1"):
        with pytest.raises(ValueError, match=cause):
            fd.LinearSystem.from_state_space(given, period=period, **rest)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"Q": [[1, 2], [2, 1]]}, "Q is not a covariance"),
        ({"Q": [[1, 0.5], [0, 1]]}, "Q is not a covariance"),
        ({"R": -1}, "R is not a covariance"),
        ({"C": np.eye(3)}, r"C has the shape \(3, 3\)"),
        ({"B": np.ones((3, 1))}, "B has the shape"),
        ({"A": [[1, np.nan], [0, 1]]}, "finite"),
        ({"A": lambda x, u: np.eye(2), "initial": np.zeros(2)}, r"A must take \(u\)"),
    ],
)
def test_matrices_that_do_not_fit_are_named(changes, cause):
    with pytest.raises(ValueError, match=cause):
        fd.LinearSystem(**{"A": np.eye(2), "C": np.eye(2), "Q": 1, "R": 1, "initial": 0} | changes)


@pytest.mark.parametrize("seed", range(3))
def test_a_root_of_a_singular_covariance_of_mixed_scales(seed, precision):
    rng = np.random.default_rng(seed)
    scales = 10 ** rng.uniform(-6, 6, (30, 1))
    factor = rng.normal(size=(30, rng.integers(1, 30)))
    root = np.asarray(jax.jit(root_of)((scales * factor) @ (scales * factor).T), float) / scales
    assert not np.triu(root, 1).any()
    np.testing.assert_allclose(
        root @ root.T, factor @ factor.T, atol=1e-3 if precision == "float32" else 1e-10
    )


@pytest.mark.slow
@pytest.mark.thorough
def test_it_runs_on_a_grid_as_the_same_system_does():
    signals = room().signals
    linear = fd.LinearSystem(A=0.9, B=3, b=7, C=1, Q=0.4, R=0.4, initial=80.0, signals=signals)
    us = (np.arange(20) % 4 == 3) * 1.0
    ours, theirs = (fd.simulate(jax.random.key(3), each, None, us) for each in (linear, room()))
    np.testing.assert_allclose(ours.observations, theirs.observations, 1e-6)
    grid = fd.GridFilter(linear, room_monitor(), (65, 100)).run(ours.observations, us)
    drawn = fd.GaussianFilter(room(), room_monitor()).run(ours.observations, us)
    assert (np.abs(grid.p_fault - drawn.p_fault) < drawn.error).all() and grid.p_fault[-1] > 0.01
    np.testing.assert_allclose(grid.log_likelihood, drawn.log_likelihood, 1e-4)


def test_a_fingerprint_tells_singular_noises_apart():
    plants = (
        fd.LinearSystem(A=0.9, C=[1, 0], Q=np.outer(g, g), R=1, initial=[0, 0])
        for g in ([1, 1], [1, -1])
    )
    assert len({fd.GaussianFilter(plant, None).fingerprint for plant in plants}) == 2


def test_it_pickles():
    plant = fd.LinearSystem(A=0.9, C=[[1.0], [2]], Q=1, R=[[1, 0.5], [0.5, 1]], initial=0.0)
    again = pickle.loads(pickle.dumps(fd.GaussianFilter(plant, always("x < 1"))))
    np.testing.assert_allclose(again.system.R, plant.R)


def program(function):
    plant = fd.System(np.zeros(3), lambda x, u: dist.Normal(x), lambda x, u: dist.Normal(x))
    return MonitoredPlant(plant, None).program(lambda model, x, u: function(x, u))


@pytest.mark.parametrize(
    ("function", "degree"),
    [
        (lambda x, u: jnp.sin(u) * jnp.ones_like(x), Degree.CONSTANT),
        (lambda x, u: jnp.roll(x.at[0].add(x[1]), 1) / (1 + u**2), Degree.AFFINE),
        (lambda x, u: jnp.where(u > 0, x[np.array([2, 0, 0])], jnp.cumsum(x)), Degree.AFFINE),
        (
            lambda x, u: jax.lax.fori_loop(0, 4, lambda _, z: z - np.arange(3.0) * z, x),
            Degree.AFFINE,
        ),
        (lambda x, u: jnp.linalg.solve(jnp.eye(3) + u, x), Degree.AFFINE),
        (lambda x, u: jax.lax.cond(u > 0, jnp.flip, jnp.negative, x), Degree.AFFINE),
        (lambda x, u: jnp.linalg.solve(jnp.diag(x), jnp.ones(3)), Degree.CURVED),
        (lambda x, u: jax.lax.fori_loop(0, 4, lambda _, z: z * x, jnp.ones(3)), Degree.CURVED),
        (lambda x, u: jnp.where(x > 1e9, 0, x), Degree.CURVED),
        (lambda x, u: x.astype(int) * 1.0, Degree.CURVED),
        (lambda x, u: x.at[0].multiply(x[1]), Degree.CURVED),
        (lambda x, u: jax.nn.relu(x), Degree.CURVED),
    ],
)
def test_linearity_is_read_from_the_code(function, degree):
    assert degree_of(program(function)) == degree


@pytest.mark.parametrize(
    ("function", "rank"),
    [
        (lambda x, u: jnp.abs(x[0] - 2 * x[1] + u) > 3, 1),
        (lambda x, u: x[0] * u + x[1] > 3, 2),
        (lambda x, u: jnp.where(u == 7, x[0], x[2]) > 3, 2),
        (lambda x, u: x.max() > 3, 3),
    ],
)
def test_a_predicate_is_settled_by_its_directions(function, rank):
    assert np.linalg.matrix_rank(directions_of(program(function), (3,), np.float32(0))) == rank
