"""Fault detection under noisy sensors."""

from jaxfd.continuous import *
from jaxfd.core.status import Status as Status
from jaxfd.core.status import StepError as StepError
from jaxfd.design import *
from jaxfd.events import *
from jaxfd.io import *
from jaxfd.logic import *
from jaxfd.numpyro import *
