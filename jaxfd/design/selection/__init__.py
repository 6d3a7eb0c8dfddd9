"""Choosing sensors: studies that score platforms, and searches among them."""

from jaxfd.design.selection.counting import CountingStudy
from jaxfd.design.selection.monitoring import Instrument, MonitoringStudy
from jaxfd.design.selection.problem import InfeasibleError
from jaxfd.design.selection.results import Candidate, Front, Selection
from jaxfd.design.selection.search import select_sensors, sensor_front
from jaxfd.design.selection.study import Estimates, Module, Study

__all__ = [
    "Candidate",
    "CountingStudy",
    "Estimates",
    "Front",
    "InfeasibleError",
    "Instrument",
    "Module",
    "MonitoringStudy",
    "Selection",
    "Study",
    "select_sensors",
    "sensor_front",
]
