"""What NumPyro wants a likelihood for: to find a start, or to move a chain.

Healthy fits try wild parameters at the start and in the warm-up, and a warning about those would
teach users to ignore the one that matters. NumPyro does not tell a distribution where a fit
stands, so this reads it off the call stack while the sampler is traced. Whatever it does not
recognise is `Phase.OTHER`, where every failure is reported.
"""

import inspect
from collections.abc import Iterator
from enum import Enum, auto
from types import FrameType
from typing import Any

from numpyro.infer import MCMC
from numpyro.infer.hmc import HMCState


class Phase(Enum):
    """The search for a start, a step of NUTS or HMC, or anything else."""

    START = auto()
    CHAIN = auto()
    OTHER = auto()


def current_phase() -> tuple[Phase, Any]:
    """The phase, and whether it is past any warm-up, which in a chain is traced."""
    iteration = None
    for frame in _numpyro_frames():
        if frame.f_code.co_name == "find_valid_initial_params":
            return Phase.START, True
        for value in frame.f_locals.values():
            if iteration is None and isinstance(value, HMCState):
                iteration = value.i
            elif iteration is not None and isinstance(value, MCMC):
                warmup = value.num_warmup if value.post_warmup_state is None else 0
                return Phase.CHAIN, iteration >= warmup
    return Phase.OTHER, True


def _numpyro_frames() -> Iterator[FrameType]:
    """NumPyro's calls that led here, up to any of the user's.

    A user's function may be under a `jit` of its own, whose cache must not keep a chain's tracer.
    """
    frame = inspect.currentframe()
    while frame is not None:
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package == "numpyro":
            yield frame
        elif package not in ("jax", "jaxfd"):
            return
        frame = frame.f_back
