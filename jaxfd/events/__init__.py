"""Event plants: automata, sensors, anomaly patterns and the window diagnoser."""

from jaxfd.events.automaton import Automaton, AutomatonError
from jaxfd.events.composition import compose
from jaxfd.events.diagnoser import WindowDiagnoser
from jaxfd.events.scores import counting_errors
from jaxfd.events.sensor import Sensor
from jaxfd.events.simulation import simulate_events

__all__ = [
    "Automaton",
    "AutomatonError",
    "Sensor",
    "WindowDiagnoser",
    "compose",
    "counting_errors",
    "simulate_events",
]
