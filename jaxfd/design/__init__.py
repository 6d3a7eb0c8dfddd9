"""Judging and designing detectors: error rates, sensor search and tuning."""

from jaxfd.design.alarms import alarm, episodes
from jaxfd.design.diagnosis import DetectorDesign, Diagnosability, design_detector, diagnosability
from jaxfd.design.intervals import Interval
from jaxfd.design.montecarlo import simulate_error_rates
from jaxfd.design.rates import ErrorRates, error_rates
from jaxfd.design.reliability import calibration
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
from jaxfd.design.smooth import Objective, SmoothErrors, smooth_errors
from jaxfd.design.tolerances import SmoothCounts, TunedCounter, smooth_counts, tune_tolerance
from jaxfd.design.tuning import TunedAlarm, tune_design, tune_threshold

__all__ = [
    "Candidate",
    "CountingStudy",
    "DetectorDesign",
    "Diagnosability",
    "ErrorRates",
    "Estimates",
    "Front",
    "InfeasibleError",
    "Instrument",
    "Interval",
    "Module",
    "MonitoringStudy",
    "Objective",
    "Selection",
    "SmoothCounts",
    "SmoothErrors",
    "Study",
    "TunedAlarm",
    "TunedCounter",
    "alarm",
    "calibration",
    "design_detector",
    "diagnosability",
    "episodes",
    "error_rates",
    "select_sensors",
    "sensor_front",
    "simulate_error_rates",
    "smooth_counts",
    "smooth_errors",
    "tune_design",
    "tune_threshold",
    "tune_tolerance",
]
