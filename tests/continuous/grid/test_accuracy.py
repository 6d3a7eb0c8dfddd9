import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy import stats

import jaxfd as fd
from tests.continuous.families import shifted
from tests.continuous.models import always, room, room_case, room_monitor
from tests.continuous.references import Linear, by_sampling, fine_grid

YS = np.array([0.1, 0.7, 1.3, np.nan, 0.9, 1.6, 0.2, -0.5, 1.1, 0.4])


def close(actual, expected, tolerance=1e-3):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance)


def test_the_room_matches_the_exact_posterior(precision):
    ys, us, exact = room_case()
    trace = fd.GridFilter(room(), room_monitor(), (65, 100)).run(ys, us)
    assert trace.p_fault.dtype == precision
    close(trace.p_fault, exact, 1e-5)
    assert (np.abs(trace.p_fault - exact) <= trace.error + 1e-7).all() and trace.error.max() < 2e-4
    close(trace.p_location.sum(-1), 1, 1e-5)

    kalman = Linear(0.9, 7 + 3 * us, 0.4, 1, 0.4, 80.0, 0.0)
    mean, covariance, log_likelihood = kalman.path(ys[0])
    close(trace.log_likelihood[0], log_likelihood, 5e-3)
    close([trace.mean[0, -1], trace.std[0, -1]], [mean[-1], covariance[-1, -1] ** 0.5])


@pytest.mark.parametrize("hours", [48, pytest.param(60, marks=pytest.mark.spot)])
@pytest.mark.slow
def test_the_real_building_log(cases, example_data, shared_data, hours):
    log = pd.read_csv(shared_data / "building" / "demo_data.csv")
    building = fd.System(
        initial=dist.Delta(18.1375),
        transition=lambda x, u: dist.Normal(
            x + (u["Ta"] - x) / (448.1 * 0.636576) + u["Ph"] / 448.1, 0.12
        ),
        observation=lambda x, u: dist.Normal(x, 0.1),
        signals=lambda x, u: {"indoor": x},
        example_input={"Ta": 0, "Ph": 0},
    )
    monitor = fd.load_monitor(example_data / "building_monitor.json")
    if hours != 48:
        monitor = fd.ltl(f"G(indoor < 16 -> F[0..{hours}] indoor >= 16)")
    trace = fd.GridFilter(building, monitor, (10, 26)).run(log["Ti"], log)
    close(trace.p_fault, pd.read_csv(cases / "building.csv")[f"p_fault_{hours}h"])
    close(trace.log_likelihood, 333.535, 0.02)


def normal_sensor(x, u):
    return dist.Normal(x, 0.4)


def substep(_, x):
    return x + jax.lax.cond(x < 0.3, lambda x: jnp.where(x < -0.5, 0.5, 0.3), lambda x: -0.1, x)


def plain_substep(x):
    return x + np.select([x < -0.5, x < 0.3], [0.5, 0.3], -0.1)


KNOTS, READS = np.array([-7, 0.2, 1.0, 7]), np.array([-7, 0.2, 1.4, 4])

