import itertools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import special, stats

import jaxfd as fd
from tests.continuous.models import always
from tests.continuous.references import Linear, by_sampling

YS = np.array([0.1, 0.5, np.nan, 1.4, 1.2])


def mode(drive, noise=0.4):
    return fd.Mode(
        lambda x, u: dist.Normal(0.7 * x + drive, noise), lambda x, u: dist.Normal(x, 0.4)
    )


@pytest.fixture(params=["grid", pytest.param("particles", marks=pytest.mark.slow)])
def run(request):
    """Run one of the filters, and give the trace with the error that it may have."""

    def run(system, requirement, *log):
        if request.param == "grid":
            return fd.GridFilter(system, requirement, (-5, 6)).run(*log), 1e-3
        return fd.ParticleFilter(system, requirement, 200_000, key=jax.random.key(1)).run(
            *log
        ), 1e-2

    return run


def test_against_enumeration_of_the_mode_sequences(run):
    switch, start = np.array([[0.8, 0.2], [0.3, 0.7]]), np.array([0.9, 0.1])
    drives, noises = np.array([0.0, 0.6]), np.array([0.4, 0.25])
    system = fd.HybridSystem(
        dist.Normal(0.0, 0.5),
        {"idle": mode(0.0), "busy": mode(0.6, 0.25)},
        [fd.Edge("idle", "busy", 0.2), fd.Edge("busy", "idle", 0.3)],
        initial_mode={"idle": 0.9, "busy": 0.1},
    )
    trace, error = run(system, always("busy -> x < 1.3"), YS[:4])

    weights, faults, last = [], [], []
    for modes in map(np.array, itertools.product([0, 1], repeat=4)):
        path = Linear(0.7, drives[modes], noises[modes, None, None] ** 2, 1, 0.16, 0.0, 0.25)
        prior = (start @ switch)[modes[0]] * switch[modes[:-1], modes[1:]].prod()
        weights.append(prior * np.exp(path.path(YS[:4])[2]))
        faults.append(path.p_fault(YS[:4], 1, -20, np.where(modes, 1.3, 20))[-1])
        last.append(modes[-1])
    assert trace.p_fault[-1] == pytest.approx(np.average(faults, weights=weights), abs=error)
    assert trace.p_mode[-1, 1] == pytest.approx(np.average(last, weights=weights), abs=error)
    assert trace.log_likelihood == pytest.approx(np.log(sum(weights)), abs=3 * error)


@pytest.mark.slow
@pytest.mark.thorough
def test_guards_on_the_state_a_reset_and_a_fault_mode(run):
    system = fd.HybridSystem(
        0.0,
        {"filling": mode(0.5), "stuck": mode(0.8)},
        [
            fd.Edge(
                "filling", "filling", lambda x, u: 0.8 * (x > u), reset=lambda x, u: dist.Delta(0.2)
            ),
            fd.Edge("filling", "stuck", lambda x, u: 0.2 * jax.nn.sigmoid(4 * x - 2)),
        ],
        faults=["stuck"],
    )
    trace, error = run(system, None, YS, np.full(5, 0.77))

    rng, size = np.random.default_rng(0), 2_000_000
    x, stuck, weights, expected = np.zeros(size), np.zeros(size, bool), 1.0, []
    for y in YS:
        draw = rng.random(size)
        emptied = ~stuck & (draw < 0.8 * (x > 0.77))
        stuck |= draw > 1 - 0.2 / (1 + np.exp(2 - 4 * x))
        weights = weights * (1 if np.isnan(y) else np.exp(-((y - x) ** 2) / 0.32))
        expected.append(np.average(stuck, weights=weights))
        x = np.where(emptied, 0.2, rng.normal(0.7 * x + np.where(stuck, 0.8, 0.5), 0.4))
    np.testing.assert_allclose(trace.p_fault, expected, atol=error + 2e-3)


@pytest.mark.parametrize("height", [0.5, 0.02])
@pytest.mark.slow
def test_a_steep_guard(height):
    def guard(x, u):
        return height / (1 + jnp.exp(-(x - 0.5) / 0.03))

    modes = {"sound": mode(0.0), "worn": mode(0.0)}
    system = fd.HybridSystem(
        dist.Normal(0.0, 0.5), modes, [fd.Edge("sound", "worn", guard)], faults=["worn"]
    )
    x = np.linspace(-3, 3, 6001)
    expected = np.average(
        height * special.expit((x - 0.5) / 0.03), weights=stats.norm.pdf(x, 0, 0.5)
    )
    assert fd.GridFilter(system, None, (-7, 7)).run([np.nan]).p_fault[0] == pytest.approx(
        expected, rel=2e-3
    )


