"""Small plants to judge and tune detectors on."""

import numpy as np
import numpyro.distributions as dist

import jaxfd as fd

BELOW_TWO = fd.Monitor([("ok", "x < 2", "ok")])


def drift(noise, points=None):
    system = fd.System(
        initial=dist.Normal(0.0, 1.0),
        transition=lambda x, u: dist.Normal(0.5 * x + u, 1.0),
        observation=lambda x, u: dist.Normal(x, noise),
    )
    return fd.GridFilter(system, BELOW_TWO, bounds=(-13, 11), points=points)


def change_point(seed, runs, steps=40, hazard=0.02, shift=1.0):
    """Readings shift at a random step: the exact P(fault) of that, and the truth."""
    rng = np.random.default_rng(seed)
    fault = np.logical_or.accumulate(rng.random((runs, steps)) < hazard, axis=1)
    readings = shift * fault + rng.normal(size=fault.shape)
    odds, p_fault = np.zeros(runs), np.empty(fault.shape)
    for k in range(steps):
        odds = (odds + hazard) / (1 - hazard) * np.exp(shift * readings[:, k] - shift**2 / 2)
        p_fault[:, k] = odds / (1 + odds)
    return p_fault, fault