# Each: the transition, the sensor, and the same two for the reference.
NORMAL_MOVE = lambda x, u: dist.Normal(0.8 * x, 0.5), lambda e, x: stats.norm.cdf(e, 0.8 * x, 0.5)
NORMAL_SENSOR = normal_sensor, lambda y, x: stats.norm.pdf(y, x, 0.4)
PLANTS = {
    "nonlinear, heavy-tailed sensor": (
        (
            lambda x, u: dist.Normal(0.6 * x + 0.5 * jnp.sin(2 * x), 0.4),
            lambda e, x: stats.norm.cdf(e, 0.6 * x + 0.5 * np.sin(2 * x), 0.4),
        ),
        (
            lambda x, u: dist.StudentT(2.0, x + 0.1 * x**3, 0.3),
            lambda y, x: stats.t.pdf(y, 2, x + 0.1 * x**3, 0.3),
        ),
    ),
    "uniform process noise": (
        (
            lambda x, u: dist.Uniform(0.8 * x - 0.9, 0.8 * x + 0.9),
            lambda e, x: stats.uniform.cdf(e, 0.8 * x - 0.9, 1.8),
        ),
        NORMAL_SENSOR,
    ),
    "heavy-tailed process noise": (
        (lambda x, u: dist.Cauchy(0.8 * x, 0.2), lambda e, x: stats.cauchy.cdf(e, 0.8 * x, 0.2)),
        NORMAL_SENSOR,
    ),
    "dynamics that jump and saturate": (
        (
            lambda x, u: dist.Normal(jnp.clip(x, -1, 0.9) + jnp.where(x < 0.35, 0.6, -0.4), 0.4),
            lambda e, x: stats.norm.cdf(
                e, np.clip(x, -1, 0.9) + np.where(x < 0.35, 0.6, -0.4), 0.4
            ),
        ),
        NORMAL_SENSOR,
    ),
    "noise that grows with the state, and outliers": (
        (
            lambda x, u: dist.Normal(0.7 * x, 0.2 + 0.3 * jnp.tanh(x) ** 2),
            lambda e, x: stats.norm.cdf(e, 0.7 * x, 0.2 + 0.3 * np.tanh(x) ** 2),
        ),
        (
            lambda x, u: dist.MixtureSameFamily(
                dist.Categorical(jnp.array([0.9, 0.1])), dist.Normal(x, jnp.array([0.1, 2.0]))
            ),
            lambda y, x: 0.9 * stats.norm.pdf(y, x, 0.1) + 0.1 * stats.norm.pdf(y, x, 2),
        ),
    ),
    "a narrow sensor with biased outliers": (
        NORMAL_MOVE,
        (
            lambda x, u: dist.MixtureGeneral(
                dist.Categorical(jnp.array([0.9, 0.1])),
                [dist.Normal(x, 0.05), dist.Normal(x + 4, 2.0)],
            ),
            lambda y, x: 0.9 * stats.norm.pdf(y, x, 0.05) + 0.1 * stats.norm.pdf(y, x + 4, 2),
        ),
    ),
    "switches inside a loop, a branch and a table": (
        (
            lambda x, u: dist.Normal(jax.lax.fori_loop(0, 2, substep, x), 0.4),
            lambda e, x: stats.norm.cdf(e, plain_substep(plain_substep(x)), 0.4),
        ),
        (
            lambda x, u: dist.Normal(jnp.interp(x, KNOTS, READS), 0.4),
            lambda y, x: stats.norm.pdf(y, np.interp(x, KNOTS, READS), 0.4),
        ),
    ),
    "an angle that wraps": (
        (
            lambda x, u: dist.Normal(jnp.arctan2(jnp.sin(np.pi * x), jnp.cos(np.pi * x)) / 3, 0.5),
            lambda e, x: stats.norm.cdf(e, np.angle(np.exp(1j * np.pi * x)) / 3, 0.5),
        ),
        NORMAL_SENSOR,
    ),
}
QUICK = ("dynamics that jump",)


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n.startswith(QUICK) else pytest.mark.slow) for n in PLANTS]
)
def test_noise_of_many_families_against_small_cells(name):
    (move, move_cdf), (sensor, likelihood) = PLANTS[name]
    ys = {"heavy-tailed process noise": YS[:3]}.get(name, YS)
    system = fd.System(dist.Normal(0.0, 0.5), move, sensor)
    trace = fd.GridFilter(system, always("-2 < x < 1.25"), (-7, 7)).run(ys)
    p_fault, log_likelihood = fine_grid(
        np.linspace(-7, 7, 2801),
        stats.norm(0, 0.5).cdf,
        move_cdf,
        likelihood,
        lambda x: (x > -2) & (x < 1.25),
        ys,
    )
    assert 0.05 < p_fault.max() < 0.9999
    close(trace.p_fault, p_fault)
    close(trace.log_likelihood, log_likelihood, 5e-3)


