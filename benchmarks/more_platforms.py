"""Ten times the platforms of line A."""

from benchmarks import platforms

TITLE, PEER = "Platforms of line A", "a tenth of them"
OURS_UNITS, PEER_UNITS = 1280, 128


def ours():
    return platforms.scoring(*platforms.problem(OURS_UNITS))


def peer():
    return platforms.scoring(*platforms.problem(PEER_UNITS))
