"""One live step of the grid filter on the room, with its result read on the host.

The peer is the plain step on 350 cells, with its kernels and moves built beforehand. It gives
P(fault) alone, and checks nothing.
"""

import numpy as np

import jaxfd as fd
from benchmarks import room

TITLE, PEER = "A live step of the grid filter", "NumPy, 4 × 350"
OURS_UNITS = PEER_UNITS = 200
(YS,), US = room.logs(1)


def live(detector):
    start = detector.init()

    def run():
        state, p_fault = start, []
        for y, u in zip(YS.tolist(), US.tolist(), strict=True):
            state, step = detector.step(state, y, u)
            p_fault.append(float(step.p_fault))
        return np.array(p_fault)

    return run


def ours():
    return live(fd.GridFilter(room.system(), room.monitor(), (65, 100)))


def peer():
    kernels = [room.cell_masses(room.CELLS, u) for u in (0, 1)]
    cells = np.arange(350)
    moves = [
        (room.moved(np.arange(4)[:, None], room.CELLS, u) * 350 + cells).ravel() for u in (0, 1)
    ]

    def run():
        mass, p_fault = np.outer([0, 1, 0, 0], room.cell_masses(80.0, 1)), [0.0]
        for y, u in zip(YS[1:].tolist(), US[1:].tolist(), strict=True):
            mass = mass * np.exp(-0.5 * ((y - room.CELLS) / room.NOISE) ** 2)
            mass = np.bincount(moves[u], mass.ravel() / mass.sum(), 1400).reshape(4, 350)
            p_fault.append(mass[3].sum())
            mass = mass @ kernels[u]
        return np.array(p_fault)

    return run


def reference():
    return room.reference()[0]
