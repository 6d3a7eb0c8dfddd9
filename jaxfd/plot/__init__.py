"""Pictures of results. Each function returns a matplotlib `Figure`, and opens no window."""

from jaxfd.plot.checking import model_check as model_check
from jaxfd.plot.counting import counts as counts
from jaxfd.plot.counting import estimates as estimates
from jaxfd.plot.counting import tradeoff as tradeoff
from jaxfd.plot.incidents import incidents as incidents
from jaxfd.plot.monitoring import trace as trace
from jaxfd.plot.rates import band as band
from jaxfd.plot.rates import calibration as calibration
from jaxfd.plot.rates import diagnosability as diagnosability
from jaxfd.plot.rates import error_rates as error_rates
from jaxfd.plot.selection import cost_front as cost_front
