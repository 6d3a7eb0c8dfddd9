"""An engine is three short methods, and the driver makes a whole detector of it."""

import itertools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest

import jaxfd as fd
from jaxfd.continuous.filter import Filter, PlantEngine
from jaxfd.continuous.monitored import MonitoredPlant
from jaxfd.detect.engine import Update

LEVELS = np.arange(3.0, dtype=np.float32)


class ChainEngine(PlantEngine):
    """For a state that is 0, 1 or 2. The belief has the axes (runs, monitor's rows, levels)."""

    def start(self, runs):
        belief = np.zeros((len(runs), self.model.rows, len(LEVELS)), np.float32)
        belief[:, 0, 0] = 1
        return belief

    def update(self, inputs, belief, readings):
        plant, rows = self.model.plant, np.arange(self.model.rows)
        (transition,), (observation,) = plant.transitions, plant.observations

        def dynamics(x):
            return jnp.where(
                inputs.phase == 0, plant.initial.probs, transition(x, inputs.previous).probs
            )

        def next_rows(x):
            return jax.vmap(lambda row: self.model.move(row[None], x, inputs.current, 0)[0][0])(
                rows
            )

        prior = belief @ jax.vmap(dynamics)(LEVELS)
        density = jnp.exp(observation(LEVELS, inputs.current).log_prob(jnp.nan_to_num(readings)))
        impossible = (prior.sum(1) * density).sum(-1) == 0
        weighted = prior * jnp.where(jnp.isnan(readings) | impossible[:, None], 1, density)[:, None]
        evidence = weighted.sum((1, 2))
        moves = jax.nn.one_hot(jax.vmap(next_rows)(LEVELS), len(rows))
        belief = jnp.einsum("nrx,xrs->nsx", weighted, moves) / evidence[:, None, None]
        results = self.model.results(belief.sum(-1), error=jnp.zeros((len(belief), 1)))
        return Update(belief, jnp.log(evidence), results, impossible * fd.Status.IMPOSSIBLE_READING)

    def restart(self, belief, which):
        gathered = jnp.zeros_like(belief).at[:, 0].set(belief.sum(1))
        return jnp.where(which[..., None], gathered, belief)


FIRST = np.array([0.7, 0.2, 0.1])
MOVES = np.array([[0.8, 0.2, 0.0], [0.3, 0.5, 0.2], [0.1, 0.5, 0.4]])
LOGS = np.array([[0.2, 1.4, 2.2, 1.7, 0.3], [0.1, np.nan, 0.8, 2.4, 2.1]])


@pytest.fixture(scope="module")
def detector():
    plant = fd.System(
        dist.Categorical(FIRST),
        lambda x, u, p: dist.Categorical(jnp.asarray(MOVES)[x.astype(int)]),
        lambda x, u, p: dist.Normal(x, p["noise"]),
        params={"noise": 0.5},
    )
    twice = fd.Monitor([("ok", "x < 2", "ok"), ("ok", "x >= 2", "top"), ("top", "x < 2", "ok")])
    return Filter(ChainEngine(MonitoredPlant(plant, twice)))


def enumerated(log, noise=0.5):
    """P(fault) after a log and its log-likelihood, from every path."""
    paths = np.array(list(itertools.product(range(3), repeat=len(log))))
    densities = np.exp(-(((log - paths) / noise) ** 2) / 2) / (noise * np.sqrt(2 * np.pi))
    weights = FIRST[paths[:, 0]] * MOVES[paths[:, :-1], paths[:, 1:]].prod(1)
    weights = weights * np.nanprod(densities, 1)
    faulty = ((paths[:, :-1] == 2) & (paths[:, 1:] == 2)).any(1)
    return weights[faulty].sum() / weights.sum(), np.log(weights.sum())


def test_batches_lengths_and_failures(detector):
    trace = detector.run(LOGS, lengths=[5, 4])
    chex.assert_shape([trace.p_fault, trace.status], (2, 5))
    found = np.column_stack([trace.p_fault[:, -1], trace.log_likelihood])
    np.testing.assert_allclose(found, [enumerated(LOGS[0]), enumerated(LOGS[1, :4])], atol=1e-5)
    with pytest.raises(fd.StepError, match="run 1, step 0"):
        detector.run(LOGS + np.array([[0], [100]]))


def test_live_steps_saved_states_resets_and_forecasts(detector, tmp_path):
    state = detector.init()
    for y in LOGS[0]:
        fd.save_state(tmp_path / "state.npz", detector, state)
        state, step = detector.step(fd.load_state(tmp_path / "state.npz", detector), y)
    assert step.p_fault == pytest.approx(enumerated(LOGS[0])[0], abs=1e-5)
    ahead = detector.forecast(state, steps=2).p_fault[-1]
    assert ahead == pytest.approx(enumerated(np.append(LOGS[0], [np.nan] * 2))[0], abs=1e-5)
    assert detector.forecast(detector.reset(state), steps=2).p_fault[0] == 0


def test_numpyro_with_a_gradient(detector):
    def log_prob(noise):
        return fd.Observations(detector.with_params(noise=noise)).log_prob(LOGS[0])

    value, slope = jax.value_and_grad(log_prob)(0.6)
    low, middle, high = (enumerated(LOGS[0], noise)[1] for noise in (0.5999, 0.6, 0.6001))
    np.testing.assert_allclose([value, slope], [middle, (high - low) / 2e-4], rtol=1e-4)
    chex.assert_shape(fd.Observations(detector, steps=5).sample(jax.random.key(0), (2,)), (2, 5))


def test_error_rates(detector):
    key = jax.random.key(0)
    rates = fd.simulate_error_rates(key, detector, runs=400, steps=10)
    runs = fd.simulate(key, detector.system, detector.requirement, runs=400, steps=10)
    expected = fd.error_rates(detector.run(runs.observations).p_fault, runs.fault, 0.5, 0)
    assert 0 < rates.miss_rate.value == expected.miss_rate.value < 1
