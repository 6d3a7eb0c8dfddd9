"""Judging and designing detectors: error rates, sensor search and tuning."""

from jaxfd.design.alarms import alarm, episodes
from jaxfd.design.calibration import calibration
from jaxfd.design.intervals import Estimate
from jaxfd.design.rates import ErrorRates, error_rates
from jaxfd.design.selection import (
    Candidate,
    CountingStudy,
    Estimates,
    Front,
    InfeasibleError,
    Instrument,
    Module,
    MonitoringStudy,
    Selection,
    Study,
    select_sensors,
    sensor_front,
)

__all__ = [
    "Candidate",
    "CountingStudy",
    "ErrorRates",
    "Estimate",
    "Estimates",
    "Front",
    "InfeasibleError",
    "Instrument",
    "Module",
    "MonitoringStudy",
    "Selection",
    "Study",
    "alarm",
    "calibration",
    "episodes",
    "error_rates",
    "select_sensors",
    "sensor_front",
]
