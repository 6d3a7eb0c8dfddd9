"""What the diagnoser's live step in NumPy gains over the driver's compiled one."""

import jaxfd as fd
from benchmarks import live_diagnoser

TITLE, PEER = "The diagnoser's live step in NumPy", "the driver's compiled step"
OURS_UNITS = PEER_UNITS = live_diagnoser.OURS_UNITS
ours, reference = live_diagnoser.ours, live_diagnoser.reference


def peer():
    fd.WindowDiagnoser.step = fd.Detector.step  # Each side has a process of its own.
    return ours()
