"""NumPyro's families of one number, each beside the same law from SciPy."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from scipy import stats


def shifted(noise, by, scale=1.0):
    return dist.TransformedDistribution(noise, dist.transforms.AffineTransform(by, scale))


class Law(NamedTuple):
    """What SciPy has no class for. The density leaves out any atom, and `cdf` counts it."""

    pdf: object
    cdf: object


def cut(law, low, high):
    whole = law.cdf(high) - law.cdf(low)
    return Law(
        lambda v: law.pdf(v) * ((v >= low) & (v <= high)) / whole,
        lambda v: (law.cdf(np.clip(v, low, high)) - law.cdf(low)) / whole,
    )


def mixed(share, first, second):
    return Law(*(lambda v, a=a, b=b: share * a(v) + (1 - share) * b(v) for a, b in zip(
        (first.pdf, first.cdf), (second.pdf, second.cdf), strict=True)))  # fmt: skip


ZERO = Law(np.zeros_like, lambda v: 1.0 * (v >= 0))


def two(*parts, **options):
    return dist.MixtureGeneral(dist.Categorical(jnp.array([0.3, 0.7])), list(parts), **options)


CONTINUOUS = {
    "AsymmetricLaplace": (
        lambda: dist.AsymmetricLaplace(0.0, 0.3, 1.5),
        stats.laplace_asymmetric(1.5, 0, 0.3),
    ),
    "AsymmetricLaplaceQuantile": (
        lambda: dist.AsymmetricLaplaceQuantile(0.0, 0.15, 0.5),
        stats.laplace(0, 0.3),
    ),
    "Beta": (lambda: dist.Beta(2.0, 1.5), stats.beta(2, 1.5)),
    "BetaProportion": (lambda: dist.BetaProportion(0.4, 5.0), stats.beta(2, 3)),
    "Cauchy": (lambda: dist.Cauchy(0.0, 0.2), stats.cauchy(0, 0.2)),
    "Chi2": (lambda: shifted(dist.Chi2(3.0), 0.0, 0.2), stats.chi2(3, 0, 0.2)),
    "Dagum": (lambda: dist.Dagum(1.5, 3.0, 0.5), stats.burr(3, 1.5, 0, 0.5)),
    "DoublyTruncatedPowerLaw": (
        lambda: dist.DoublyTruncatedPowerLaw(-2.0, 0.3, 1.5),
        stats.truncpareto(1, 5, 0, 0.3),
    ),
    "Exponential": (lambda: dist.Exponential(2.0), stats.expon(0, 0.5)),
    "FoldedDistribution": (
        lambda: dist.FoldedDistribution(dist.Normal(0.3, 0.5)),
        stats.foldnorm(0.6, 0, 0.5),
    ),
    "Gamma": (lambda: dist.Gamma(2.0, 3.0), stats.gamma(2, 0, 1 / 3)),
    "Gompertz": (lambda: dist.Gompertz(0.5, 1.5), stats.gompertz(0.5, 0, 1 / 1.5)),
    "Gumbel": (lambda: dist.Gumbel(0.0, 0.4), stats.gumbel_r(0, 0.4)),
    "HalfCauchy": (lambda: dist.HalfCauchy(0.3), stats.halfcauchy(0, 0.3)),
    "HalfNormal": (lambda: dist.HalfNormal(0.7), stats.halfnorm(0, 0.7)),
    "HurdleGamma": (
        lambda: dist.HurdleGamma(0.4, 2.0, 3.0),
        mixed(0.4, ZERO, stats.gamma(2, 0, 1 / 3)),
    ),
    "HurdleLogNormal": (
        lambda: dist.HurdleLogNormal(0.4, -0.5, 0.5),
        mixed(0.4, ZERO, stats.lognorm(0.5, 0, np.exp(-0.5))),
    ),
    "InverseGamma": (lambda: dist.InverseGamma(2.0, 1.0), stats.invgamma(2)),
    "Kumaraswamy": (lambda: dist.Kumaraswamy(1.0, 2.0), stats.beta(1, 2)),
    "Laplace": (lambda: dist.Laplace(0.0, 0.3), stats.laplace(0, 0.3)),
    "LeftTruncatedDistribution": (
        lambda: dist.TruncatedCauchy(0.2, 0.3, low=-0.3),
        cut(stats.cauchy(0.2, 0.3), -0.3, np.inf),
    ),
    "LeftTruncatedGamma": (
        lambda: dist.TruncatedGamma(2.0, 3.0, low=0.2),
        cut(stats.gamma(2, 0, 1 / 3), 0.2, np.inf),
    ),
    "Levy": (lambda: dist.Levy(0.0, 0.3), stats.levy(0, 0.3)),
    "Logistic": (lambda: dist.Logistic(0.0, 0.3), stats.logistic(0, 0.3)),
    "LogNormal": (lambda: dist.LogNormal(-0.5, 0.6), stats.lognorm(0.6, 0, np.exp(-0.5))),
    "LogUniform": (lambda: dist.LogUniform(0.2, 1.6), stats.loguniform(0.2, 1.6)),
    "LowerTruncatedPowerLaw": (
        lambda: dist.LowerTruncatedPowerLaw(-3.0, 0.4),
        stats.pareto(2, 0, 0.4),
    ),
    "MixtureGeneral": (
        lambda: two(dist.Uniform(0.0, 1.0), dist.Normal(0.0, 0.4), support=dist.constraints.real),
        mixed(0.3, stats.uniform(), stats.norm(0, 0.4)),
    ),
    "MixtureSameFamily": (
        lambda: dist.MixtureSameFamily(
            dist.Categorical(jnp.array([0.3, 0.7])), dist.Normal(jnp.array([0.8, 0.0]), 0.3)
        ),
        mixed(0.3, stats.norm(0.8, 0.3), stats.norm(0, 0.3)),
    ),
    "Normal": (lambda: dist.Normal(0.0, 0.5), stats.norm(0, 0.5)),
    "Pareto": (lambda: dist.Pareto(0.3, 0.9), stats.pareto(0.9, 0, 0.3)),
    "RelaxedBernoulliLogits": (lambda: dist.RelaxedBernoulliLogits(1.0, 0.0), stats.uniform()),
    "RightTruncatedDistribution": (
        lambda: dist.TruncatedNormal(0.3, 0.5, high=0.7),
        cut(stats.norm(0.3, 0.5), -np.inf, 0.7),
    ),
    "RightTruncatedGamma": (
        lambda: dist.TruncatedGamma(2.0, 3.0, high=1.2),
        cut(stats.gamma(2, 0, 1 / 3), 0, 1.2),
    ),
    "SoftLaplace": (lambda: dist.SoftLaplace(0.0, 0.3), stats.hypsecant(0, 0.3)),
    "StudentT": (lambda: dist.StudentT(3.0, 0.0, 0.3), stats.t(3, 0, 0.3)),
    "TransformedDistribution": (
        lambda: shifted(dist.Exponential(2.0), 0.9, -1.0),
        Law(lambda v: stats.expon.pdf(0.9 - v, 0, 0.5), lambda v: stats.expon.sf(0.9 - v, 0, 0.5)),
    ),
    "TwoSidedTruncatedDistribution": (
        lambda: dist.TruncatedNormal(0.2, 0.5, low=-0.5, high=0.9),
        cut(stats.norm(0.2, 0.5), -0.5, 0.9),
    ),
    "TwoSidedTruncatedGamma": (
        lambda: dist.TruncatedGamma(2.0, 3.0, low=0.1, high=1.2),
        cut(stats.gamma(2, 0, 1 / 3), 0.1, 1.2),
    ),
    "Uniform": (lambda: dist.Uniform(-0.6, 0.9), stats.uniform(-0.6, 1.5)),
    "VonMises": (lambda: dist.VonMises(0.0, 4.0), cut(stats.vonmises(4), -np.pi, np.pi)),
    "Weibull": (lambda: dist.Weibull(0.7, 1.5), stats.weibull_min(1.5, 0, 0.7)),
}

# Sensors that count, as functions of a chance between 0 and 1.
DISCRETE = {
    "BernoulliLogits": (lambda q: dist.BernoulliLogits(jnp.log(q / (1 - q))), stats.bernoulli.pmf),
    "BernoulliProbs": (dist.BernoulliProbs, stats.bernoulli.pmf),
    "BetaBinomial": (
        lambda q: dist.BetaBinomial(4 * q, 2.0, 5),
        lambda k, q: stats.betabinom.pmf(k, 5, 4 * q, 2),
    ),
    "BetaNegativeBinomial": (
        lambda q: dist.BetaNegativeBinomial(0.9, 0.9, 2.0),
        lambda k, q: stats.betanbinom.pmf(k, 2, 0.9, 0.9),
    ),
    "BinomialProbs": (lambda q: dist.Binomial(2, q), lambda k, q: stats.binom.pmf(k, 2, q)),
    "CategoricalProbs": (
        lambda q: dist.Categorical(jnp.stack([1 - q, q / 2, q / 2])),
        lambda k, q: q / 2 if k else 1 - q,
    ),
    "DiscreteUniform": (lambda q: dist.DiscreteUniform(0, 3), lambda k, q: 0.25),
    "GammaPoisson": (
        lambda q: dist.GammaPoisson(2.0, q / (1 - q)),
        lambda k, q: stats.nbinom.pmf(k, 2, q),
    ),
    "GeometricProbs": (dist.GeometricProbs, lambda k, q: stats.geom.pmf(k + 1, q)),
    "HurdlePoisson": (
        lambda q: dist.HurdlePoisson(0.2, 3 * q),
        lambda k, q: 0.8 * stats.poisson.pmf(k, 3 * q) / -np.expm1(-3 * q) if k else 0.2,
    ),
    "OrderedLogistic": (
        lambda q: dist.OrderedLogistic(jnp.log(q / (1 - q)), jnp.zeros(1)),
        stats.bernoulli.pmf,
    ),
    "Poisson": (lambda q: dist.Poisson(3 * q), lambda k, q: stats.poisson.pmf(k, 3 * q)),
    "ZeroInflatedPoisson": (
        lambda q: dist.ZeroInflatedPoisson(0.2, 3 * q),
        lambda k, q: 0.2 * (k == 0) + 0.8 * stats.poisson.pmf(k, 3 * q),
    ),
}
