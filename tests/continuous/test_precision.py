"""Numbers that float32 would lose, with JAX left at float32."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import stats

import jaxfd as fd
from jaxfd.continuous.monitored import MonitoredPlant
from jaxfd.continuous.rounding import MOST_ROUNDING, rounding
from tests.continuous.models import always
from tests.marks import thorough

KEY, NOW = jax.random.key(0), 1_700_000_000.0
FILTERS = {
    "grid": lambda plant, monitor, bounds: fd.GridFilter(plant, monitor, bounds),
    "particles": lambda plant, monitor, bounds: fd.ParticleFilter(plant, monitor, 4000, key=KEY),
}


def noise(x, u):
    return dist.Normal()


def gauge(x, u):
    return dist.Normal(x)


# Each: a plant, its requirement, a reading and an input. Then x is N(0.5, 0.5), with a limit of 1.
LOSSES = {
    "a reading": (
        fd.System(dist.Normal(), noise, lambda x, u: dist.Normal(x + 3e7)),
        "x < 1",
        3e7 + 1,
        0,
    ),
    "an input": (
        fd.System(dist.Normal(), noise, lambda x, u: dist.Normal(x + 1e6 * (u - 50))),
        "x < 1",
        2.0,
        50 + 1e-6,
    ),
    "a time": (
        fd.System(
            dist.Normal(),
            noise,
            gauge,
            lambda x, u: {"x": x, "late": (u["now"] - u["seen"]) % 64 > 30},
            {"now": 0.0, "seen": 0.0},
        ),
        "x < 1 | !late",
        1.0,
        {"now": NOW + 40, "seen": NOW},
    ),
    "a count": (
        fd.System(dist.Normal(), noise, lambda x, u: dist.Poisson(1e6 + 1e3 * x)),
        "x < 1",
        1_001_000,
        0,
    ),
    "a signal": (
        fd.System(dist.Normal(), noise, gauge, lambda x, u: {"x": x + 2e7}),
        "x < 20000001",
        1.0,
        0,
    ),
}


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("grid", "an input"),
        pytest.param("grid", "a time", marks=pytest.mark.slow),
        thorough("particles", "a reading"),
    ],
)
def test_a_filter_goes_over_to_float64(kind, name):
    plant, condition, y, u = LOSSES[name]
    detector = FILTERS[kind](plant, always(condition), (-7, 7))
    trace = detector.run([y], jax.tree.map(lambda value: [value], u))
    assert trace.p_fault.dtype == np.float64
    assert abs(trace.p_fault[0] - stats.norm.sf(1, 0.5, 0.5**0.5)) <= trace.error[0] < 0.05
    if kind == "grid":
        assert detector.step(trace.state, y, u)[1].p_fault > trace.p_fault[0]


@pytest.mark.parametrize("name", LOSSES)
def test_each_kind_of_loss_is_measured(name, precision):
    plant, condition, _, u = LOSSES[name]
    model = MonitoredPlant(plant, always(condition))
    lost = jax.jit(rounding)(model, 1.2, model.read_inputs(u)[0])
    assert (lost > MOST_ROUNDING) == (precision == "float32")


def test_a_users_jit_gets_a_status():
    pressure = fd.System(101325.0, gauge, lambda x, u: dist.Normal(x, 2.0))
    detector = fd.GridFilter(pressure, None, (101305, 101345))
    trace = jax.jit(detector.run)(jnp.array([101325.0, 101326]))
    assert trace.status.tolist() == [fd.Status.IMPRECISE] * 2 and np.isnan(trace.mean).all()


def test_the_simulator_keeps_a_small_step_far_from_the_origin():
    walk = fd.System(5.4e6, lambda x, u: dist.Normal(x + 0.02, 0.03), gauge)
    runs = fd.simulate(KEY, walk, always("x < 5400000.5"), runs=400, steps=51)
    assert np.mean(runs.states[:, -1] - 5.4e6) == pytest.approx(1, abs=0.04)
    assert runs.fault[:, -1].mean() > 0.95
    assert np.isnan(jax.jit(lambda key: fd.simulate(key, walk, None, steps=2))(KEY).states).all()


def test_a_monitor_under_jit_never_reads_a_lost_comparison_as_safe():
    watchdog = always("now - seen <= 30")
    run = jax.jit(lambda now, seen: watchdog.run({"now": now, "seen": seen}))
    assert run(np.array([NOW + 60]), NOW)[0] == watchdog.fault
    assert run(np.array([1020.0]), 1000.0)[0] != watchdog.fault


@pytest.mark.parametrize("held", [False, True])
def test_a_numpy_array_in_a_model_serves_in_float64(held):
    """JAX hands out its float32 copy of an array for as long as anyone holds that."""
    origin = np.array([6_371_000.125, 0])
    other = jax.make_jaxpr(lambda x: x + origin)(np.zeros(2)) if held else None
    plant = fd.System(
        np.zeros(2), lambda x, u: dist.Normal(x, 0.01), lambda x, u: dist.Normal(x + origin, 0.01)
    )
    readings = fd.simulate(KEY, plant, None, steps=1).observations
    np.testing.assert_allclose(readings[0], origin, rtol=0, atol=0.2 if other else 0.05)
