"""Ten times the room's runs. A gain of 10/12 or more means at most twelve times the time."""

from benchmarks import room

TITLE, PEER = "Runs of the room", "a tenth of them"
OURS_UNITS, PEER_UNITS = 20_000, 2000
reference = room.reference


def ours():
    return room.filter_runs(OURS_UNITS)


def peer():
    return room.filter_runs(PEER_UNITS)
