"""A small model, whose filter the tests share so that it is compiled once."""

from functools import cache

import numpyro.distributions as dist

import jaxfd as fd

system = fd.System(
    initial=dist.Normal(0.0, 1.0),
    transition=lambda x, u: dist.Normal(0.5 * x + u, 1.0),
    observation=lambda x, u: dist.Normal(x, 0.5),
    signals=lambda x, u: {"level": x},
)
requirement = fd.Monitor([("ok", "level < 3", "ok")])
bounds, points = (-12, 12), 128  # Choosing the points would take a compilation of its own.


@cache
def grid_filter(start):
    plant = system.replace(initial=dist.Normal(start, 1.0))
    return fd.GridFilter(plant, requirement, bounds, points=points)
