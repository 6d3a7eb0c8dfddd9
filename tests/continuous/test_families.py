"""A walk through NumPyro's families, as a start, as a transition and as a sensor.

Each filter takes seconds to compile, so the whole filter runs on a sample of them unless
JAXFD_ALL_FAMILIES is set. All that depends on the family is checked for every one.
"""

import os

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import special, stats

import jaxfd as fd
from jaxfd.continuous import densities, outline
from jaxfd.continuous.readings import reading_log_density
from tests.continuous.families import CONTINUOUS, DISCRETE, shifted, two
from tests.continuous.models import always
from tests.continuous.references import fine_grid

KEY = jax.random.key(0)
EVERY = bool(os.environ.get("JAXFD_ALL_FAMILIES"))
EDGES = np.linspace(-5, 9, 2801) - 1e-9


def sample(names, *chosen):
    return list(names) if EVERY else chosen


def check(plant, ys, start, move, likelihood, edges=EDGES):
    trace = fd.GridFilter(plant, always("x < 1.25"), edges[[0, -1]].round()).run(ys)
    p_fault, log_likelihood = fine_grid(edges, start, move, likelihood, lambda x: x < 1.25, ys)
    assert p_fault.max() > 0.01 and p_fault[np.argmax(p_fault > 0.01)] < 0.999
    np.testing.assert_allclose(trace.p_fault, p_fault, atol=4e-4)
    np.testing.assert_allclose(trace.log_likelihood, log_likelihood, atol=5e-3)


def move(x, u):
    return dist.Normal(0.7 * x, 0.5)


def move_cdf(edges, x):
    return special.ndtr((edges - 0.7 * x) / 0.5)


@pytest.mark.parametrize("name", CONTINUOUS)
def test_what_the_filters_take_from_a_family(name):
    family, law = CONTINUOUS[name]
    values = np.linspace(-2.013, 3.1, 41)

    @jax.jit
    def look(by):
        noise = shifted(family(), by)
        density = jnp.exp(densities.log_density_between_atoms(noise, values + by))
        chances, places = densities.atoms(noise)
        try:
            below = densities.cdf(noise, values + by) + (values[:, None] + by > places) @ chances
        except NotImplementedError:
            below = None
        return density, below, outline.typical(noise) - by, outline.spread(noise)

    density, below, typical, spread = jax.device_get(look(0.5))
    np.testing.assert_allclose(density, law.pdf(values), 2e-4, 1e-6)
    if below is not None:
        np.testing.assert_allclose(below, law.cdf(values), atol=2e-5)
    assert law.pdf(typical) > 0.05 and 0.05 < spread < 2


@pytest.mark.slow
@pytest.mark.parametrize("name", sample(CONTINUOUS, "HurdleGamma", "Pareto"))
@pytest.mark.optimised
@pytest.mark.thorough
def test_increments(name):
    family, law = CONTINUOUS[name]
    plant = fd.System(
        dist.Normal(0.0, 0.5), lambda x, u: shifted(family(), x), lambda x, u: dist.Normal(x, 0.4)
    )
    rest = lambda edges, x: law.cdf(edges - x), lambda y, x: stats.norm.pdf(y, x, 0.4)
    check(plant, np.array([0.1, 0.7, 1.1, 1.2]), stats.norm(0, 0.5).cdf, *rest)


@pytest.mark.slow
@pytest.mark.parametrize("name", sample(CONTINUOUS, "Levy"))
@pytest.mark.thorough
def test_a_start_and_a_sensor(name):
    family, law = CONTINUOUS[name]
    sensor, error = CONTINUOUS["Normal" if name.startswith("Hurdle") else name]
    plant = fd.System(family(), move, lambda x, u: [shifted(sensor(), x), dist.Normal(x, 0.8)])
    ys = np.array([[np.nan, 0.5], [1.45, 1.0], [1.7, np.nan], [1.9, 1.4]])

    def likelihood(y, x):
        first = 1 if np.isnan(y[0]) else error.pdf(y[0] - x)
        return first * (1 if np.isnan(y[1]) else stats.norm.pdf(y[1], x, 0.8))

    check(plant, ys, law.cdf, move_cdf, likelihood)


@pytest.mark.slow
@pytest.mark.parametrize("name", sample(DISCRETE, "CategoricalProbs"))
def test_a_sensor_that_counts(name):
    family, pmf = DISCRETE[name]
    plant = fd.System(dist.Normal(1.0), move, lambda x, u: family(jax.nn.sigmoid(x)))

    def likelihood(y, x):
        return pmf(int(y), special.expit(x)) + 0 * x

    check(plant, np.array([1.0, 0, 1, 1]), stats.norm(1, 1).cdf, move_cdf, likelihood)


def gauge(x):
    return dist.Normal(x, 0.4)