def test_a_violation_that_changes_the_dynamics(run):
    sound = mode(0.2)
    system = fd.System(dist.Normal(0.0, 0.5), *sound, after_fault=mode(0.9).transition)
    ys = np.nan_to_num(YS, nan=1.0)
    trace, error = run(system, always("x < 0.8"), ys)
    rng, faulty = np.random.default_rng(0), np.zeros(2_000_000, bool)

    def move(x):
        faulty[x >= 0.8] = True
        return rng.normal(0.7 * x + np.where(faulty, 0.9, 0.2), 0.4)

    expected = by_sampling(
        rng.normal(0, 0.5, len(faulty)),
        move,
        lambda y, x: stats.norm.pdf(y, x, 0.4),
        lambda x: x < 0.8,
        ys,
    )
    np.testing.assert_allclose(trace.p_fault, expected, atol=error + 2e-3)


def valve():
    return fd.HybridSystem(
        0.0,
        {"shut": mode(0.0), "open": mode(0.0), "jammed": mode(0.0)},
        [
            fd.Edge("shut", "open", 0.7, on="lift", emit="click"),
            fd.Edge("shut", "open", 0.2, on="lift"),
            fd.Edge("shut", "jammed", 0.1, on="lift"),
        ],
        faults=["jammed"],
        example_input={"command": 0},
    )


@pytest.mark.thorough
def test_symbolic_inputs_and_outputs(run):
    system = valve()
    us = {"command": system.encode_commands([None, "lift", None])}
    logs = [system.encode_readings(YS[:3], [None, heard, None]) for heard in (None, "click")]
    trace, error = run(system, None, np.stack(logs), us)
    np.testing.assert_allclose(trace.p_fault, [[0, 1 / 3, 1 / 3], [0, 0, 0]], atol=error)


def test_simulated_modes_and_outputs_have_their_probabilities():
    runs = fd.simulate(jax.random.key(0), valve(), None, {"command": [0, 1, 1]}, runs=20_000)
    np.testing.assert_allclose(runs.fault.mean(0), [0, 0.1, 0.1], atol=0.01)
    np.testing.assert_allclose(runs.observations[..., 1].mean(0), [0, 0.7, 0], atol=0.01)
    np.testing.assert_array_equal(runs.fault, runs.modes == 2)


@pytest.mark.slow
@pytest.mark.thorough
def test_guards_that_sum_past_one_fail_the_step(run):
    edges = [fd.Edge("a", "b", 0.6), fd.Edge("a", "a", lambda x, u: 0.6 * (x > 0.5))]
    with pytest.raises(fd.StepError, match=r"step 1.*valid"):
        run(fd.HybridSystem(0.0, {"a": mode(0.5), "b": mode(0.0)}, edges), None, YS)


@pytest.mark.spot
@pytest.mark.slow
@pytest.mark.thorough
def test_example_1_keeps_the_broken_assumption_apart(run):
    monitor = fd.ltl("G F (r < 0)", assume="G(r >= 0 -> X r >= 0)")
    system = fd.System(
        dist.Normal(0.0, 1.0),
        lambda x, u: dist.Normal(0 * x),
        mode(0).observation,
        lambda x, u: {"r": x},
    )
    trace, error = run(system, monitor, np.full(2, np.nan))
    np.testing.assert_allclose(trace.p_fault + trace.p_assumption_broken, [0.5, 0.75], atol=error)
    assumed = fd.ltl("G(r < 1)", assume="G(r > -1)")
    trace, error = run(system, assumed, np.full(2, np.nan))
    tail = stats.norm.sf(1) * np.array([1, 2 - 2 * stats.norm.sf(1)])
    np.testing.assert_allclose([trace.p_fault, trace.p_assumption_broken], [tail, tail], atol=error)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"edges": [fd.Edge("a", "c")]}, "'c' is not among the modes"),
        ({"edges": [fd.Edge("a", "a", 1.5)]}, r"not in \[0, 1\]"),
        ({"edges": [fd.Edge("a", "a", on="go")]}, "command"),
        ({"initial_mode": {"a": 0.5}}, "sum to 1"),
        ({"signals": lambda x, u: {"a": jnp.abs(x)}}, "both a mode and a signal"),
    ],
)
def test_a_malformed_plant_is_refused(fields, message):
    with pytest.raises(ValueError, match=message):
        fd.HybridSystem(0.0, {"a": mode(0.0)}, **fields)