@pytest.mark.slow
def test_a_spread_start_where_the_dynamics_are_steep_in_one_place():
    """The growth model that particle filters are usually tried on."""

    def grown(x):
        return x / 2 + 25 * x / (1 + x * x)

    system = fd.System(
        dist.Normal(0.0, 0.5),
        lambda x, u: dist.Normal(grown(x), 3.0),
        lambda x, u: dist.Normal(x * x / 20, 1.0),
    )
    ys = np.array([0, 6, 9, 3, np.nan, 2, 8])
    trace = fd.GridFilter(system, always("x < 14"), (-35, 35)).run(ys)
    p_fault, log_likelihood = fine_grid(
        np.linspace(-35, 35, 1401),
        stats.norm(0, 0.5).cdf,
        lambda edges, x: stats.norm.cdf(edges, grown(x), 3),
        lambda y, x: stats.norm.pdf(y, x * x / 20),
        lambda x: x < 14,
        ys,
    )
    assert p_fault.max() > 0.05
    close(trace.p_fault, p_fault, 3e-4)
    close(trace.log_likelihood, log_likelihood, 5e-3)


@pytest.mark.slow
@pytest.mark.optimised
@pytest.mark.thorough
def test_wear_in_increments_that_are_mostly_far_smaller_than_a_cell():
    wear = fd.System(
        0.0, lambda x, u: shifted(dist.Gamma(0.1, 2.0), x), lambda x, u: dist.Normal(x, 1.0)
    )
    trace = fd.GridFilter(wear, always("x < 1"), (0, 6)).run(np.full(12, np.nan))
    close(trace.p_fault[1:], stats.gamma.sf(1, 0.1 * np.arange(1, 12), scale=0.5), 3e-4)


def test_the_small_cells_agree_with_brute_force_sampling():
    rng = np.random.default_rng(0)
    moves = {
        "nonlinear, heavy-tailed sensor": lambda x: rng.normal(0.6 * x + 0.5 * np.sin(2 * x), 0.4),
        "uniform process noise": lambda x: rng.uniform(0.8 * x - 0.9, 0.8 * x + 0.9),
    }
    for name, move in moves.items():
        (_, move_cdf), (_, likelihood) = PLANTS[name]
        rest = likelihood, lambda x: x < 1.25, YS[:3]
        exact, _ = fine_grid(np.linspace(-5, 5, 1001), stats.norm(0, 0.5).cdf, move_cdf, *rest)
        close(by_sampling(rng.normal(0, 0.5, 1_000_000), move, *rest), exact, 4e-3)


@pytest.mark.parametrize(
    ("initial", "reference"),
    [
        (lambda: dist.Uniform(-0.35, 1.4), stats.uniform(-0.35, 1.75)),
        (lambda: dist.Normal(1.24, 0.03), stats.norm(1.24, 0.03)),
        (lambda: dist.Normal(0.0, 30.0), stats.norm(0, 30)),
    ],
    ids=["with edges", "finer than the grid", "wider than the bounds"],
)
@pytest.mark.slow
def test_spread_initial_states(initial, reference):
    system = fd.System(initial(), NORMAL_MOVE[0], normal_sensor)
    trace = fd.GridFilter(system, always("x < 1.25"), (-5, 5)).run(YS[2:])
    rest = NORMAL_MOVE[1], NORMAL_SENSOR[1], lambda x: x < 1.25, YS[2:]
    p_fault, log_likelihood = fine_grid(np.linspace(-5, 5, 2001), reference.cdf, *rest)
    close(trace.p_fault, p_fault)
    close(trace.log_likelihood, log_likelihood, 5e-3)


@pytest.mark.slow
def test_a_point_start_may_lie_on_a_limit_or_beyond_the_bounds():
    def p_fault(start, condition):
        system = fd.System(start, lambda x, u: dist.Normal(0.1 * x, 0.5), normal_sensor)
        return fd.GridFilter(system, always(condition), (-4, 4)).run([start, np.nan]).p_fault

    close(p_fault(1.0, "x <= 1"), [0, stats.norm.sf(1, 0.1, 0.5)])
    close(p_fault(1.0, "x < 1"), [1, 1])
    close(p_fault(10.0, "x > 1.5"), [0, stats.norm.cdf(1.5, 1, 0.5)])


