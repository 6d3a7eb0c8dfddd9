"""A rod of ten states with two sensors and a deadline of 30 steps, by draws and by particles.

The result is the last P(fault), and the reference is from exact draws of the whole path.
"""

import jax
import numpy as np

import jaxfd as fd
from tests.continuous.linear_plants import deadline, rod, too_long

TITLE, PEER = "A step of a 10-state rod with a deadline, Gaussian filter", "10,000 particles"
OURS_UNITS = PEER_UNITS = 300
PLANT, LIMIT = rod(), 0.1
YS = PLANT.simulate(np.random.default_rng(1), OURS_UNITS)[1][:, 0]


def last_p_fault(kind):
    detector = kind(PLANT.system(), deadline(f"x[4] > {LIMIT}", 30), key=jax.random.key(0))
    return lambda: detector.run(YS).p_fault[-1]


def ours():
    return last_p_fault(fd.GaussianFilter)


def peer():
    return last_p_fault(fd.ParticleFilter)


def reference():
    return too_long(PLANT.draws(YS, [4], 200_000)[..., 0] > LIMIT, 30)
