"""Error rates over a million runs of 20 steps. Read the peak memory."""

import jax
import numpy as np

import jaxfd as fd
from benchmarks import room

TITLE, PEER = "Streamed error rates, runs of 20 steps", "a hundredth of them"
OURS_UNITS, PEER_UNITS = 1_000_000, 10_000


def rates(runs):
    detector, us = fd.GridFilter(room.system(), room.monitor(), (65, 100)), (1 + np.arange(20)) % 2
    key, options = jax.random.key(0), {"runs": runs, "thresholds": 0.5, "delays": 7}
    return lambda: fd.simulate_error_rates(key, detector, us, **options).false_alarms


def ours():
    return rates(OURS_UNITS)


def peer():
    return rates(PEER_UNITS)