def test_a_boundary_that_moves_with_the_input(precision):
    us = np.array([0.0, 0.31, 0.77, 0.52, 0.13, 0.99])
    system = fd.System(
        dist.Normal(0.0, 0.5),
        lambda x, u: dist.Normal(0.8 * x + 0.2 * u, 0.5),
        normal_sensor,
        signals=lambda x, u: {"near": jnp.abs(x - u) < 1.1},
    )
    trace = fd.GridFilter(system, always("near"), (-5, 5)).run(YS[:6], us)
    reference = Linear(0.8, 0.2 * us, 0.25, 1, 0.16, 0.0, 0.25)
    close(trace.p_fault, reference.p_fault(YS[:6], 1, us - 1.1, us + 1.1), 3e-4)


@pytest.mark.slow
def test_a_band_far_narrower_than_the_nodes_is_found():
    system = fd.System(dist.Normal(0.0, 0.5), NORMAL_MOVE[0], normal_sensor)
    trace = fd.GridFilter(system, always("abs(x - u) > 0.002"), (-300, 300)).run([np.nan], [0.1234])
    close(trace.p_fault, np.diff(stats.norm.cdf([0.1214, 0.1254], 0, 0.5)), 1e-5)


@pytest.mark.parametrize("correlation", [0.0, 0.6])
@pytest.mark.slow
def test_single_components_may_be_missing(correlation):
    r = np.array([[0.16, 0.2 * correlation], [0.2 * correlation, 0.25]])

    def sensors(x, u):
        if correlation:
            return dist.MultivariateNormal(jnp.array([x, 2 * x]), r)
        return [dist.Normal(x, 0.4), dist.Normal(2 * x, 0.5)]

    ys = np.array([[np.nan, np.nan], [0.7, np.nan], [1.2, 2.1], [np.nan, 2.6], [0.5, 1.2]])
    trace = fd.GridFilter(
        fd.System(dist.Normal(0.0, 0.5), NORMAL_MOVE[0], sensors), always("x < 1.25"), (-5, 5)
    ).run(ys)
    reference = Linear(0.8, np.zeros(5), 0.25, [[1], [2]], r, 0.0, 0.25)
    close(trace.p_fault, reference.p_fault(ys, 1, -np.inf, 1.25), 3e-4)
    close(trace.log_likelihood, reference.path(ys)[2])


@pytest.mark.slow
def test_a_sensor_far_finer_than_the_dynamics():
    ys, us, _ = room_case()
    ys, us = np.append(ys[0, 1:4], 80.004), us[:5]
    ys = np.append(80.0, ys)
    trace = fd.GridFilter(room(sensor=0.005), always("temp < 80.005 | temp > 82"), (65, 100)).run(
        ys, us
    )
    mean, covariance, log_likelihood = Linear(0.9, 7 + 3 * us, 0.4, 1, 0.005**2, 80.0, 0.0).path(ys)
    close(trace.p_fault[-1], stats.norm.sf(80.005, mean[-1], covariance[-1, -1] ** 0.5), 2e-3)
    close(trace.log_likelihood, log_likelihood, 1e-2)


@pytest.mark.slow
@pytest.mark.optimised
@pytest.mark.thorough
def test_the_probabilities_are_calibrated_over_5000_runs():
    us = (1 + np.arange(200)) % 2
    system, monitor = room(), room_monitor()
    runs = fd.simulate(jax.random.key(0), system, monitor, us, runs=5000)
    assert abs(runs.fault[:, -1].sum() - 527) < 3 * 21
    p_fault = np.asarray(
        fd.GridFilter(system, monitor, (65, 100)).run(runs.observations, us).p_fault
    )
    for step in (20, 100, 199):
        p, fault = p_fault[:, step], np.asarray(runs.fault[:, step])
        for low, high in [(0, 0.02), (0.02, 0.1), (0.1, 0.3), (0.3, 0.7), (0.7, 1.01)]:
            within = (p >= low) & (p < high)
            error = np.sqrt((p * (1 - p))[within].sum())
            assert abs(fault[within].sum() - p[within].sum()) < 3.5 * error
