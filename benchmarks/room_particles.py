"""The room against a bootstrap filter of 10,000 particles.

The grid is far more accurate than this peer. The peer is written in
NumPy, since the `particles` package needs NumPy 1 and JAX needs NumPy 2.
"""

import numpy as np

from benchmarks import room

TITLE, PEER = "The room, at the peer's error or less", "NumPy, 10,000 particles"
OURS_UNITS, PEER_UNITS = 5000, 12
PARTICLES = 10_000


def bootstrap_step(rng, x, location, y, u):
    """Weight, move the monitor, resample systematically, and apply the dynamics."""
    weights = np.exp(-0.5 * ((y - x) / room.NOISE) ** 2)
    weights /= weights.sum()
    location = room.moved(location, x, u)
    p_fault = weights @ (location == 3)
    ends = np.minimum(np.floor(np.cumsum(weights) * len(x) + rng.random()), len(x)).astype(int)
    chosen = np.repeat(np.arange(len(x)), np.diff(ends, prepend=0))
    x = 0.9 * x[chosen] + 7 + 3 * u + room.NOISE * rng.standard_normal(len(chosen))
    return x, location[chosen], p_fault


def bootstrap(ys, us, particles):
    rng, p_fault = np.random.default_rng(0), np.empty(len(ys))
    x, location = np.full(particles, 80.0), np.zeros(particles, int)
    for k, (y, u) in enumerate(zip(ys, us, strict=True)):
        x, location, p_fault[k] = bootstrap_step(rng, x, location, y, u)
    return p_fault


def ours():
    return room.filter_runs(OURS_UNITS)


def peer():
    ys, us = room.logs(PEER_UNITS)
    return lambda: np.array([bootstrap(y, us, PARTICLES) for y in ys])[:3]


reference = room.reference