# Each: a sensor whose input says that the reading is an odd one; that reading; its likelihood.
ODD_READINGS = {
    "left-censored": (
        lambda x, u: dist.LeftCensoredDistribution(gauge(x), u == 1),
        0.8,
        lambda x: stats.norm.cdf(0.8, x, 0.4),
    ),
    "right-censored, far out": (
        lambda x, u: dist.RightCensoredDistribution(gauge(x), u == 1),
        3.0,
        lambda x: stats.norm.sf(3, x, 0.4),
    ),
    "an interval": (
        lambda x, u: dist.IntervalCensoredDistribution(gauge(x), False, False),
        [0.5, 1.0],
        lambda x: stats.norm.sf(0.5, x, 0.4) - stats.norm.sf(1, x, 0.4),
    ),
    "masked": (lambda x, u: dist.Exponential(jnp.exp(x)).mask(u == 0), -1.0, np.ones_like),
    "a hurdle": (
        lambda x, u: dist.HurdleGamma(jax.nn.sigmoid(x), 2.0, 3.0),
        0.0,
        special.expit,
    ),
    "a dropout to zero": (
        lambda x, u: two(dist.Delta(0.0), gauge(x), support=dist.constraints.real),
        0.0,
        lambda x: np.full_like(x, 0.3),
    ),
    "truncated far from the state": (
        lambda x, u: dist.TruncatedNormal(x, 0.1, low=0.0),
        0.01,
        lambda x: stats.truncnorm.pdf(0.01, -x / 0.1, np.inf, x, 0.1),
    ),
}


@pytest.mark.parametrize("name", ODD_READINGS)
def test_the_likelihood_of_an_odd_reading(name):
    sensor, y, likelihood = ODD_READINGS[name]
    xs = np.linspace(-3, 1.2, 15)
    found = jax.jit(
        jax.vmap(lambda x: reading_log_density(sensor(x, 1.0), jnp.ravel(np.array(y))))
    )(xs)
    np.testing.assert_allclose(found, np.log(likelihood(xs)), 1e-3, 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", sample(ODD_READINGS, "a dropout to zero"))
@pytest.mark.thorough
def test_both_filters_on_an_odd_reading(name):
    sensor, y, likelihood = ODD_READINGS[name]
    plant, x = fd.System(dist.Normal(), move, sensor), np.arange(-8, 8, 1e-3) + 5e-4
    posterior = stats.norm.pdf(x) * likelihood(x)
    limit = x[np.argmax(posterior.cumsum() > 0.6 * posterior.sum())].round(2)
    exact, monitor = posterior[x > limit].sum() / posterior.sum(), always(f"x < {limit}")
    for detector in (
        fd.GridFilter(plant, monitor, (-8, 8)),
        fd.ParticleFilter(plant, monitor, key=KEY),
    ):
        trace = detector.run([y], [1.0])
        assert abs(trace.p_fault[0] - exact) <= trace.error[0] + 2e-5
        assert trace.log_likelihood == pytest.approx(np.log(posterior.sum() * 1e-3), abs=0.1)


@pytest.mark.slow
@pytest.mark.thorough
def test_an_atom_on_the_limit_itself():
    """Wear that has not begun is exactly 0, which `x <= 0` must tell from a little."""
    plant = fd.System(
        0.0, lambda x, u: shifted(dist.HurdleGamma(0.8, 2.0, 6.0), x), lambda x, u: gauge(x)
    )
    trace = fd.GridFilter(plant, always("x <= 0"), (0, 6)).run(np.full(5, np.nan))
    np.testing.assert_allclose(trace.p_fault, 1 - 0.8 ** np.arange(5), atol=1e-4)


@pytest.mark.parametrize(
    ("start", "transition", "sensor", "message"),
    [
        (0.0, lambda x, u: dist.Poisson(jnp.exp(x)), gauge, "Poisson takes whole numbers"),
        (dist.Bernoulli(0.5), move, gauge, "`initial`.*whole numbers"),
        (dist.ImproperUniform(dist.constraints.real, (), ()), move, gauge, "improper"),
        (np.ones(3) / 3, lambda x, u: dist.Dirichlet(x * x + 1), gauge, "on a surface"),
        (0.0, lambda x, u: shifted(dist.HurdleGamma(0.5, 2.0, 3.0), x / 2), gauge, "without noise"),
        (0.0, move, lambda x: shifted(dist.HurdleGamma(0.5, 2.0, 3.0), x), "readings are exact"),
    ],
)
def test_a_refusal_names_its_true_cause(start, transition, sensor, message):
    plant = fd.System(start, transition, lambda x, u: sensor(x))
    with pytest.raises(ValueError, match=message):
        fd.GridFilter(plant, None, [(-5, 5)] * plant.dimensions)


def test_an_interval_cannot_be_simulated():
    with pytest.raises(ValueError, match="interval cannot be simulated"):
        fd.simulate(KEY, fd.System(0.0, move, ODD_READINGS["an interval"][0]), None, steps=2)
