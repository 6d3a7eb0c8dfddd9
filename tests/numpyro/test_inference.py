import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import MCMC, NUTS, SVI, Trace_ELBO
from numpyro.infer.autoguide import AutoNormal
from numpyro.infer.util import log_density

import jaxfd as fd
from tests.numpyro.models import BELOW_TWO, clock, clock_likelihood, kalman, linear, linear_logs

pytestmark = pytest.mark.filterwarnings("error::jaxfd.LikelihoodWarning")


READINGS, INPUTS = linear_logs(1.2, 3, 30)


def noise_model(readings, least):
    detector = linear(numpyro.sample("noise", dist.Uniform(least, 2.0)), BELOW_TWO)
    with numpyro.plate("runs", len(readings)):
        numpyro.sample("y", fd.Observations(detector, INPUTS), obs=readings)


def sampler(model, chains=1, draws=250, **options):
    options |= dict(num_chains=chains, chain_method="vectorized", progress_bar=False)
    return MCMC(NUTS(model), num_warmup=100, num_samples=draws, **options)


def sample(mcmc, *data):
    mcmc.run(jax.random.key(0), *data)
    return jax.device_get(mcmc.get_samples(group_by_chain=True))


@pytest.mark.slow
@pytest.mark.thorough
def test_nuts_finds_the_exact_posterior_or_warns_that_the_grid_cuts_it_off():
    mcmc = sampler(noise_model, draws=700, jit_model_args=True)
    draws, grid = sample(mcmc, READINGS, 0.01)["noise"], np.linspace(0.01, 2, 500)
    weights = np.exp(sum(kalman(grid, log, INPUTS) for log in READINGS))
    assert draws.mean() == pytest.approx(np.average(grid, weights=weights), abs=0.04)
    assert draws.std() == pytest.approx(np.sqrt(np.cov(grid, aweights=weights)), rel=0.2)
    assert numpyro.diagnostics.split_gelman_rubin(draws) < 1.05

    with pytest.warns(fd.LikelihoodWarning) as caught:
        sample(mcmc, linear_logs(0.02, 3, 30)[0], 0.01)
    messages = " ".join(str(warning.message) for warning in caught)
    assert all(part in messages for part in ("after the warm-up", "Raise `points`", "100 times"))


def walled(strays):
    """A model whose posterior is N(0, 0.01²), and whose likelihood fails where |x| > wall."""

    class Walled(fd.ParticleFilter):
        def likelihood(self, *_, **__):
            x, wall = self.params["x"], self.params["wall"]
            failed = jnp.reshape(abs(x) > wall, 1)
            jax.debug.callback(strays.extend, failed)
            total = jnp.where(failed, jnp.nan, -((x / 0.01) ** 2) / 2)
            return total, failed[:, None] * fd.Status.OUT_OF_BOUNDS

    def noise(x, u, p):
        return dist.Normal(x)

    system = fd.System(0.0, noise, noise, params={"x": 0.0, "wall": 1.0})
    detector = Walled(system, None, key=jax.random.key(0))

    def model(wall):
        own = detector.with_params(x=numpyro.sample("x", dist.Normal(0, 10)), wall=wall)
        numpyro.sample("y", fd.Observations(own), obs=np.zeros(1))

    return model


@pytest.mark.slow
def test_what_only_the_start_and_the_warm_up_try_is_not_reported():
    strays = []
    draws = sample(sampler(walled(strays), draws=50), 0.3)
    assert np.count_nonzero(strays) > 3 and abs(draws["x"]).max() < 0.05


def test_under_vmap_one_failure_is_reported_and_none_is_not():
    model = walled([])
    density = jax.jit(jax.vmap(lambda x: log_density(model, (1.0,), {}, {"x": x})[0]))
    assert np.isfinite(density(np.zeros(2))).all()
    with pytest.warns(fd.LikelihoodWarning, match="is NaN"):
        assert np.isnan(density(np.array([0.0, 2.0]))).tolist() == [False, True]


def test_a_fit_that_cannot_start_says_why():
    with (
        pytest.warns(fd.LikelihoodWarning, match="starting points.*Widen any `bounds`"),
        pytest.raises(RuntimeError, match="initial parameters"),
    ):
        sample(sampler(walled([])), 0.0)


@pytest.mark.slow
@pytest.mark.thorough
def test_vectorised_chains_recover_a_miss_rate_and_arviz_reads_them():
    arviz = pytest.importorskip("arviz")
    truth = clock(0.2)
    log = fd.simulate_events(jax.random.key(0), truth.plant, truth.sensors, 300).log

    def model():
        counter = clock(numpyro.sample("miss", dist.Uniform(0, 0.9)))
        numpyro.sample("log", fd.Observations(counter), obs=log)
        fd.trace_sites(counter, log)

    draws = sample(mcmc := sampler(model, chains=2))["miss"]
    assert abs(draws.mean() - 0.2) < 3 * draws.std() < 0.2
    tree, last = arviz.from_numpyro(mcmc, log_likelihood=True), float(draws[1, -1])
    assert arviz.rhat(tree, var_names="miss")["miss"] < 1.05
    expected = clock_likelihood(last, 0, [("tick", "tock")[symbol] for symbol in log.tolist()])
    np.testing.assert_allclose(tree.log_likelihood["log"][1, -1], expected, rtol=1e-4)
    expected = clock(last).run(log).p_fault
    np.testing.assert_allclose(tree.posterior["p_fault"][1, -1], expected, atol=1e-4)


@pytest.mark.slow
@pytest.mark.thorough
def test_svi_fits_and_on_too_small_a_grid_warns_even_if_it_skips_the_update():
    guide = AutoNormal(noise_model)
    svi = SVI(noise_model, guide, numpyro.optim.Adam(0.05), Trace_ELBO())
    state = svi.init(jax.random.key(0), READINGS, 0.6)
    update = jax.jit(lambda state, readings: svi.stable_update(state, readings, 0.6))
    for _ in range(150):
        state, _ = update(state, READINGS)
    assert guide.median(svi.get_params(state))["noise"] == pytest.approx(1.2, abs=0.3)
    with pytest.warns(fd.LikelihoodWarning, match="Widen any `bounds`"):
        assert np.isnan(update(state, READINGS + np.arange(30) / 2)[1])


def test_a_failure_gives_nan_for_its_run_alone():
    readings, inputs = linear_logs(1.0, 2, 10)
    readings[1, 4] = 500
    with pytest.warns(fd.LikelihoodWarning, match="step 4"):
        found = fd.Observations(linear(1.0), inputs).log_prob(readings)
    np.testing.assert_allclose(found, [kalman(1.0, readings[0], inputs), np.nan], rtol=1e-5)
    with pytest.warns(fd.LikelihoodWarning, match="step 4 and skipped that reading"):
        fd.Observations(linear(1.0, on_error="skip"), inputs).log_prob(readings)
