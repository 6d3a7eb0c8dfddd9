"""Tables, model files and checkpoints."""

from jaxfd.io.automata import read_automaton, write_automaton
from jaxfd.io.checkpoint import load_state, save_state
from jaxfd.io.logs import Log, read_log
from jaxfd.io.sensors import read_sensors, write_sensors

__all__ = [
    "Log",
    "load_state",
    "read_automaton",
    "read_log",
    "read_sensors",
    "save_state",
    "write_automaton",
    "write_sensors",
]
