"""A log of a million symbols on line A, given by name.

The peer is jaxfd itself on the first tenth of the log, so a ratio of 1 means time linear in the
length. The result is P(fault) along that tenth, and the reference is a NumPy loop in float64.
"""

import jaxfd as fd
from benchmarks.live_diagnoser import TOLERANCE, numpy_loop, problem

TITLE = "A million symbols on line A, against a tenth of them"
PEER = "jaxfd on 100,000 symbols"
OURS_UNITS, PEER_UNITS = 1_000_000, 100_000


def diagnose(symbols):
    plant, sensors, log = problem(symbols)
    counter = fd.WindowDiagnoser(plant, sensors, "f1", TOLERANCE)
    return lambda: counter.run(log).p_fault[:PEER_UNITS]


def ours():
    return diagnose(OURS_UNITS)


def peer():
    return diagnose(PEER_UNITS)


def reference():
    return numpy_loop(*problem(PEER_UNITS))()
