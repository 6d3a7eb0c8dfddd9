"""Detectors inside NumPyro models."""

from jaxfd.numpyro.failures import LikelihoodWarning
from jaxfd.numpyro.observations import Observations
from jaxfd.numpyro.posterior import PosteriorBand, posterior_band, trace_sites

__all__ = ["LikelihoodWarning", "Observations", "PosteriorBand", "posterior_band", "trace_sites"]
