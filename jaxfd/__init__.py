"""Fault detection under noisy sensors."""

from importlib import import_module
from types import ModuleType

from jaxfd.continuous import *
from jaxfd.core.status import Status as Status
from jaxfd.core.status import StepError as StepError
from jaxfd.design import *
from jaxfd.events import *
from jaxfd.io import *
from jaxfd.logic import *
from jaxfd.numpyro import *

__version__ = "0.1.0"


def __getattr__(name: str) -> ModuleType:
    if name == "plot":  # on first use, since matplotlib is slow to import
        return import_module("jaxfd.plot")
    raise AttributeError(f"module 'jaxfd' has no attribute {name!r}")
