import warnings

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import MCMC, NUTS, SVI, Trace_ELBO, init_to_value
from numpyro.infer.autoguide import AutoNormal

import jaxfd as fd
from tests.numpyro.models import BELOW_TWO, clock, kalman, linear, linear_logs


def noise_model(readings, inputs, least):
    detector = linear(numpyro.sample("noise", dist.Uniform(least, 2.0)), BELOW_TWO)
    with numpyro.plate("runs", len(readings)):
        numpyro.sample("y", fd.Observations(detector, inputs), obs=readings)
    return detector


def sample(model, *data, start=None, chains=2):
    kernel = NUTS(model, init_strategy=init_to_value(values=start or {}))
    options = dict(num_chains=chains, chain_method="vectorized", progress_bar=False)
    mcmc = MCMC(kernel, num_warmup=100, num_samples=250, **options)
    mcmc.run(jax.random.key(0), *data)
    jax.block_until_ready(mcmc.get_samples())
    return mcmc


@pytest.mark.filterwarnings("error::jaxfd.LikelihoodWarning")
@pytest.mark.slow
def test_nuts_finds_the_exact_posterior_and_arviz_reads_it():
    arviz = pytest.importorskip("arviz")
    readings, inputs = linear_logs(1.2, 3, 30)

    def model():
        fd.trace_sites(noise_model(readings, inputs, 0.6), readings[0], inputs)

    tree = arviz.from_numpyro(sample(model), log_likelihood=True)
    grid = np.linspace(0.6, 2, 500)
    weights = np.exp(sum(kalman(grid, log, inputs) for log in readings))
    draws = tree.posterior["noise"].values
    assert draws.mean() == pytest.approx(np.average(grid, weights=weights), abs=0.04)
    assert draws.std() == pytest.approx(np.sqrt(np.cov(grid, aweights=weights)), rel=0.2)
    assert arviz.rhat(tree, var_names="noise")["noise"] < 1.05
    expected = kalman(draws, readings[1], inputs)
    np.testing.assert_allclose(tree.log_likelihood["y"][..., 1], expected, rtol=1e-4)
    last = linear(float(draws[1, -1]), BELOW_TWO).run(readings[0], inputs).p_fault
    np.testing.assert_allclose(tree.posterior["p_fault"][1, -1], last, atol=1e-4)


def test_nuts_recovers_a_miss_rate():
    truth = clock(0.2)
    log = fd.simulate_events(jax.random.key(0), truth.plant, truth.sensors, 300).log

    def model():
        counter = clock(numpyro.sample("miss", dist.Uniform(0, 0.9)))
        numpyro.sample("log", fd.Observations(counter), obs=log)

    draws = sample(model).get_samples(group_by_chain=True)
    assert abs(draws["miss"].mean() - 0.2) < 3 * draws["miss"].std() < 0.2
    assert numpyro.diagnostics.split_gelman_rubin(draws["miss"]) < 1.05


@pytest.mark.slow
def test_nuts_on_too_coarse_a_grid_warns():
    readings, inputs = linear_logs(0.02, 2, 30)
    with pytest.warns(fd.LikelihoodWarning) as caught:
        sample(noise_model, readings, inputs, 0.01, start={"noise": 1.0})
    messages = [str(warning.message) for warning in caught]
    assert any("Raise `points`" in message for message in messages)
    assert any("failed 100 times" in message for message in messages)


@pytest.mark.slow
def test_svi_fits_and_on_too_small_a_grid_warns_even_if_it_skips_the_update():
    readings, inputs = linear_logs(1.2, 3, 30)
    guide = AutoNormal(noise_model)
    svi = SVI(noise_model, guide, numpyro.optim.Adam(0.05), Trace_ELBO())
    state = svi.init(jax.random.key(0), readings, inputs, 0.6)
    update = jax.jit(lambda state, readings: svi.stable_update(state, readings, inputs, 0.6))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for _ in range(150):
            state, _ = update(state, readings)
        assert guide.median(svi.get_params(state))["noise"] == pytest.approx(1.2, abs=0.3)
    with pytest.warns(fd.LikelihoodWarning, match="Widen `bounds`"):
        assert np.isnan(update(state, readings + np.arange(30) / 2)[1])


def test_a_failure_gives_nan_for_its_run_alone():
    readings, inputs = linear_logs(1.0, 2, 10)
    readings[1, 4] = 500
    with pytest.warns(fd.LikelihoodWarning, match="step 4"):
        found = fd.Observations(linear(1.0), inputs).log_prob(readings)
    np.testing.assert_allclose(found, [kalman(1.0, readings[0], inputs), np.nan], rtol=1e-5)
