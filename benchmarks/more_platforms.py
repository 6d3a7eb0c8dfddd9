"""Ten times the platforms of line A."""

from benchmarks import platforms

TITLE, PEER = "Platforms of line A", "a tenth of them"
OURS_UNITS, PEER_UNITS = 1280, 128


def score(count):
    study, chosen = platforms.problem(count)
    return lambda: study._score(study.modules[0], chosen)[:2, 0, 0]


def ours():
    return score(OURS_UNITS)


def peer():
    return score(PEER_UNITS)
