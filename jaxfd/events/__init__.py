"""Event plants: automata, sensors, anomaly patterns and the window diagnoser."""

from jaxfd.events.automaton import Automaton, AutomatonError
from jaxfd.events.composition import compose
from jaxfd.events.sensor import Sensor

__all__ = ["Automaton", "AutomatonError", "Sensor", "compose"]
