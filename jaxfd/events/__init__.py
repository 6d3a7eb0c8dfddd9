"""Event plants: automata, sensors, anomaly patterns and the window diagnoser."""

from jaxfd.events.automaton import Automaton, AutomatonError
from jaxfd.events.composition import compose
from jaxfd.events.diagnoser import WindowDiagnoser
from jaxfd.events.estimation import estimate_automaton
from jaxfd.events.patterns import Pattern, attach
from jaxfd.events.scores import counting_errors
from jaxfd.events.sensor import Sensor
from jaxfd.events.simulation import simulate_events

__all__ = [
    "Automaton",
    "AutomatonError",
    "Pattern",
    "Sensor",
    "WindowDiagnoser",
    "attach",
    "compose",
    "counting_errors",
    "estimate_automaton",
    "simulate_events",
]
