"""Judging and designing detectors: error rates, sensor search and tuning."""

from jaxfd.design.alarms import alarm, episodes
from jaxfd.design.calibration import calibration
from jaxfd.design.intervals import Estimate
from jaxfd.design.rates import ErrorRates, error_rates

__all__ = ["ErrorRates", "Estimate", "alarm", "calibration", "episodes", "error_rates"]
