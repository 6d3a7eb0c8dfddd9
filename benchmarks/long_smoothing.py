"""Smoothing a million steps of the room."""

import jaxfd as fd
from benchmarks import room

TITLE, PEER = "Smoothing the steps of one run", "a tenth of them"
OURS_UNITS, PEER_UNITS = 1_000_000, 100_000


def smooth(steps):
    ys, us = room.logs(1, steps)
    detector = fd.GridFilter(room.system(), room.monitor(), (65, 100))
    return lambda: detector.smooth(ys[0], us).p_fault[-1]


def ours():
    return smooth(OURS_UNITS)


def peer():
    return smooth(PEER_UNITS)
