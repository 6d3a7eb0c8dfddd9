"""Requirements: from formula text to predicates and a monitor table."""

from jaxfd.logic.monitor import Monitor
from jaxfd.logic.requirements import load_monitor, ltl, read_hoa

__all__ = ["Monitor", "load_monitor", "ltl", "read_hoa"]
