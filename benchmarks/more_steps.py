"""Ten times the steps, in 256 runs of the room."""

from benchmarks import room

TITLE, PEER = "Steps of 256 runs", "a tenth of them"
OURS_UNITS, PEER_UNITS = 10_000, 1000
reference = room.reference


def ours():
    return room.filter_runs(256, OURS_UNITS)


def peer():
    return room.filter_runs(256, PEER_UNITS)
