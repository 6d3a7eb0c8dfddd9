"""Picking the filter for a plant."""

import math

import jax

from jaxfd.continuous.filter import Filter
from jaxfd.continuous.gaussian.filter import DRAWS, GaussianFilter
from jaxfd.continuous.gaussian.matrices import obstacle
from jaxfd.continuous.grid.filter import GridFilter
from jaxfd.continuous.grid.refining import seconds_a_step
from jaxfd.continuous.grid.refusal import NoGrid
from jaxfd.continuous.grid.request import read_bounds
from jaxfd.continuous.levels import filter as levels
from jaxfd.continuous.levels.system import LevelSystem
from jaxfd.continuous.monitored import MonitoredPlant, Requirement
from jaxfd.continuous.particles.filter import PARTICLES, ParticleFilter
from jaxfd.continuous.sampling import default_key
from jaxfd.continuous.system import Plant
from jaxfd.core.status import OnError
from jaxfd.core.types import GivenInputs, Numbers

SLOWEST_GRID = {True: 0.05, False: 0.002}
"""The most seconds that a step may be expected to take, by whether only particles could replace
it. A gap in the log, or refining, can make it many times that."""


def filter_for(
    system: Plant,
    requirement: Requirement,
    bounds: Numbers | None = None,
    *,
    inputs: GivenInputs | None = None,
    draws: int | None = None,
    key: jax.Array | None = None,
    on_error: OnError = "raise",
) -> Filter:
    """The most exact filter that is quick on this plant. Its `reason` says which, and why.

    One state variable gets a `GridFilter`, a larger linear plant a `GaussianFilter`, two state
    variables a grid again, and all else a `ParticleFilter`. A grid that cannot hold the plant, or
    that would be slow, is passed over. So is one for a linear plant with no fault to detect.
    A `LevelSystem` gets a `LevelFilter`.

    Args:
        system, requirement, on_error: as for any filter.
        bounds, inputs: as for a grid, if that is picked.
        draws, key: the number of paths or of particles and their key, if those are.

    Example:
        >>> cart = fd.LinearSystem(A=[[1, 1], [0, 1]], C=[1, 0], Q=[0, 0.01], R=1, initial=0.0)
        >>> print(fd.filter_for(cart, fd.Monitor([("ok", "x[1] < 2", "ok")])).reason)
        a GaussianFilter, since the plant is linear with normal noise
    """
    model, states = MonitoredPlant(system, requirement), system.dimensions
    read_bounds(bounds, states)
    if isinstance(system, LevelSystem):
        draws = draws or levels.DRAWS
        own = levels.LevelFilter(system, requirement, draws, key=key, on_error=on_error)
        return _because(own, "the plant is made of independent levels")
    curved, why_not = obstacle(model), f"a grid over {states} state variables would be slow"
    detects = any(block.fault is not None for block in model.blocks)
    if states <= (2 if curved else 1 if detects else 0):
        try:
            grid = GridFilter(system, requirement, bounds, inputs=inputs, on_error=on_error)
        except NoGrid as refusal:
            why_not = refusal.cause
        else:
            if (seconds := seconds_a_step(grid.engine.plan, model)) <= SLOWEST_GRID[bool(curved)]:
                size = " × ".join(map(str, grid.points))
                return _because(grid, f"{size} nodes hold the belief, and resolve small chances")
            cost = f"about {seconds:.1g} s a step" if math.isfinite(seconds) else "too many nodes"
            why_not = f"a grid would take {cost}"
    if not curved:
        gaussian = GaussianFilter(system, requirement, draws or DRAWS, key=key, on_error=on_error)
        return _because(gaussian, "the plant is linear with normal noise")
    swarm = ParticleFilter(
        system, requirement, draws or PARTICLES, key=default_key(key), on_error=on_error
    )
    return _because(swarm, f"{curved}, and {why_not}")


def _because(chosen: Filter, reason: str) -> Filter:
    return chosen._with(reason=f"a {type(chosen).__name__}, since {reason}")
