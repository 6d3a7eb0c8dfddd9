"""A plant with a closed-form filter: it breaks at random, and its readings then shift."""

import numpy as np


def change_point(seed, runs, steps=40, hazard=0.02, shift=1.0):
    """Exact P(fault), by Shiryaev's recursion, and the truth."""
    rng = np.random.default_rng(seed)
    fault = np.logical_or.accumulate(rng.random((runs, steps)) < hazard, axis=1)
    readings = shift * fault + rng.normal(size=fault.shape)
    odds, p_fault = np.zeros(runs), np.empty(fault.shape)
    for k in range(steps):
        odds = (odds + hazard) / (1 - hazard) * np.exp(shift * readings[:, k] - shift**2 / 2)
        p_fault[:, k] = odds / (1 + odds)
    return p_fault, fault
