"""Requirements: from formula text to predicates and a monitor table."""

from jaxfd.logic.syntax import needs_period as needs_period
